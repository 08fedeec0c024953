package admit

import (
	"fmt"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// check compares a result with what is wanted, which for a refusal is a part of its message.
func check(t *testing.T, name any, got string, err error, want string) {
	t.Helper()
	if err == nil && got != want || err != nil && (want == "" || !strings.Contains(err.Error(), want)) {
		t.Errorf("%+v: got %q, %v; want %q", name, got, err, want)
	}
}

func TestDefaultsAndTheEngineCompleteARequest(t *testing.T) {
	for _, c := range []struct {
		keys, defaults, max, want string
		ask                       client.Ask
		standalone                bool
	}{
		{want: "has no [defaults]"},
		{ask: client.Ask{Count: 2}, want: "has no [defaults]"},
		{defaults: "memory=2Gi gpus=2", want: "[2Gi 2Gi]"},
		{keys: "compute=25", want: "[4Gi]"},
		{keys: "isolation=mig", want: "names no memory"},
		{keys: "memory=1Gi", defaults: "gpus=3", ask: client.Ask{Count: 2}, want: "[1Gi 1Gi]"},
		{keys: "memory=1Gi gpus=1", ask: client.Ask{Count: 2}, want: "[1Gi]"},
		{keys: "memory=1Gi", defaults: "gpus=3", ask: client.Ask{Visible: []string{"1"}}, want: "[1Gi]"},
		{keys: "memory=1Gi", defaults: "gpus=1", ask: client.Ask{Minors: []int{9, 7}}, want: "[1Gi 1Gi]"},
		{keys: "memory=1Gi", ask: client.Ask{Minors: []int{9, 8, 7}}, want: "[1Gi]"},
		{keys: "memory=1Gi compute=60", max: "compute=50", want: "max.compute"},
		{keys: "memory=1Gi compute=60 compute-limit=50", want: "raise compute-limit"},
		{keys: "memory=1Gi compute=60", standalone: true, want: "takes the daemon"},
		{keys: "memory=1Gi compute-limit=50", defaults: "compute=60", standalone: true, want: "[1Gi]"},
		{keys: "memory=1Gi compute=10", ask: client.Ask{NoLibrary: true}, want: "no intercept library"},
		{keys: "memory=1Gi wait=0", standalone: true, want: "leave wait out"},
		{keys: "memory=1Gi priority=normal park-after=never", defaults: "wait=1m memory-limit=2Gi", standalone: true, want: "[1Gi]"},
		{defaults: "compute=25", standalone: true, want: "[4Gi]"},
		{keys: "memory=1Gi", defaults: "priority=low park-after=1m memory-limit=2Gi", ask: client.Ask{NoLibrary: true}, want: "[1Gi]"},
		{keys: "memory=1Gi", defaults: "compute-limit=50", ask: client.Ask{NoLibrary: true}, want: "leave compute-limit out"},
		{keys: "memory=1Gi park-after=1m", ask: client.Ask{NoLibrary: true}, want: "leave park-after out"},
		{defaults: "wait=1m priority=low memory-limit=2Gi park-after=1m", want: "has no [defaults]"},
		{keys: "memory=1Gi containers=a", want: "outside a pod"},
	} {
		cards := cardsWith(0, 0, 0)
		policy := Policy{Defaults: request(t, c.defaults), Max: request(t, c.max), Standalone: c.standalone}
		c.ask.Owner.Kind, c.ask.Request = share.KindContainer, request(t, c.keys)
		var err error
		var gpus []share.GPU
		if c.ask.Request, err = Complete(c.ask, len(cards), policy); err == nil {
			gpus, err = Place(c.ask, cards, policy)
		}
		var caps []share.Bytes
		for _, g := range gpus {
			caps = append(caps, g.Cap)
		}
		check(t, c, fmt.Sprint(caps), err, c.want)
	}
}

func TestWhoMayAskForWhat(t *testing.T) {
	seen := proc.ID{PID: 1}
	member, root := Caller{UID: 1000, Member: true, Process: seen}, Caller{Admin: true, Process: seen}
	of := func(kind share.Kind) share.Owner { return share.Owner{Kind: kind, ID: "x"} }
	for _, c := range []struct {
		caller Caller
		ask    client.Ask
		want   string
	}{
		{member, client.Ask{Owner: of(share.KindExec)}, ""},
		{root, client.Ask{Owner: of(share.KindContainer), Restarts: true}, ""},
		{Caller{Admin: true}, client.Ask{Owner: of(share.KindClaim)}, ""},
		{Caller{Admin: true}, client.Ask{Owner: of(share.KindPod)}, "pid namespace"},
		{Caller{UID: 2000, Process: seen}, client.Ask{Owner: of(share.KindExec)}, ""},
		{member, client.Ask{Owner: of(share.KindPod)}, "only root"},
		{member, client.Ask{Owner: of(share.KindContainer), NoLibrary: true}, "only for root"},
		{root, client.Ask{Owner: of(share.KindProcess)}, "the kinds are"},
		{member, client.Ask{Owner: of(share.KindExec), Restarts: true}, "only for a container"},
		{root, client.Ask{Owner: of(share.KindExec), Exact: []share.GPU{{}}}, "not for an exec"},
		{root, client.Ask{Owner: of("job")}, "the kinds are"},
		{root, client.Ask{Owner: share.Owner{Kind: share.KindExec, ID: strings.Repeat("x", 1025)}}, "1024 bytes"},
	} {
		check(t, c, "", c.caller.MayAsk(c.ask), c.want)
	}
}

func TestWhatAChangeComesTo(t *testing.T) {
	for _, c := range []struct {
		keys, want string
	}{
		{keys: "memory=8Gi", want: "8Gi, compute 20%"},
		{keys: "memory=2Gi", want: "2Gi, compute 20%"},
		{keys: "memory=25% compute=30", want: "4Gi, compute 30%"},
		{keys: "memory=17Gi", want: "cannot grow to 17Gi"},
		{keys: "compute-limit=10", want: "raise compute-limit"},
		{keys: "gpus=2", want: "can change: memory, memory-limit"},
	} {
		cards := cardsWith(0)
		was := &tenant.Tenant{State: client.StateRunning, Record: ledger.Record{Share: share.Share{
			Owner: share.Owner{Kind: share.KindExec}, GPUs: []share.GPU{{UUID: cards[0].UUID, Cap: 4 * share.GiB, Compute: 20}},
		}}}
		got := ""
		next, err := Change(was, request(t, c.keys), cards, Policy{})
		if err == nil {
			got = next.Share.Terms()
		}
		check(t, c, got, err, c.want)
	}
}

func TestRequestWithNoSizeHasTheCardsThatABareProgramWould(t *testing.T) {
	for _, c := range []struct {
		keys, defaults string
		ask            client.Ask
		want           string
	}{
		{"", "", client.Ask{HasGPUs: true}, "auto on [GPU-a0 GPU-a1]"},
		{"", "memory-limit=4Gi wait=1m", client.Ask{HasGPUs: true, Visible: []string{"0"}}, "auto on [GPU-a0]"},
		{"", "", client.Ask{HasGPUs: true, Count: 1}, "auto on [GPU-a1]"},
		{"", "memory=2Gi", client.Ask{HasGPUs: true}, "2Gi on [GPU-a1]"},
		{"memory=AUTO", "memory=2Gi compute=20", client.Ask{}, "auto on [GPU-a0 GPU-a1]"},
		{"compute=25", "memory=auto", client.Ask{}, "25% on [GPU-a1]"},
		{"isolation=none", "memory=2Gi compute-limit=50", client.Ask{}, "100% on [GPU-a1]"},
		{"isolation=none memory=2Gi", "", client.Ask{}, "cannot enforce memory"},
		{"", "", client.Ask{}, "asks for no share"},
		{"", "", client.Ask{HasGPUs: true, Visible: []string{"0", "2"}}, "MIG mode"},
		{"memory=auto", "", client.Ask{NoLibrary: true}, "takes the daemon and the intercept library"},
	} {
		cards, policy := cardsWith(12, 0, 0), Policy{Defaults: request(t, c.defaults)}
		cards[2].MIG = new(mig.Layout)
		c.ask.Owner.Kind, c.ask.Request = share.KindContainer, request(t, c.keys)
		var uuids []string
		var err error
		if c.ask.Request, err = Review(c.ask, cards, policy); err == nil {
			gpus, _ := Place(c.ask, cards, policy)
			for _, g := range gpus {
				uuids = append(uuids, g.UUID)
			}
		}
		check(t, c, fmt.Sprint(c.ask.Request.Memory, " on ", uuids), err, c.want)
	}
}
