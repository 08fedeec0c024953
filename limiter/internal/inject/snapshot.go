package inject

import "os"

// snapshot is the state of some files by path, with nil for one that was missing.
type snapshot map[string]os.FileInfo

func takeSnapshot(paths []string) snapshot {
	s := snapshot{}
	for _, path := range paths {
		s[path], _ = os.Stat(path)
	}
	return s
}

// changed reports whether a file has come, gone or been replaced since.
func (s snapshot) changed() bool {
	for path, was := range s {
		if now, _ := os.Stat(path); (now != nil || was != nil) && !os.SameFile(now, was) {
			return true
		}
	}
	return false
}
