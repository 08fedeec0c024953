package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// debian is a copy of a fresh Debian, which sees nothing of the checkout.
type debian struct {
	t             *testing.T
	root, storage string
	nspawn        *lab.Process
	init          string // its pid
}

func newDebian(t *testing.T) *debian {
	t.Helper()
	needRelease(t)
	dir := lab.TempDir(t)
	d := &debian{t: t, root: dir + "/root", storage: dir + "/docker"}
	lab.Output(t, exec.Command("mkdir", d.root, d.storage, dir+"/upper", dir+"/work"))
	lab.Output(t, exec.Command("mount", "-t", "overlay", "-o",
		fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", lab.Built(t, "tools/debian"), dir), "debian", d.root))
	return d
}

func (d *debian) copy(source, path string) {
	d.t.Helper()
	lab.Output(d.t, exec.Command("cp", "--recursive", source, d.root+path))
}

// The simulator stands where the GPU Operator would put a driver.
const (
	driverVariable = "GPU_SHARED_DRIVER_ROOT=/run/nvidia/driver"
	simulatorUnit  = `[Unit]
Before=gpu-shared.service
[Service]
Type=notify
NotifyAccess=all
ExecStart=/opt/bin/simgpu run t4 -- sh -c 'mkdir -p /run/nvidia/driver && mount --bind $$GPU_SHARED_DRIVER_ROOT /run/nvidia/driver && systemd-notify --ready && exec sleep infinity'
[Install]
WantedBy=multi-user.target
`
)

// boot starts systemd as pid 1. systemd-nspawn keeps it from the machine's own kernel settings.
func (d *debian) boot(flags ...string) {
	d.t.Helper()
	lib := d.root + "/usr/lib/x86_64-linux-gnu"
	cmd := exec.Command(lib+"/ld-linux-x86-64.so.2", "--library-path", lib+":"+lib+"/systemd", d.root+"/usr/bin/systemd-nspawn",
		"--boot", "--directory", d.root, "--register=no", "--keep-unit", "--private-network", "--link-journal=no", "--console=pipe",
		"--capability=all", "--bind", d.storage+":/var/lib/docker", "--rlimit=RLIMIT_NOFILE=1024:4096")
	cmd.Args = append(cmd.Args, flags...)
	cmd.Env = []string{"SYSTEMD_SECCOMP=0", "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1"}
	d.nspawn = lab.Start(d.t, cmd)
	lab.Await(d.t, "systemd to be up", func() bool {
		if d.nspawn.Exited() {
			d.t.Fatalf("systemd-nspawn has ended:\n%s", d.nspawn.Stdout())
		}
		children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", cmd.Process.Pid))
		d.init = strings.TrimSpace(string(children))
		name, _ := os.ReadFile("/proc/" + d.init + "/comm")
		return string(name) == "systemd\n" && d.command("systemctl is-active multi-user.target").Run() == nil
	})
}

func (d *debian) command(script string) *exec.Cmd {
	cmd := exec.Command("nsenter", "--all", "--root", "--wd", "--target", d.init, "sh", "-c", script)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root", driverVariable}
	return cmd
}

func (d *debian) sh(script string) string {
	d.t.Helper()
	return lab.Output(d.t, d.command(script))
}

func (d *debian) shares() []client.ShareStatus {
	d.t.Helper()
	var status client.Status
	lab.Check(d.t, json.Unmarshal([]byte(d.sh("gpu-shared status --json")), &status))
	return status.Shares
}

func TestDebianPackageFromInstallToPurgeUnderSystemd(t *testing.T) {
	d := newDebian(t)
	older, newer := twoVersions(t, "deb")
	archive, image := lab.NewImage(t).Archive()
	lab.Check(t, os.Mkdir(d.root+"/opt/bin", 0o755))
	for path, source := range map[string]string{
		"/opt/bin/": lab.Built(t, "bin/simgpu"), "/opt/": lab.Built(t, "simgpu"), "/opt/image.tar": archive,
		"/opt/older.deb": older.file(t, "deb"), "/opt/newer.deb": newer.file(t, "deb"),
	} {
		d.copy(source, path)
	}
	const settings = "{\"bridge\": \"none\", \"iptables\": false}\n"
	put(t, d.root+daemonJSON, settings)
	put(t, d.root+"/etc/systemd/system/simgpu.service", simulatorUnit)
	put(t, d.root+"/etc/systemd/system/gpu-shared.service.d/driver.conf", "[Service]\nEnvironment="+driverVariable+"\n")
	containerdSettings := contentOf(t, d.root+containerdConfig)
	d.boot()
	t.Cleanup(func() {
		if t.Failed() && !d.nspawn.Exited() {
			t.Log(d.sh("journalctl --no-pager --lines=25 -u gpu-shared -u docker -u simgpu"))
		}
	})
	d.sh("systemctl enable --now simgpu && docker load --input /opt/image.tar")
	lab.CheckHas(t, d.sh("docker info --format '{{.CgroupDriver}}'"), "systemd")
	const engines = "systemctl show --property=MainPID docker containerd"
	enginesBefore := d.sh(engines)
	run := func(flags string) *probe.Probe {
		return probe.Start(t, d.command(fmt.Sprintf("exec docker run --rm -i --network=none %s %s %s", flags, image, lab.ProbePath)))
	}

	t.Log(d.sh("apt-get install --yes /opt/older.deb >/dev/null && gpu-shared setup"))
	tenant := run("--name tenant --runtime gpu-shared -e GPU_SHARED_MEMORY=4Gi")
	checkCap(t, tenant, 4*GiB)
	if now := d.sh(engines); now != enginesBefore {
		t.Errorf("setup restarted an engine: %q, and before %q", now, enginesBefore)
	}
	lab.Fails(t, d.command("gpu-shared doctor >&2"), "systemctl restart containerd")
	t.Log(d.sh("gpu-shared setup containerd --restart && gpu-shared doctor"))
	d.sh("getent group gpu-shared && man gpu-shared-hook && systemd-analyze verify gpu-shared.service")

	lab.Fails(t, d.command("gpu-shared-hook refuse 'heard under crun'"))
	lab.Await(t, "the journal to have it", func() bool { return strings.Contains(d.sh("journalctl -t gpu-shared-hook"), "heard under crun") })

	tenant.Alloc(2 * GiB)
	const library, daemon = "docker exec tenant sha256sum /.gpu-shared/libcuda.so.1", "systemctl show --property=MainPID gpu-shared"
	id, libraryBefore, daemonBefore := d.shares()[0].ID, d.sh(library), d.sh(daemon)
	for _, step := range []string{"systemctl daemon-reload", "apt-get install --yes /opt/newer.deb"} {
		d.sh(step)
		// The simulator's nodes have no driver behind them. A device that is forbidden gives EPERM.
		if _, err := tenant.Do("open /dev/nvidia0"); !errors.Is(err, probe.Code(syscall.ENXIO)) {
			t.Errorf("after %s, opening the card gives %v", step, err)
		}
		second := probe.Start(t, d.command("exec docker exec -i tenant "+lab.ProbePath))
		checkCap(t, second, 4*GiB)
		second.Refused(2 * GiB)
		second.Close()
		checkCap(t, tenant, 4*GiB)
		if shares := d.shares(); len(shares) != 1 || shares[0].ID != id || d.sh(library) != libraryBefore {
			t.Errorf("after %s, the tenant has another library or another share: %+v", step, shares)
		}
	}
	if d.sh(daemon) == daemonBefore || !strings.HasSuffix(contentOf(t, d.root+"/usr/"+libcuda), "newer") {
		t.Errorf("the upgrade left the old daemon or the old library")
	}

	// The hardened daemon can still kill a user's process, and tell it why.
	lab.Fails(t, d.command(fmt.Sprintf("docker run --rm --network=none --user 1000 --runtime gpu-shared -e GPU_SHARED_MEMORY=1Gi %s %s "+
		"'driver /.gpu-shared/driver/libcuda.so' 'context 0' 'alloc %d' wait", image, lab.ProbePath, 2*GiB)), "gpu-shared", "kill")
	tenant.Close()

	d.sh("gpu-shared setup --default-runtime --restart && docker run -d --name service --restart always --stop-timeout 0 --network=none -e GPU_SHARED_MEMORY=3Gi " + image + " sleep 9999")
	for _, lateDriver := range []bool{false, true} {
		if lateDriver {
			put(t, d.root+"/etc/systemd/system/simgpu.service",
				strings.NewReplacer("Before=", "After=", "[Service]", "[Service]\nExecStartPre=sleep 5").Replace(simulatorUnit))
		}
		d.nspawn.Stop(syscall.SIGTERM)
		d.boot()
		checkCap(t, probe.Start(t, d.command("exec docker exec -i service "+lab.ProbePath)), 3*GiB)
		if restarts := d.sh("systemctl show --value --property=NRestarts gpu-shared"); restarts != "0" {
			t.Errorf("with a late driver (%v), the unit failed %s times", lateDriver, restarts)
		}
	}
	d.sh("docker rm --force service")
	checkWholeCard(t, run("--gpus all"))

	// A container of the default runtime outlives the package.
	d.sh("docker run -d --name web --stop-timeout 0 --network=none " + image + " sleep 9999")
	d.sh("apt-get remove --yes gpu-shared && docker restart web && docker rm --force web")
	d.sh("apt-get install --yes /opt/newer.deb && gpu-shared setup --default-runtime --restart")

	t.Log(d.sh("apt-get purge --yes gpu-shared | grep -E '^(docker|containerd):'"))
	checkContent(t, "after the purge", d.root+daemonJSON, settings)
	checkContent(t, "after the purge", d.root+containerdConfig, containerdSettings)
	run("").Close()
	d.sh("systemctl restart containerd docker")
	run("").Close()
	if left := d.sh("find /etc /usr /var/lib -path /var/lib/docker -prune -o -name '*gpu-shared*' -not -name '*.service.d' -print; pidof gpu-shared || true"); left != "" {
		t.Errorf("the purge left %s", left)
	}
}

func TestLintianFindsNoErrorInThePackages(t *testing.T) {
	d := newDebian(t)
	for _, arch := range []string{"amd64", "arm64"} {
		d.copy(packages(lab.Built(t, "packages/"+arch)).file(t, "deb"), "/opt/"+arch+".deb")
		cmd := exec.Command("chroot", "--userspec=nobody", d.root, "lintian", "--fail-on=error", "/opt/"+arch+".deb")
		cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/tmp"}
		t.Log(lab.Output(t, cmd))
	}
}
