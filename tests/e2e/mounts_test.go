package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// deepLink is deeper than any of our mounts, so the runtime mounts a volume there after them.
const deepLink = "/a/b/c/d/e/link"

// ownDriver is where imageWithDriver keeps a driver that would go around the cap.
const ownDriver = "/opt/driver/libcuda.so.1"

func imageWithDriver(t *testing.T, node *lab.Node) *lab.Image {
	t.Helper()
	image := lab.NewImage(t)
	image.Copy(node.Driver("libcuda.so.1"), ownDriver)
	image.Env = append(image.Env, "LD_LIBRARY_PATH="+filepath.Dir(ownDriver))
	return image
}

// withVolume adds a writable volume that holds a copy of one of the host's files.
func withVolume(t *testing.T, bundle *lab.Bundle, file, at string) *lab.Bundle {
	t.Helper()
	volume := filepath.Join(lab.TempDir(t), "volume")
	lab.WriteFile(t, volume, lab.ReadFile(t, file), 0o777)
	return bundle.Edit(func(spec *specs.Spec) {
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: at, Type: "bind", Source: volume, Options: []string{"rbind", "rw"}})
	})
}

// inUserNamespace lays out a container whose root is not the host's. Run it with Node.WithDevices.
func inUserNamespace(t *testing.T, runc *lab.Runc, c lab.Container) *lab.Bundle {
	t.Helper()
	// As an engine does, give the image to the user that is root inside.
	const root = 200000
	lab.Output(t, exec.Command("chown", "-hR", "200000:200000", c.Image.Root))
	bundle := runc.Bundle(c).Edit(func(spec *specs.Spec) {
		ids := []specs.LinuxIDMapping{{HostID: root, Size: 65536}}
		spec.Linux.UIDMappings, spec.Linux.GIDMappings = ids, ids
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	})
	lab.Check(t, os.Chown(filepath.Join(bundle.Dir, "rootfs"), root, root))
	return bundle
}

// checkMasked checks that the container "tenant" has our library over its own driver, and cannot write to it.
func checkMasked(t *testing.T, runc *lab.Runc, p *probe.Probe) {
	t.Helper()
	checkContainerCap(t, p, 2*GiB)
	options := lab.Output(t, runc.Exec("tenant", "awk", `$5 == "`+ownDriver+`" { print $6 }`, "/proc/self/mountinfo"))
	if !strings.HasPrefix(options, "ro,nosuid,nodev") {
		t.Errorf("the mask is mounted %q", options)
	}
}

func TestVolumeCannotTakeThePlaceOfOurFiles(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100")
	runc := node.Runc()
	for _, name := range []string{"libcuda.so.1", "libnvidia-ml.so.1", "limits", "usage", "driver/libcuda.so", "driver/libnvidia-ml.so"} {
		t.Run(name, func(t *testing.T) {
			ours := "/.gpu-shared/" + name
			image := imageWithDriver(t, node)
			image.Link(ours, deepLink)
			c := lab.Container{Image: image, Request: memory("2Gi"), Args: []string{"true"}}
			lab.Fails(t, withVolume(t, runc.Bundle(c), node.Driver("libcuda.so.1"), deepLink).Run(), ours+" is not our file")
			mapped := withVolume(t, inUserNamespace(t, runc, c), node.Driver("libcuda.so.1"), deepLink)
			lab.Fails(t, node.WithDevices(mapped.Run()), ours+" is not our file")
		})
	}
	node.AwaitEmpty()
}

func TestImageCannotRedirectOurMounts(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100")
	runc := node.Runc()
	versioned, err := filepath.EvalSymlinks(node.Driver("libcuda.so.1"))
	lab.Check(t, err)
	for link, target := range map[string]string{
		"/.gpu-shared":                                 "/tmp",
		"/.gpu-shared/limits":                          "usage",
		"/.gpu-shared/driver/libcuda.so":               "/tmp/libcuda.so.1",
		"/.gpu-shared/usage":                           "/sys/kernel/uevent_seqnum",
		strings.TrimPrefix(versioned, node.Sim.Root()): "/dev/kmsg",
	} {
		t.Run(link, func(t *testing.T) {
			image := lab.NewImage(t)
			image.Link(target, link)
			lab.Fails(t, runc.Run(lab.Container{Image: image, Request: memory("2Gi"), Args: []string{"true"}}), link, "a link")
		})
	}
	node.AwaitEmpty()
}

func TestNothingIsMountedOverTheKernelsFiles(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100")
	runc := node.Runc()
	for _, target := range []string{"/proc/sys/kernel/hostname", "/sys/kernel/uevent_seqnum", "/dev/nvidiactl", "/elsewhere/sys/kernel/hostname"} {
		t.Run(target, func(t *testing.T) {
			image := lab.NewImage(t)
			image.Link(target, ownDriver)
			image.Env = append(image.Env, "LD_LIBRARY_PATH="+filepath.Dir(ownDriver))
			bundle := runc.Bundle(lab.Container{Image: image, Request: memory("2Gi"), Args: []string{"true"}}).Edit(func(spec *specs.Spec) {
				spec.Mounts = append(spec.Mounts, specs.Mount{Destination: "/elsewhere", Type: "proc", Source: "proc"})
			})
			lab.Fails(t, bundle.Run(), ownDriver, target, "nothing may be mounted")
		})
	}
	node.AwaitEmpty()
}

