package inject

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Exec puts our libraries and links to the driver's into dir, beside the share's pages, and gives
// the variables that make a process use them. numbers are the share's cards as admit.Numbers gives them.
// masked is as in client.Ask.
func (in *Injector) Exec(r ledger.Record, dir string, numbers []int, masked bool) (cdi.ContainerEdits, error) {
	var edits cdi.ContainerEdits
	s, names := &r.Share, uuidsOf(r.Share.GPUs)
	if s.Partitioned() {
		edits.Env = []string{"CUDA_VISIBLE_DEVICES=" + s.GPUs[0].Partition.UUID}
		return edits, nil
	}
	for i, number := range numbers {
		names[i], edits.Env = strconv.Itoa(number), []string{"CUDA_DEVICE_ORDER=PCI_BUS_ID"}
	}
	if edits.Env = append(edits.Env, "CUDA_VISIBLE_DEVICES="+strings.Join(names, ",")); r.WholeCards {
		return edits, nil
	}
	if strings.ContainsAny(dir, ":;$") {
		return edits, fmt.Errorf("LD_LIBRARY_PATH cannot name %q; use a TMPDIR or state folder with no ':', ';' or '$'", dir)
	}
	if err := os.Mkdir(filepath.Join(dir, driverDir), 0o700); err != nil {
		return edits, err
	}
	for _, name := range layout.Libraries {
		ours, err := library(in.Install, "host", name, s)
		if err != nil {
			return edits, err
		}
		theirs, err := in.Driver.Library(name + ".1")
		if err != nil {
			return edits, err
		}
		if masked {
			theirs = filepath.Join(execDir, driverDir, name)
		}
		if err := copyOrLink(ours, filepath.Join(dir, name+".1")); err != nil {
			return edits, fmt.Errorf("%w; check that %s has room", err, in.StateDir)
		}
		for link, target := range map[string]string{name: name + ".1", filepath.Join(driverDir, name): theirs} {
			if err := os.Symlink(target, filepath.Join(dir, link)); err != nil {
				return edits, err
			}
		}
	}
	if err := addVulkan(in.Install, dir, copyOrLink); err != nil {
		return edits, err
	}
	edits.Env = append(edits.Env, "LD_LIBRARY_PATH="+dir)
	return edits, os.Chmod(filepath.Join(dir, driverDir), 0o755)
}

// copyOrLink prefers a copy. The library finds its share in the folder that it was loaded
// from, and some programs, such as Ollama, follow a link before they load it.
func copyOrLink(library, path string) error {
	var fs unix.Statfs_t
	if unix.Statfs(filepath.Dir(path), &fs) != nil || fs.Flags&unix.ST_NOEXEC != 0 {
		return os.Symlink(library, path)
	}
	content, err := os.ReadFile(library)
	if err == nil {
		err = os.WriteFile(path, content, 0o600)
	}
	if err != nil {
		return err
	}
	return os.Chmod(path, 0o555)
}

// IsExecDir reports whether Exec has filled dir.
func IsExecDir(dir string) bool {
	_, errPage := os.Stat(filepath.Join(dir, pages.LimitsFile))
	_, errLink := os.Stat(filepath.Join(dir, layout.Libraries[0]+".1"))
	return errPage == nil && errLink == nil
}

// RefuseDir gives the folder that goes on LD_LIBRARY_PATH right behind a share's. Its
// libraries refuse every call, so a process whose share is gone never reaches the driver.
func RefuseDir(install layout.Install) (string, error) {
	dir := filepath.Join(install.Libexec, "refuse")
	for _, name := range layout.Libraries {
		if _, err := library(install, "refuse", name, new(share.Share)); err != nil {
			return "", err
		}
	}
	if strings.ContainsAny(dir, ":;$") {
		return "", fmt.Errorf("LD_LIBRARY_PATH cannot name %q; install gpu-shared in a folder with no ':', ';' or '$'", dir)
	}
	return dir, nil
}
