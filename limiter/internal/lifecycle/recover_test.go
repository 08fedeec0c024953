package lifecycle

import (
	"os"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestRestartKeepsTheSharesThatMayStillBeUsed(t *testing.T) {
	self, err := proc.ReadStat(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	living, dead := self.ID, proc.ID{PID: self.PID, Start: self.Start + 1}
	stopped := []ledger.Binding{{Cgroup: proc.Cgroup{Dir: t.TempDir() + "/gone"}}}
	of := func(kind share.Kind) share.Share { return share.Share{Owner: share.Owner{Kind: kind}} }
	container := of(share.KindContainer)
	for name, c := range map[string]struct {
		record ledger.Record
		want   client.State
	}{
		"an exec that runs":                {ledger.Record{Share: of(share.KindExec), Caller: living}, client.StateRunning},
		"a container being created":        {ledger.Record{Share: container, Caller: living}, client.StateBooked},
		"one whose wrapper has died":       {ledger.Record{Share: container, Caller: dead}, ""},
		"one that Podman has yet to start": {ledger.Record{Share: container, Caller: dead, Detached: true}, client.StateBooked},
		"one that has stopped":             {ledger.Record{Share: container, Caller: living, Bindings: stopped}, ""},
		"one that its engine restarts":     {ledger.Record{Share: container, Bindings: stopped, Restarts: true}, client.StateRestarting},
		"a claim with no container yet":    {ledger.Record{Share: of(share.KindClaim), Caller: dead}, client.StateBooked},
		"a claim between containers":       {ledger.Record{Share: of(share.KindClaim), Bindings: stopped}, client.StateRunning},
		"a claim from an earlier boot":     {ledger.Record{Share: of(share.KindClaim), Boot: "earlier"}, ""},
	} {
		var got client.State
		if tenant := recovered(c.record, ""); tenant != nil {
			got = tenant.State
		}
		if got != c.want {
			t.Errorf("%s is %q, want %q", name, got, c.want)
		}
	}
}
