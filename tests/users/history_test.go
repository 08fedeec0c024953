package users

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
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
	records := s.History()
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
	table := lab.Output(t, lab.As("bob", s.CLI("history")))
	lab.CheckHas(t, table, `"modest\x1b[2J"`, `sh -c "exit 3"`, "Totals of all 5 shares")
	if own := s.History("--user", "Bob"); len(own) != 3 || strings.Contains(table, "\x1b") {
		t.Errorf("Bob has %d records, and the table is %q", len(own), table)
	}
	lab.Fails(t, s.CLI("history", "--user", "bbo"), `"bbo"`)
	lab.Fails(t, lab.As("mallory", s.CLI("history")), "group gpu-shared")
}

// runJobs runs short jobs, one after the other, each named for its number.
func (s server) runJobs(from, to int) {
	s.t.Helper()
	for i := from; i <= to; i++ {
		lab.Output(s.t, s.exec("bob", fmt.Sprint("memory=1Gi name=", i), "true"))
	}
	s.await("|")
}

func names(records []history.Record) string {
	var all []string
	for _, r := range records {
		all = append(all, r.Name)
	}
	return strings.Join(all, " ")
}

func (s server) awaitHistory(want string) {
	s.t.Helper()
	lab.Await(s.t, "the history to hold "+want, func() bool { return names(s.History()) == want })
}

func TestCleanStopWaitsForASlowDisk(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	s.runJobs(1, 1)
	// A lease holds up whoever opens the file to write.
	file, err := os.Open(filepath.Join(layout.HistoryDir(s.StateDir()), "00000001.jsonl"))
	lab.Check(t, err)
	defer file.Close()
	lease := func(kind int) error { _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, kind); return err }
	lab.Await(t, "the lease", func() bool { return lease(unix.F_RDLCK) == nil })
	s.runJobs(2, 6)
	if got := names(s.History()); got != "1" {
		t.Fatalf("the disk was not slow, and took %s", got)
	}
	time.AfterFunc(time.Second, func() { _ = lease(unix.F_UNLCK) })
	s.StopDaemon()
	if got := names(s.History()); got != "1 2 3 4 5 6" {
		t.Errorf("the history holds %s", got)
	}
}

func TestFullDiskLosesNoRecord(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(server){
		"for a moment":   func(server) {},
		"across a stop":  func(s server) { s.StopDaemon(); s.StartDaemon() },
		"across a crash": func(s server) { s.KillDaemon(); s.StartDaemon() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startServer(t, "t4", "")
			dir := layout.HistoryDir(s.StateDir())
			lab.Check(t, os.MkdirAll(dir, 0o750))
			lab.Check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=16k"))
			t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
			// One page is left, so the disk fills in the middle of a line.
			lab.WriteFile(t, dir+"/filler", strings.Repeat("x", 12<<10), 0o600)
			s.runJobs(1, 20)
			if len(s.History()) == 20 || len(s.Events(client.EventWarning)) == 0 {
				t.Fatal("the disk did not fill, or nobody was told")
			}
			meanwhile(s)
			lab.Check(t, os.Remove(dir+"/filler"))
			s.awaitHistory("1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20")
		})
	}
}

func TestShareThatEndsWithTheMachineIsRecordedAsLastSaved(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	s.submit("bob", "ended", "memory=1Gi")
	running := s.submit("alice", "running", "memory=1Gi")
	s.StopDaemon() // which saves, as each half minute does
	s.StartDaemon()
	lab.Output(t, s.CLI("stop", "ended"))
	s.await("running |")

	s.KillDaemon()
	running.Stop(syscall.SIGTERM)
	lab.Check(t, os.RemoveAll(filepath.Join(s.StateDir(), "ledger"))) // as /run is lost
	saved := time.Now()
	for range 2 {
		s.StartDaemon()
		s.StopDaemon()
	}
	records := s.History()
	if names(records) != "ended running" || records[1].End != history.Unknown || records[1].Ended.After(saved) {
		t.Errorf("got %+v", records)
	}
}

func TestSumsAreWhatWasBookedWhenItWasBooked(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "[parking]\nhost-memory = \"64Gi\"")
	start := time.Now()
	p := probe.Start(t, s.exec("alice", "memory=12Gi park-after=1h name=notebook")).Context(0)
	// change gives times before and after a command, in seconds from the start.
	change := func(args ...string) (before, after float64) {
		time.Sleep(time.Second) // to be billed
		before = time.Since(start).Seconds()
		lab.Output(t, s.CLI(args...))
		return before, time.Since(start).Seconds()
	}
	started := time.Since(start).Seconds()
	beforeSet, afterSet := change("set", "notebook", "--memory", "4Gi")
	beforePark, afterPark := change("park", "notebook")
	s.StopDaemon()
	s.StartDaemon()
	time.Sleep(2 * time.Second) // not to be billed
	p.Stop(syscall.SIGTERM)
	s.await("|")

	least, most := 12*(beforeSet-started)+4*(beforePark-beforeSet), 12*afterSet+4*(afterPark-afterSet)
	r := s.History()[0]
	if got := r.ByteSeconds / GiB; got < least || got > most || r.Cap != 12*GiB {
		t.Errorf("it booked %.1f Gi-seconds, want %.1f to %.1f: %+v", got, least, most, r)
	}
}

