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

// changed reports whether a file has come, gone or been replaced since, or one in a folder has.
func (s snapshot) changed() bool {
	for path, was := range s {
		now, _ := os.Stat(path)
		if now == nil && was == nil {
			continue
		}
		if !os.SameFile(now, was) || now.IsDir() && !now.ModTime().Equal(was.ModTime()) {
			return true
		}
	}
	return false
}
