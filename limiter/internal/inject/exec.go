package inject

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Exec links our libraries and the driver's into dir, beside the share's pages,
// and gives the variables that make a process use them.
func (in *Injector) Exec(s *share.Share, dir string) (cdi.ContainerEdits, error) {
	var edits cdi.ContainerEdits
	if s.Partitioned() {
		edits.Env = []string{"CUDA_VISIBLE_DEVICES=" + s.GPUs[0].Partition.UUID}
		return edits, nil
	}
	if strings.ContainsAny(dir, ":;$") {
		return edits, fmt.Errorf("LD_LIBRARY_PATH cannot name %q; use a TMPDIR or state folder with no ':', ';' or '$'", dir)
	}
	if err := os.Mkdir(filepath.Join(dir, driverDir), 0o700); err != nil {
		return edits, err
	}
	for _, name := range layout.Libraries {
		ours, err := in.library("host", name)
		if err != nil {
			return edits, err
		}
		theirs, err := in.Driver.Library(name + ".1")
		if err != nil {
			return edits, err
		}
		for link, target := range map[string]string{name: ours, name + ".1": ours, filepath.Join(driverDir, name): theirs} {
			if err := os.Symlink(target, filepath.Join(dir, link)); err != nil {
				return edits, err
			}
		}
	}
	uuids := make([]string, len(s.GPUs))
	for i, g := range s.GPUs {
		uuids[i] = g.UUID
	}
	edits.Env = []string{"LD_LIBRARY_PATH=" + dir, "CUDA_VISIBLE_DEVICES=" + strings.Join(uuids, ",")}
	return edits, os.Chmod(filepath.Join(dir, driverDir), 0o755)
}

// IsExecDir reports whether Exec has filled dir.
func IsExecDir(dir string) bool {
	_, errPage := os.Stat(filepath.Join(dir, pages.LimitsFile))
	_, errLink := os.Stat(filepath.Join(dir, layout.Libraries[0]+".1"))
	return errPage == nil && errLink == nil
}

// RefuseDir gives the folder that goes on LD_LIBRARY_PATH right behind a share's. Its
// libraries refuse every call, so a process whose share is gone never reaches the driver.
func RefuseDir() (string, error) {
	install, err := layout.FindInstall()
	if err != nil {
		return "", err
	}
	in, dir := Injector{Install: install}, filepath.Join(install.Libexec, "refuse")
	for _, name := range layout.Libraries {
		if _, err := in.library("refuse", name); err != nil {
			return "", err
		}
	}
	if strings.ContainsAny(dir, ":;$") {
		return "", fmt.Errorf("LD_LIBRARY_PATH cannot name %q; install gpu-shared in a folder with no ':', ';' or '$'", dir)
	}
	return dir, nil
}
