package host

import (
	"errors"
	"os"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestVulkanProgramsHaveSharesButADesktopOnlyIfTheAdminAsks(t *testing.T) {
	m := newMachine(t, "t4", "[quota]\nmemory = \"1Gi\"\n", lab.WithVulkan(t))
	// Only the name of the display's device counts.
	const withDisplay = `mount -t tmpfs lab /mnt && mkdir /mnt/dri && touch /mnt/dri/card0 && mount -t overlay -o lowerdir=/mnt:/dev lab /dev && exec setpriv --reuid=4001 --regid=4001 --clear-groups "$@"`
	vulkan := lab.VulkanProbe(t)
	check := func(kind string, wantRefusal bool) {
		t.Helper()
		cmd, commands := plain("alice", m.Command(vulkan[0], vulkan[1]), "DISPLAY=:0"), []string{"start 3 0"}
		switch kind {
		case "window":
			commands = []string{"start 3 1"}
		case "compositor":
			cmd, commands = plain("root", m.Command("unshare", append([]string{"--mount", "sh", "-c", withDisplay, "sh"}, vulkan...)...)), []string{"display", "start 3 0"}
		case "window under exec":
			cmd, commands = plain("alice", m.Exec(lab.Keys("memory=1Gi"), append([]string{"env", "-u", "XDG_CONFIG_DIRS", "-u", "LD_LIBRARY_PATH"}, vulkan...)...), "DISPLAY=:0"), []string{"start 3 1"}
		}
		p := probe.Start(t, lab.Validated(t, cmd))
		for _, command := range append(commands, "use 0", "alloc 500000000") {
			p.Must("%s", command)
		}
		if _, err := p.Do("alloc 1000000000"); errors.Is(err, probe.Code(2)) != wantRefusal || !wantRefusal && err != nil {
			t.Errorf("past its user's quota, a %s gets %v", kind, err)
		}
		if kind == "job" && wantRefusal {
			m.checkShares("process alice")
		}
		p.Close()
	}
	for kind, refused := range map[string]bool{"job": true, "window under exec": true, "window": false, "compositor": false} {
		check(kind, refused)
		m.AwaitEmpty()
	}
	lab.Output(t, m.CLI("setup", "host", "--desktop"))
	lab.Output(t, m.CLI("setup", "host"))
	check("compositor", true)
	check("window", true)

	m.StopDaemon()
	check("job", false)
	lab.Output(t, m.CLI("setup", "host", "--undo"))
	if _, err := os.Stat("/etc/vulkan/implicit_layer.d/gpu-shared.json"); err == nil {
		t.Error("the manifest is left")
	}
}
