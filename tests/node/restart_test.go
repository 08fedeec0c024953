package node

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestDaemonWaitsForTheDriverAndThenServes(t *testing.T) {
	t.Parallel()
	for name, hide := range map[string]func(*lab.Node, bool){
		"module": func(node *lab.Node, hidden bool) { node.Sim.Tune(func(k *simgpu.Knobs) { k.DriverUnloaded = hidden }) },
		"libraries": func(node *lab.Node, hidden bool) {
			from, to := node.Sim.LibraryDir(), node.Sim.Root()+"/away"
			if !hidden {
				from, to = to, from
			}
			lab.Check(t, os.Rename(from, to))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.NewNode(t, "t4")
			hide(node, true)
			node.StartDaemon()
			daemon := client.New(node.StateDir())
			if _, err := daemon.Status(t.Context()); client.CodeOf(err) != client.CodeNotReady {
				t.Fatalf("with no driver, the status gives %v", err)
			}
			lab.AwaitHas(t, node.Daemon.Stderr, "waiting", "driver")

			hide(node, false)
			lab.Await(t, "the daemon to serve", func() bool { _, err := daemon.Status(t.Context()); return err == nil })
			run(t, node.Runc(), "tenant", memory("1Gi")).Refused(GiB)
			node.StopDaemon()
		})
	}
}

func TestRoomOfAContainerThatRestartsIsKeptForItAlone(t *testing.T) {
	t.Parallel()
	for _, model := range []string{"t4", "a100+mig"} {
		t.Run(model, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, model)
			runc, daemon := node.Runc(), client.New(node.StateDir())
			ask := client.Ask{
				Owner:   share.Owner{Kind: share.KindContainer, ID: "service"},
				Request: share.Request{Memory: share.Memory{Percent: 100}}, Restarts: true,
			}
			// The test plays the wrapper and the hook, so that nothing releases the share.
			crash := func() share.ID {
				grant, err := daemon.Grant(t.Context(), ask)
				lab.Check(t, err)
				bundle := runc.Bundle(lab.Container{Name: "service"}).Edit(func(s *specs.Spec) { s.Process.Args = []string{"sleep", "600"} })
				lab.Check(t, bundle.Create())
				var state specs.State
				lab.Check(t, json.Unmarshal([]byte(lab.Output(t, runc.Plain("state", "service"))), &state))
				lab.Check(t, daemon.Bind(t.Context(), grant.Share.ID, client.Binding{PID: state.Pid}))
				lab.Output(t, runc.Plain("delete", "--force", "service"))
				return grant.Share.ID
			}
			rival := func() { lab.Fails(t, runc.Run(lab.Container{Request: memory("1Gi")}), "gpu-shared status") }

			first := crash()
			rival()
			node.KillDaemon()
			node.StartDaemon()
			rival()
			crash()
			last := crash()
			lab.Check(t, daemon.Release(t.Context(), first))
			rival()
			lab.Check(t, daemon.Release(t.Context(), last))
			run(t, runc, "rival", memory("1Gi"))
		})
	}
}

func TestTenantOfADamagedRecordStartsNoProcessWithoutItsCap(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	gate := filepath.Join(lab.TempDir(t), "gate")
	p := probe.Launch(t, node.Exec(memory("2Gi"), "sh", "-c", `until [ -e "$0" ]; do sleep 0.05; done; exec "$1"`, gate, lab.Built(t, "test/probe")))
	var id share.ID
	lab.Await(t, "the share", func() bool {
		shares := node.AwaitShares(1).Shares
		id = shares[0].ID
		return shares[0].State != client.StatePreparing
	})
	for i := range 2 {
		node.KillDaemon()
		if i == 0 {
			lab.Check(t, os.Truncate(filepath.Join(node.StateDir(), "ledger", string(id)+".json"), 40))
		}
		node.StartDaemon()
	}
	lab.WriteFile(t, gate, "", 0o644)
	if total := p.Total(0); total != 2*GiB {
		t.Errorf("a new process sees %d MiB", total/MiB)
	}
}

func TestRestartOnAFullDiskKeepsTheEventsAndTellsTheVictim(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	lab.NeedSandbox(t)
	lab.Check(t, os.Mkdir(node.StateDir(), 0o755))
	lab.Check(t, unix.Mount("small", node.StateDir(), "tmpfs", 0, "size=256k,mode=755"))
	node.StartDaemon()
	victim := probe.Start(t, node.Exec(memory("1Gi")))
	if err := os.WriteFile(filepath.Join(node.StateDir(), "filler"), make([]byte, MiB), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the disk gave %v", err)
	}
	const refusals = 400 // more than the file has room for
	daemon := client.New(node.StateDir())
	for range refusals {
		lab.Check(t, daemon.Notify(t.Context(), client.Notice{Kind: client.EventRefused, Owner: share.Owner{Kind: share.KindContainer, ID: "c"}, Message: "no"}))
	}
	node.StopDaemon()
	node.StartDaemon()
	if events := node.Events(client.EventRefused); len(events) < 100 || events[len(events)-1].Seq != refusals {
		t.Fatalf("%d events are kept", len(events))
	}

	victim.Context(0)
	_, _ = victim.Do("load %d", 8*GiB) // it may not live to answer
	victim.Wait()
	lab.CheckHas(t, victim.Stderr(), "killed pid", "past its cap")
}
