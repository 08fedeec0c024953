package install

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

var release = flag.Bool("release", false, "test what `make packages` has built, also in the slow ways")

func needRelease(t *testing.T) {
	t.Helper()
	if !*release {
		t.Skip("left to `make test-install`")
	}
	lab.NeedSandbox(t)
}

// packages is a folder with a deb and an rpm.
type packages string

func (p packages) file(t *testing.T, format string) string {
	t.Helper()
	files, _ := filepath.Glob(string(p) + "/*." + format)
	if len(files) != 1 {
		t.Fatalf("%s holds %q, want one %s", p, files, format)
	}
	return files[0]
}

const libcuda = "libexec/gpu-shared/container/libcuda.so.1"

// twoVersions gives packages, and later ones whose intercept library has other bytes. Without
// -release both hold the programs that `make` built.
func twoVersions(t *testing.T, format string) (older, newer packages) {
	t.Helper()
	lab.Tool(t, "nfpm")
	pack := func(built, version string) packages {
		out := lab.TempDir(t)
		cmd := exec.Command(lab.Source("packaging/package"), built, "amd64", version, out, format)
		cmd.Env = append(os.Environ(), "MAINTAINER=gpu-shared <gpu-shared@example.invalid>")
		lab.Output(t, cmd)
		return packages(out)
	}
	built, changed := lab.Built(t, "."), lab.TempDir(t)
	if *release {
		built, older = lab.Built(t, "release/amd64"), packages(lab.Built(t, "packages/amd64"))
	} else {
		older = pack(built, "v999.0.0-rc1")
	}
	lab.Output(t, exec.Command("cp", "--archive", built+"/bin", built+"/libexec", built+"/THIRD-PARTY-NOTICES", changed))
	put(t, filepath.Join(changed, libcuda), lab.ReadFile(t, filepath.Join(changed, libcuda))+"newer")
	return older, pack(changed, "v999.0.0")
}

// oursIn lists the files under dir that have our name in their path.
func oursIn(t *testing.T, dir string) (paths []string) {
	t.Helper()
	lab.Check(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if strings.Contains(strings.TrimPrefix(path, dir), "gpu-shared") {
			paths = append(paths, path)
		}
		return err
	}))
	return paths
}

func TestRPMPackageInstallsUpgradesAndErases(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	lab.NeedSandbox(t)
	older, newer := twoVersions(t, "rpm")
	system := lab.NewImage(t)
	system.Install("/usr/sbin/groupadd", "/usr/sbin/groupadd")
	system.Install("/usr/bin/getent", "/usr/bin/getent")
	system.Copy("/lib/x86_64-linux-gnu/libresolv.so.2", "/lib/x86_64-linux-gnu/libresolv.so.2") // part of glibc
	lab.Output(t, exec.Command("sh", "-ec", `cd "$0"; mkdir dev proc; mknod dev/null c 1 3; mount -t proc proc proc`, system.Root))
	system.Write("/usr/sbin/dockerd", "#!/bin/sh\n")
	lab.Check(t, os.Chmod(system.Path("/usr/sbin/dockerd"), 0o755))
	system.Install(lab.Tool(t, "runc", "usr/sbin/runc"), "/bin/runc")
	const settings = `{"mtu": 1400}`
	system.Write(daemonJSON, settings)
	rpm := func(args ...string) string {
		t.Helper()
		cmd := exec.Command(lab.Tool(t, "rpm", "usr/bin/rpm"), append([]string{"--root", system.Root, "--dbpath", "/var/lib/rpm"}, args...)...)
		cmd.Env = []string{"RPM_CONFIGDIR=" + lab.Tool(t, "rpm", "usr/lib/rpm"), "HOME=/"}
		p := lab.Start(t, lab.WithLibraries(t, "rpm", cmd))
		// A scriptlet that fails is only a warning to rpm.
		if p.Wait() != 0 || strings.Contains(p.Stderr(), "scriptlet") || strings.Contains(p.Stderr(), "gpu-shared:") {
			t.Fatalf("rpm %v failed", args)
		}
		return p.Stdout()
	}

	// The root has no rpm of glibc's.
	rpm("--install", "--nodeps", older.file(t, "rpm"))
	lab.CheckHas(t, contentOf(t, system.Path("/etc/group")), "\ngpu-shared:")
	lab.CheckHas(t, contentOf(t, system.Path("/usr/lib/systemd/system/gpu-shared.service")), "ExecStart=/usr/bin/gpu-shared daemon")
	for path := range strings.FieldsSeq(rpm("--query", "--list", "gpu-shared")) {
		if !strings.Contains(path, "gpu-shared") || strings.Contains(path, "simgpu") || strings.Contains(path, "kubelet") {
			t.Errorf("the rpm owns %s", path)
		}
	}
	lab.Output(t, exec.Command("chroot", system.Root, "/usr/bin/gpu-shared", "setup", "docker"))
	setUp := contentOf(t, system.Path(daemonJSON))
	lab.CheckHas(t, setUp, "/usr/bin/gpu-shared-runtime")

	held, err := os.Open(system.Path("/usr/" + libcuda))
	lab.Check(t, err)
	defer held.Close()
	was := contentOf(t, held.Name())
	rpm("--upgrade", "--nodeps", newer.file(t, "rpm"))
	if contentOf(t, held.Name()) != was+"newer" || contentOf(t, fmt.Sprint("/proc/self/fd/", held.Fd())) != was {
		t.Errorf("the upgrade did not put a new library in place of the open one")
	}
	checkContent(t, "after the upgrade", system.Path(daemonJSON), setUp)
	rpm("--verify", "--nodeps", "gpu-shared")

	rpm("--erase", "gpu-shared")
	checkContent(t, "after the erasure", system.Path(daemonJSON), settings)
	lab.Output(t, exec.Command("umount", system.Path("/proc")))
	if left := oursIn(t, system.Root); len(left) > 0 {
		t.Errorf("the erasure left %q", left)
	}
}

