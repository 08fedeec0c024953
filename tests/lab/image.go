package lab

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
)

// ProbePath is where images keep the probe.
const ProbePath = "/bin/probe"

// Image is a root folder made of local files. It must not change once a container has used it.
type Image struct {
	Root string
	Env  []string // as from a Dockerfile's ENV

	t       TB
	name    string
	packing sync.Once
}

var serial atomic.Int64

// uniqueName returns a name that no other image or container in the sandbox has.
func uniqueName(prefix string) string {
	return fmt.Sprint(prefix, serial.Add(1))
}

// BareImage returns an image with a static busybox, the users root, alice (1000) and bob (2000),
// and no C library.
func BareImage(t TB) *Image {
	t.Helper()
	return bareImage(t, TempDir(t))
}

func bareImage(t TB, dir string) *Image {
	t.Helper()
	i := &Image{
		Root: filepath.Join(dir, "root"), Env: []string{"PATH=/usr/bin:/bin:/sbin"},
		t: t, name: uniqueName("localhost/image") + ":latest",
	}
	// Ubuntu and Debian 13 keep it under /usr.
	busybox := Tool(t, "busybox") + "/bin/busybox"
	if _, err := os.Stat(busybox); err != nil {
		busybox = Tool(t, "busybox", "usr/bin/busybox")
	}
	i.Copy(busybox, "/bin/busybox")
	for applet := range strings.FieldsSeq(Output(t, exec.Command(busybox, "--list"))) {
		if applet != "busybox" {
			i.Link("busybox", "/bin/"+applet)
		}
	}
	i.Write("/etc/passwd", "root:x:0:0::/:/bin/sh\nalice:x:1000:1000::/:/bin/sh\nbob:x:2000:2000::/:/bin/sh\n")
	i.Write("/etc/group", "root:x:0:\nalice:x:1000:\nbob:x:2000:\n")
	Check(t, os.Mkdir(i.Path("/tmp"), 0o755))
	Check(t, os.Chmod(i.Path("/tmp"), os.ModeSticky|0o777))
	return i
}

// glibc is the part of it that NVIDIA's programs and libraries link.
var glibc = []string{"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"}

const ldSoConf = "include /etc/ld.so.conf.d/*.conf\n"

// NewImage returns a bare image with this machine's C library and the probe.
func NewImage(t TB) *Image {
	t.Helper()
	return BareImage(t).withProbe()
}

func (i *Image) withProbe() *Image {
	i.t.Helper()
	i.Install(Built(i.t, "test/probe"), ProbePath)
	for _, name := range glibc {
		path := filepath.Join("/lib/x86_64-linux-gnu", name)
		i.Copy(path, path)
	}
	i.Write("/etc/ld.so.conf", ldSoConf)
	i.Write("/etc/ld.so.conf.d/x86_64-linux-gnu.conf", "/lib/x86_64-linux-gnu\n/usr/lib/x86_64-linux-gnu\n")
	// NVIDIA's hook tells by this file which folders the image's loader searches unasked.
	i.Write("/etc/debian_version", "lab\n")
	return i
}

// OldImage returns a bare image with glibc 2.17, laid out as in CentOS 7, and a probe built for it.
func OldImage(t TB) *Image {
	t.Helper()
	i, sysroot := BareImage(t), OldSysroot(t)
	i.Link("usr/lib64", "/lib64")
	for _, name := range append([]string{"ld-linux-x86-64.so.2"}, glibc...) {
		i.Copy(filepath.Join(sysroot, "lib64", name), "/usr/lib64/"+name)
	}
	i.Write("/etc/ld.so.conf", ldSoConf)
	Output(t, exec.Command("gcc", "--sysroot", sysroot, "-B", sysroot+"/usr/lib64", "-L", sysroot+"/usr/lib64",
		"-o", i.Path(ProbePath), Source("tests/probe/c/probe.c"), "-ldl"))
	return i
}

// Path returns where a file of the image is on the host.
func (i *Image) Path(path string) string { return filepath.Join(i.Root, path) }

// Write adds a text file.
func (i *Image) Write(path, text string) {
	i.t.Helper()
	WriteFile(i.t, i.Path(path), text, 0o644)
}

// Link adds a symbolic link.
func (i *Image) Link(target, path string) {
	i.t.Helper()
	Check(i.t, os.MkdirAll(filepath.Dir(i.Path(path)), 0o755))
	Check(i.t, os.Symlink(target, i.Path(path)))
}

// Copy adds a file of the host's.
func (i *Image) Copy(source, path string) {
	i.t.Helper()
	WriteFile(i.t, i.Path(path), ReadFile(i.t, source), 0o755)
}

var neededLibrary = regexp.MustCompile(`(/\S+) \(0x`)

// Install adds a program of the host's, with the libraries that it needs.
func (i *Image) Install(program, path string) {
	i.t.Helper()
	i.Copy(program, path)
	for _, match := range neededLibrary.FindAllStringSubmatch(Output(i.t, exec.Command("ldd", program)), -1) {
		i.Copy(match[1], match[1])
	}
}

// archive returns a file that `docker load` and `ctr images import` both take.
func (i *Image) archive() string {
	i.t.Helper()
	path := i.Root + ".tar"
	i.packing.Do(func() {
		layer, err := exec.Command("tar", "--create", "--directory", i.Root, ".").Output()
		Check(i.t, err)
		type object = map[string]any
		config := toJSON(i.t, object{
			"architecture": runtime.GOARCH, "os": "linux", "config": object{"Env": i.Env},
			"rootfs": object{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256(layer))}},
		})
		manifest := toJSON(i.t, []object{{
			"Config": "config.json", "RepoTags": []string{i.name}, "Layers": []string{"layer.tar"},
		}})
		file, err := os.Create(path)
		Check(i.t, err)
		archive := tar.NewWriter(file)
		for name, content := range map[string][]byte{"layer.tar": layer, "config.json": config, "manifest.json": manifest} {
			Check(i.t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))}))
			_, err := archive.Write(content)
			Check(i.t, err)
		}
		Check(i.t, archive.Close())
		Check(i.t, file.Close())
	})
	return path
}

func toJSON(t TB, value any) []byte {
	t.Helper()
	text, err := json.Marshal(value)
	Check(t, err)
	return text
}
