package users

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestHistoryTellsWhoUsedWhatAndHowItEnded(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	program := lab.Built(t, "test/probe")

	// Its figures outlive a restart of the daemon.
	modest := probe.Start(t, s.exec("alice", "memory=8Gi name=modest\x1b[2J")).Context(0)
	held := modest.Alloc(GiB)
	modest.Must("spin %d", int64(4e9))
	if status := s.Status(); status.GPUs[0].Utilisation[len(status.GPUs[0].Utilisation)-2] < 50 {
		t.Errorf("the card's use was %v", status.GPUs[0].Utilisation)
	}
	modest.Free(held)
	s.StopDaemon()
	s.StartDaemon()
	modest.Close()
	s.await("|")

	checkEnds(t, lab.Start(t, s.exec("bob", "memory=1Gi name=failed", "sh", "-c", "exit 3")), 3)
	s.await("|")
	lab.Fails(t, s.exec("bob", "memory=1Gi name=greedy", program, "driver "+s.CopyOfDriver(), "context 0", fmt.Sprint("alloc ", 2*GiB), "wait"), "killed")
	s.await("|")
	s.submit("bob", "stopped", "memory=1Gi")
	lab.Output(t, s.CLI("stop", "stopped"))
	s.await("|")
	lost := s.submit("carol", "lost", "memory=1Gi")
	s.KillDaemon()
	lost.Stop(syscall.SIGTERM)
	s.StartDaemon()
	s.StopDaemon()

	var ends []string
	records := s.history()
	for _, r := range records {
		if ends = append(ends, r.User, string(r.End)); r.ExitStatus != nil {
			ends = append(ends, fmt.Sprint(*r.ExitStatus))
		}
	}
	if got, want := strings.Join(ends, " "), "alice exited 0 bob exited 3 bob killed 137 bob stopped 143 carol unknown"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if r := records[0]; r.Cap != 8*GiB || r.Peak < GiB || r.Peak > 1200*MiB || r.GPUSeconds < 2 || r.GPUSeconds > r.Seconds || r.Command != program {
		t.Errorf("the first is %+v", r)
	}
	table := lab.Output(t, as("bob", s.CLI("history")))
	lab.CheckHas(t, table, `"modest\x1b[2J" asked for 8Gi`, "memory=1.75Gi would have been enough", `sh -c "exit 3"`, "Totals of all 5 shares")
	if own := s.history("--user", "Bob"); len(own) != 3 || strings.Contains(table, "\x1b") {
		t.Errorf("Bob has %d records, and the table is %q", len(own), table)
	}
	lab.Fails(t, s.CLI("history", "--user", "bbo"), `"bbo"`)
	lab.Fails(t, as("mallory", s.CLI("history")), "group gpu-shared")
}