func TestCompletionOffersVerbsAndFlagsAndManPagesAreWritten(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	lab.Output(t, exec.Command(lab.Built(t, "bin/gpu-shared"), "write-manual", dir))
	lab.CheckHas(t, contentOf(t, dir+"/man/man1/gpu-shared-setup.1"), "--dry-run", "Nothing is restarted")
	for line, want := range map[string]string{
		"gpu-shared do":               "doctor",
		"gpu-shared setup pod":        "podman",
		"gpu-shared setup docker --u": "--undo",
		"gpu-shared mig en":           "enable",
		"gpu-shared exec -- top --i":  "",
	} {
		const script = `. "$0"; COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _gpu_shared; echo "${COMPREPLY[@]}"`
		if got := lab.Output(t, exec.Command("bash", "-c", script, dir+"/bash-completion/completions/gpu-shared", line)); got != want {
			t.Errorf("%q is completed with %q, want %q", line, got, want)
		}
	}
}

func TestPackagedProgramsRunOnGlibc228(t *testing.T) {
	needRelease(t)
	node, root := lab.NewNode(t, "t4"), lab.TempDir(t)
	lab.Output(t, exec.Command("cp", "--archive", lab.Tool(t, "gcc-amd64", "x86_64-conda-linux-gnu/sysroot")+"/.", root))
	lab.Output(t, exec.Command("dpkg-deb", "--extract", packages(lab.Built(t, "packages/amd64")).file(t, "deb"), root+"/deb"))
	for _, dir := range []string{"/proc", "/dev", node.Sim.Root(), filepath.Dir(node.ConfigFile())} {
		lab.Check(t, os.MkdirAll(root+dir, 0o755))
		lab.Output(t, exec.Command("mount", "--bind", dir, root+dir))
	}
	lab.CheckHas(t, lab.Output(t, exec.Command("chroot", root, "/lib64/libc.so.6")), "version 2.28")
	const ours = "/deb/usr/bin/gpu-shared"
	lab.Output(t, node.Command("chroot", root, ours, "exec", "--memory=1Gi", "--", ours, "doctor", "--trial"))
	lab.Output(t, exec.Command("chroot", root, "/deb/usr/libexec/gpu-shared/nvidia-cdi-hook", "--version"))
}

func TestPackagedProgramsForArmStartUnderEmulation(t *testing.T) {
	needRelease(t)
	root := lab.TempDir(t)
	lab.Output(t, exec.Command("dpkg-deb", "--extract", packages(lab.Built(t, "packages/arm64")).file(t, "deb"), root))
	emulated := func(args ...string) *exec.Cmd {
		return exec.Command(lab.Tool(t, "qemu", "usr/bin/qemu-aarch64-static"),
			append([]string{"-L", lab.Tool(t, "gcc-arm64", "aarch64-conda-linux-gnu/sysroot")}, args...)...)
	}
	lab.CheckHas(t, lab.Output(t, emulated(root+"/usr/bin/gpu-shared", "version")), "gpu-shared version")
	lab.Output(t, emulated(root+"/usr/bin/containerd-shim-gpu-shared-v2", "-v"))
	lab.Output(t, emulated(root+"/usr/libexec/gpu-shared/nvidia-cdi-hook", "--version"))
	lab.Fails(t, emulated(root+"/usr/bin/gpu-shared-hook"), "a container runtime runs this")
	// The loader takes the library for its own machine's, and goes on to look for the driver.
	lab.Fails(t, emulated("-E", "LD_PRELOAD="+root+"/usr/"+libcuda, root+"/usr/bin/gpu-shared"), "/.gpu-shared/driver/libcuda.so")
}

func TestWithNoPackageACloneInstallsRunsAndUninstalls(t *testing.T) {
	needRelease(t)
	forgetSetUp(t)
	clone, prefix := lab.TempDir(t), lab.TempDir(t)
	lab.Output(t, exec.Command("git", "clone", "--quiet", "file://"+lab.Source(), clone))
	if out, err := exec.Command("make", "-C", clone, "install", "PREFIX="+prefix).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	lab.Check(t, os.RemoveAll(clone+"/build"))

	node := lab.NewNode(t, "t4")
	daemon := lab.Start(t, node.Command(prefix+"/bin/gpu-shared", "daemon"))
	lab.Await(t, "the daemon", func() bool { return daemon.Exited() || node.CLI("status").Run() == nil })
	run := node.Runc().Run(lab.Container{Request: memory("2Gi")})
	run.Path = prefix + "/bin/gpu-shared-runtime"
	p := probe.Start(t, run)
	checkCap(t, p, 2*GiB)
	p.Close()

	lab.Output(t, exec.Command("make", "-C", clone, "uninstall", "PREFIX="+prefix))
	if left := append(oursIn(t, prefix), oursIn(t, "/etc/systemd")...); len(left) > 0 {
		t.Errorf("it left %q", left)
	}
}
