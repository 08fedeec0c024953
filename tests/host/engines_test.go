package host

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// The generator is given a root whose loader cache is the host's, and in which only that leads to the driver.
func TestNVIDIAsGeneratorFindsTheRealDriverAsBefore(t *testing.T) {
	m := newMachine(t, "t4", "")
	generate := func() string {
		return lab.Output(t, plain("root", m.WithDevices(m.Command(lab.Built(t, "test/nvidia-cdi-spec"), "/", lab.Built(t, "libexec/gpu-shared/nvidia-cdi-hook")))))
	}
	with := generate()
	var spec cdispecs.Spec
	lab.Check(t, json.Unmarshal([]byte(with), &spec))
	edits := (&cdi.ContainerEdits{ContainerEdits: &spec.ContainerEdits}).Append(&cdi.ContainerEdits{ContainerEdits: &spec.Devices[0].ContainerEdits})
	for _, node := range edits.DeviceNodes {
		node.HostPath = m.Sim.Root() + node.Path
	}
	const socket = "/run/nvidia-persistenced/socket"
	edits.Mounts = append(edits.Mounts, &cdispecs.Mount{HostPath: m.Sim.Root() + socket, ContainerPath: socket, Options: []string{"bind"}})
	runc := m.Runc()
	bundle := runc.Bundle(lab.Container{}).Edit(func(spec *specs.Spec) { lab.Check(t, edits.Apply(spec)) })
	checkBare(probe.Start(t, runc.Plain("run", "--bundle", bundle.Dir, bundle.Name)))

	checkTotal(t, probe.Start(t, runc.Run(lab.Container{Request: lab.Request{"memory": "2Gi"}})), 2*GiB)
	lab.Output(t, m.CLI("setup", "host", "--undo"))
	if without := generate(); with != without {
		t.Errorf("the spec was\n%s\nand after setup host is\n%s", without, with)
	}
}

// home gives a user a folder to work in.
func home(t *testing.T, user string) string {
	dir := lab.TempDir(t)
	lab.Check(t, os.Chown(dir, int(lab.UIDs[user]), int(lab.UIDs[user])))
	return dir
}

func TestApptainerAsAUserRunsIt(t *testing.T) {
	lab.Slow(t)
	m := newMachine(t, "t4,t4", "[quota]\nmemory = '4Gi'")
	tool, dir := lab.Tool(t, "apptainer"), home(t, "alice")
	env := []string{"HOME=" + dir, "PATH=" + tool + "/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	archive, _ := lab.NewImage(t).Archive()
	lab.Check(t, os.Chmod(archive, 0o644))
	lab.Output(t, plain("alice", m.Command(tool+"/bin/apptainer", "build", "--sandbox", dir+"/image", "docker-archive:"+archive), env...))
	// The binds are for the simulator, whose libraries must find its server.
	args := []string{tool + "/bin/apptainer", "--silent", "exec", "--nv", "--userns", "--bind", m.Sim.Root() + "/run/nvidia-persistenced:/run/nvidia-persistenced", dir + "/image", "probe"}
	start := func(cmd *exec.Cmd) *probe.Probe {
		t.Helper()
		// The shell stays, since Apptainer loses its files if it is the last to leave a mount namespace.
		cmd.Args = append([]string{"setpriv", "--reuid=alice", "--regid=alice", "--init-groups", "sh", "-c", `"$@"; exit`, "sh"}, cmd.Args...)
		cmd = m.WithDevices(cmd)
		return probe.Start(t, plain("root", cmd, env...))
	}

	p := start(m.Exec(lab.Keys("memory=2Gi devices=1"), args...))
	checkTotal(t, p, 2*GiB)
	p.Refused(2 * GiB)
	if uuids := p.UUIDs(); len(uuids) != 1 || uuids[0] != m.Status().GPUs[1].UUID || p.NVML(1).Total != 2*GiB {
		t.Errorf("it sees %v", uuids)
	}
	p.Close()

	p = start(m.Command(args[0], args[1:]...)).Context(0)
	p.Alloc(3 * GiB)
	p.Refused(1 * GiB)
	m.checkShares("process alice")
	p.Close()
	m.CheckKills()
	m.StopDaemon()
	checkBare(start(m.Command(args[0], args[1:]...)))
}

func TestRootlessPodmanIsBookedAsItsUser(t *testing.T) {
	lab.Slow(t)
	m := newMachine(t, "t4", "[quota]\nmemory = '6Gi'")
	podman, dir := m.Podman(), home(t, "alice")
	lab.Output(t, m.CLI("setup", "podman"))
	lab.WriteFile(t, "/etc/subuid", "alice:100000:65536\n", 0o644)
	lab.WriteFile(t, "/etc/subgid", "alice:100000:65536\n", 0o644)
	helpers := lab.TempDir(t)
	lab.Output(t, exec.Command("install", "--mode=4755", lab.Tool(t, "podman", "usr/bin/newuidmap"), lab.Tool(t, "podman", "usr/bin/newgidmap"), helpers))
	lab.WriteFile(t, "/etc/ld.so.conf.d/podman.conf", lab.Tool(t, "podman", "usr/lib/x86_64-linux-gnu")+"\n", 0o644)
	lab.Output(t, exec.Command("ldconfig", "-X"))
	defer os.Remove("/etc/ld.so.conf.d/podman.conf")
	asAlice := func(args ...string) *exec.Cmd {
		cmd := podman.Command(append([]string{"--storage-driver=vfs", "--tmpdir=" + dir + "/tmp", "--runtime=gpu-shared"}, args...)...)
		path := cmd.Env[len(cmd.Env)-1]
		return plain("alice", cmd, "HOME="+dir, "XDG_RUNTIME_DIR="+dir, strings.Replace(path, "=", "="+helpers+":", 1))
	}
	defer func() {
		_ = asAlice("rm", "--all", "--force", "--time=0").Run() // one may be on its way out
		lab.Output(t, asAlice("system", "migrate"))             // this ends the process that holds her user namespace
	}()
	archive, image := lab.NewImage(t).Archive()
	lab.Check(t, os.Chmod(archive, 0o644))
	lab.Output(t, asAlice("load", "--input", archive))
	run := func(flags ...string) *exec.Cmd {
		return asAlice(append(append([]string{"run", "--rm", "--interactive", "--network=none"}, flags...), image, "probe")...)
	}

	p := probe.Start(t, run("--name=train", "--user=1000", "--env=GPU_SHARED_MEMORY=4Gi"))
	checkTotal(t, p, 4*GiB)
	p.Alloc(2 * GiB)
	second := probe.Start(t, asAlice("exec", "--interactive", "train", "probe")).Context(0)
	second.Refused(2 * GiB)
	if s := m.checkShares("container alice").Shares[0]; s.Use[0].Processes != 2 {
		t.Errorf("its share has %+v", s.Use)
	}
	lab.Fails(t, run("--env=GPU_SHARED_MEMORY=4Gi"), "quota")
	lab.Fails(t, run("--env=GPU_SHARED_MEMORY=1Gi", "--env=GPU_SHARED_USER=bob"), "only root")
	usage := fmt.Sprintf("%s/shares/%s/usage", m.StateDir(), m.Status().Shares[0].ID)
	lab.Fails(t, plain("bob", m.Command("cat", usage)), "Permission denied")

	m.KillDaemon()
	m.StartDaemon()
	lab.Fails(t, asAlice("exec", "train", "probe", "driver /.gpu-shared/driver/libcuda.so", "context 0", fmt.Sprint("alloc ", 4*GiB), "wait"), "went around")
	p.Close()
	m.AwaitEmpty()
}
