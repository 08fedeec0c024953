package install

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestPackageGivesBarePyTorchFromSSHCronAndUnitsItsUsersShares(t *testing.T) {
	d := newDebian(t)
	python := lab.Frameworks(t) + "/bin/python"
	_, newer := twoVersions(t, "deb")
	lab.Check(t, os.Mkdir(d.root+"/opt/bin", 0o755))
	for path, source := range map[string]string{
		"/opt/bin/": lab.Built(t, "bin/simgpu"), "/opt/": lab.Built(t, "simgpu"), "/opt/gpu-shared.deb": newer.file(t, "deb"),
		"/opt/train.py": lab.Source("tests/frameworks/testdata/notebook.py"), "/opt/probe": lab.Built(t, "test/probe"),
	} {
		d.copy(source, path)
	}
	put(t, d.root+"/etc/systemd/system/simgpu.service", simulatorUnit)
	put(t, d.root+"/etc/ld.so.conf.d/nvidia.conf", "/run/nvidia/driver/usr/lib64\n")
	put(t, d.root+"/etc/gpu-shared/config.toml", "[quota]\nmemory = '3Gi'\n[quota.user.root]\nmemory = 'unlimited'\n[outsiders]\naction = 'kill'\n")
	d.boot("--bind-ro=" + lab.Built(t, "."))
	// From here on, nothing names the simulator: its driver is in the loader's cache, as a real one is.
	sh := func(script string) string { t.Helper(); return d.sh("unset GPU_SHARED_DRIVER_ROOT; " + script) }
	sh("systemctl enable --now simgpu && ldconfig && cp -a /run/nvidia/driver/dev/nvidia* /dev/ && apt-get install --yes /opt/gpu-shared.deb && gpu-shared setup host")
	sh(`ssh-keygen -q -N '' -f /root/key && echo "AuthorizedKeysFile /etc/ssh/key" >>/etc/ssh/sshd_config && cp /root/key.pub /etc/ssh/key && systemctl restart ssh &&
		for user in alice bob carol; do useradd --create-home --password '*' $user; done`)

	sh(`systemd-run --unit=service --property=SystemCallFilter=@system-service --property=StandardInput=null gpu-shared exec --name service --memory 6Gi -- \
		sh -c 'mkfifo /run/cells && exec /opt/probe <>/run/cells >/run/answers'`)
	var users []*probe.Probe
	for _, user := range []string{"alice", "bob", "carol"} {
		p := probe.Start(t, d.command(fmt.Sprintf("exec ssh -o StrictHostKeyChecking=no -i /root/key %s@127.0.0.1 %s /opt/train.py", user, python)))
		p.Must("held = marked(2 * GiB)")
		if _, err := p.Do("tensor(2 * GiB)"); err != probe.OutOfMemory { //nolint:errorlint // Never wrapped.
			t.Errorf("past %s's quota, PyTorch gave %v", user, err)
		}
		lab.AwaitHas(t, p.Stderr, "quota")
		users = append(users, p)
	}
	sh(`printf 'context 0\nfill\n' >/run/cells`)
	lab.Await(t, "the service to fill its guarantee", func() bool { return strings.Count(sh("cat /run/answers"), "ok") == 2 })
	sh(`systemd-run --uid=alice /opt/probe 'context 0' wait; echo "* * * * * bob flock -n /tmp/once /opt/probe 'context 0' wait" >/etc/cron.d/job; systemctl restart cron`)
	want := []string{"alice probe", "alice train.py", "bob probe", "bob train.py", "carol train.py", "root service"}
	lab.Await(t, fmt.Sprint("the shares ", want), func() bool {
		var got []string
		for _, s := range d.shares() {
			got = append(got, s.User+" "+s.Owner.Name)
		}
		slices.Sort(got)
		return slices.Equal(got, want)
	})

	sh("systemctl reload gpu-shared && systemctl restart gpu-shared")
	for _, p := range users {
		p.Must("assert is_marked(held); more = tensor(256 * MiB)")
	}
	for _, kind := range []client.EventKind{client.EventKill, client.EventOutsider} {
		if events := sh("gpu-shared events --json"); strings.Contains(events, `"kind":"`+string(kind)) {
			t.Errorf("%s", events)
		}
	}
	for _, p := range users {
		p.Close()
	}
	lab.AwaitHas(t, func() string { return sh("gpu-shared history") }, "alice", "bob", "carol", "train.py")
	sh(fmt.Sprintf("apt-get purge --yes gpu-shared && ! ldconfig -p | grep gpu-shared && runuser -u carol /opt/probe 'context 0' 'alloc %d'", 5*GiB))
}