func TestTotalsTakeOldAndNewRecords(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	const head = `"seconds":3600,"waitSeconds":0,"gpuSeconds":0,"gpus":2,"cap":4294967296,"peak":1073741824`
	lab.WriteFile(t, filepath.Join(layout.HistoryDir(node.StateDir()), "00000001.jsonl"), fmt.Sprintf(
		`{"user":"old",%s,"end":"killed"}`+"\n"+`{"user":"new",%[1]s,"byteSeconds":%d,"end":"exited"}`+"\n", head, 3600*GiB,
	), 0o644)
	table := strings.Join(strings.Fields(lab.Output(t, node.CLI("history"))), " ")
	lab.CheckHas(t, table, "old 1 1 - - 8.0 Gi-hours 25%", "new 1 0 - - 1.0 Gi-hours 25%")
}

func TestKilledKernelIsCountedThoughItsServerLives(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	lab.Output(t, s.exec("bob", "memory=1Gi name=notebook", "sh", "-c", `"$@"; exit 0`, "server",
		lab.Built(t, "test/probe"), "driver "+s.CopyOfDriver(), "context 0", fmt.Sprint("alloc ", 2*GiB), "wait"))
	s.await("|")
	table := strings.Join(strings.Fields(lab.Output(t, s.CLI("history"))), " ")
	lab.CheckHas(t, table, "exited 0 (1 killed)", "PEAK/CAP bob 1 1 ")
}

// minRunTime is how long a job must last to get advice.
const minRunTime = time.Second

func TestAdviceHoldsOnAnyCardOfTheNode(t *testing.T) {
	t.Parallel()
	for _, processes := range []int{1, 3} {
		t.Run(fmt.Sprint(processes), func(t *testing.T) {
			s := startServer(t, "t4,a100", "")
			engine := s.Runc()
			run := func(name, keys string) {
				all := []*probe.Probe{probe.Start(t, engine.Run(lab.Container{Name: name, Request: lab.Keys(keys)}))}
				for len(all) < processes {
					all = append(all, probe.Start(t, engine.Exec(name, lab.ProbePath)))
				}
				for _, p := range all {
					p.Context(0).Alloc(100 * MiB)
				}
				time.Sleep(minRunTime)
				for i := range all {
					all[len(all)-1-i].Close()
				}
				s.AwaitEmpty()
			}
			run("first", "memory=12Gi devices=0")
			enough := s.History()[0].Enough
			if enough == 0 {
				t.Fatal("there is no advice")
			}
			lab.CheckHas(t, lab.Output(t, s.CLI("history")), "asked for 12Gi", fmt.Sprintf("memory=%v would have been enough", enough))
			run("advised", fmt.Sprintf("memory=%v devices=1", enough))
		})
	}
}

func TestNoAdviceComesFromPartialSamples(t *testing.T) {
	t.Parallel()
	blind := func(s server, blind bool, event client.EventKind) {
		s.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoProcessMemory = blind })
		lab.Await(s.t, string(event), func() bool { return len(s.Events(event)) > 0 })
	}
	for name, unseen := range map[string]func(s server, spike func()){
		"the daemon was away": func(s server, spike func()) { s.StopDaemon(); spike(); s.StartDaemon() },
		"NVML did not tell": func(s server, spike func()) {
			blind(s, true, client.EventUnwatched)
			spike()
			blind(s, false, client.EventWatched)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startServer(t, "t4", "")
			p := probe.Start(t, s.exec("alice", "memory=12Gi")).Context(0)
			time.Sleep(minRunTime)
			unseen(s, func() { p.Free(p.Alloc(10 * GiB)) })
			s.Status()
			p.Close()
			s.await("|")
			if r := s.History()[0]; r.Enough != 0 {
				t.Errorf("a job that took 10Gi is advised %v", r.Enough)
			}
		})
	}
}

func TestLastHoldsForJSON(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	s.runJobs(1, 3)
	lab.Output(t, s.exec("alice", "memory=1Gi name=4", "true"))
	s.awaitHistory("1 2 3 4")
	for flags, want := range map[string]string{"--last 1": "4", "--last 0": "", "--last 9": "1 2 3 4", "--last 2 --user bob": "2 3"} {
		if got := names(s.History(strings.Fields(flags)...)); got != want {
			t.Errorf("%s gives %q, want %q", flags, got, want)
		}
	}
}