func TestMaskIsReadOnly(t *testing.T) {
	onEach(t, []string{"as-root", "in-a-user-namespace", "before-linux-5.12"}, func(t *testing.T, how string) {
		node := lab.StartNode(t, "t4")
		runc := node.Runc()
		c := lab.Container{Name: "tenant", Image: imageWithDriver(t, node), Request: memory("2Gi")}
		if how == "before-linux-5.12" {
			withoutMountSetattr(t)
		}
		if how == "in-a-user-namespace" {
			checkMasked(t, runc, probe.Start(t, node.WithDevices(inUserNamespace(t, runc, c).Run())))
		} else {
			checkMasked(t, runc, probe.Start(t, runc.Run(c)))
		}
	})
}

// withoutMountSetattr makes the kernel lack that call, for the programs that the test starts from now on.
func withoutMountSetattr(t *testing.T) {
	t.Helper()
	runtime.LockOSThread() // for good, so the thread and its filter end with the test
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_MOUNT_SETATTR, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)))
	if err := unix.MountSetattr(-1, "", 0, new(unix.MountAttr)); errno != 0 || !errors.Is(err, unix.ENOSYS) {
		t.Fatalf("setting the filter gave %v, and the call then %v", errno, err)
	}
}

// People turn off an image's compatibility driver in this way.
func TestDriverThatItsUserMaskedWithDevNullIsLeftAlone(t *testing.T) {
	t.Parallel()
	const compat = "/usr/local/cuda/compat/libcuda.so.1"
	run := lab.StartNode(t, "t4").Runc().Run(lab.Container{Request: memory("2Gi"), Mounts: map[string]string{compat: "/dev/null"}})
	checkContainerCap(t, probe.Start(t, run), 2*GiB)
}

func TestUpgradeWhileAContainerIsCreatedDoesNotRefuseIt(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	library := filepath.Join(node.Install(), "libexec/gpu-shared/container/libcuda.so.1")
	node.StartDaemon()
	runc := node.Runc()
	// This runs after the runtime has mounted the library, and before our hook looks at it.
	upgrade := specs.Hook{Path: "/bin/sh", Args: []string{"sh", "-c", `/bin/cp "$0" "$0.new" && /bin/mv "$0.new" "$0"`, library}}
	bundle := runc.Bundle(lab.Container{Name: "tenant", Image: imageWithDriver(t, node), Request: memory("2Gi")}).Edit(func(spec *specs.Spec) {
		spec.Hooks = &specs.Hooks{CreateContainer: []specs.Hook{upgrade}}
	})
	checkMasked(t, runc, probe.Start(t, bundle.Run()))
	onHost := lab.Output(t, exec.Command("stat", "-c", "%i", library))
	if lab.Output(t, runc.Exec("tenant", "stat", "-c", "%i", "/.gpu-shared/libcuda.so.1")) == onHost {
		t.Fatal("the upgrade came too early to show anything")
	}
	if lab.Output(t, runc.Exec("tenant", "stat", "-c", "%i", ownDriver)) != onHost {
		t.Error("the mask is not the host's file")
	}
}

func TestDriverThatTheLoaderFindsInAnOddWayIsMasked(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100")
	runc := node.Runc()
	for variable, file := range map[string]string{
		"LD_LIBRARY_PATH=/opt/lib:":    "/libcuda.so.1",
		"LD_LIBRARY_PATH=/opt/lib":     "/opt/lib/glibc-hwcaps/x86-64-v2/libcuda.so.1",
		"LD_LIBRARY_PATH=/up/../lib":   "/opt/lib/libcuda.so.1",
		"LD_PRELOAD=/opt/libcuda.so.1": "/opt/libcuda.so.1",
	} {
		t.Run(variable, func(t *testing.T) {
			image := lab.NewImage(t)
			image.Copy(node.Driver("libcuda.so.1"), file)
			image.Link("/opt/lib", "/up")
			c := lab.Container{Image: image, Env: []string{variable}, Request: memory("2Gi")}
			checkContainerCap(t, probe.Start(t, runc.Run(c)), 2*GiB)
		})
	}
}

func TestCheckTellsWhatItMaskedAndWhyAtLevelDebug(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	// runc shows a hook's stderr only if it fails, so the second library cannot be masked.
	image := imageWithDriver(t, node)
	image.Link("/dev/zero", "/opt/driver/libnvidia-ml.so.1")
	bundle := runc.Bundle(lab.Container{Image: image, Request: memory("2Gi")})
	lab.Fails(t, runc.Command("--log-level=debug", "run", "--bundle", bundle.Dir, bundle.Name), "debug: masked", ownDriver, "because its folder is on LD_LIBRARY_PATH")
}
