package intercept

import (
	"strings"
	"sync"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// sample plays a limiter that calls measure for each sample on the first GPU, until the test ends.
func (r *rig) sample(measure func()) {
	limit := r.limit(0)
	limit.samples.Add(1)
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for tick := time.Tick(5 * time.Millisecond); ; <-tick {
			select {
			case <-done:
				return
			default:
				measure()
				limit.samples.Add(1)
			}
		}
	})
	r.t.Cleanup(func() {
		close(done)
		running.Wait()
	})
}

// measureContexts publishes the true cost for each process that has a context.
func (r *rig) measureContexts() {
	for _, a := range r.accounts(0) {
		if a.stamp%2 == 0 && a.unseen != 0 {
			r.measured(0, a.slot).Store(a.stamp<<stampShift | contextCost/unseenUnit)
		}
	}
}

func TestUnseenMemoryCountsOnlyUnderItsOwnStamp(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		stamp := r.accounts(0)[0].stamp
		r.measured(0, 0).Store(stamp<<stampShift | 900*MiB/unseenUnit)
		c.refused(62 * MiB)
		c.call("cuMemFree_v2", c.alloc(60*MiB))

		c.Close()
		equal(t, "what the slot's next owner has free", r.process().free(), room)
	})
}

func TestStraysCountAgainstTheCap(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		r.limit(0).strays.Store(500 * MiB)
		equal(t, "free memory", c.free(), room-500*MiB)
		c.refused(room - 498*MiB)
	})
}

func TestANewContextIsMeasuredBeforeTheProgramGoesOn(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		r.limit(0).contextCost.Store(512 * MiB)
		r.sample(r.measureContexts)
		equal(t, "free memory", r.process().free(), room)
	})
}

func TestAContextWaitsForAnothersEstimateToBeReplaced(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		r.limit(0).contextCost.Store(512 * MiB)
		r.sim.Tune(func(k *simgpu.Knobs) { k.ContextTime = 100 * time.Millisecond })
		r.sample(r.measureContexts)
		callers := []*caller{r.start(), r.start(), r.start()}
		var racing sync.WaitGroup
		for _, c := range callers {
			c.call("cuInit", 0)
			racing.Go(func() {
				if _, err := c.Do("0 cuDevicePrimaryCtxRetain {0} 0"); err != nil {
					t.Errorf("making a context: %v", err)
				}
			})
		}
		racing.Wait()
	})
}

func TestAnAllocationWaitsForReturningMemoryButNotForEver(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain, oneCard)
	c := r.process()
	returning := r.limit(0).returning
	returning.Store(512 * MiB)
	r.sample(func() {})
	c.refused(512 * MiB)

	time.AfterFunc(100*time.Millisecond, func() { returning.Store(0) })
	c.alloc(512 * MiB)
	equal(t, "what was still returning", returning.Load(), 0)
}

func TestWithTheLimiterGoneCapsHoldOnEstimates(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain, oneCard)
	r.limit(0).samples.Store(1234)
	r.limit(0).returning.Store(512 * MiB)
	r.limit(0).contextCost.Store(256 * MiB)
	c := r.process()
	c.alloc(ceiling - 256*MiB)
	c.refused(2 * MiB)
}

func TestExecCapsAProgramAndItsChildrenTogether(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "rtx2080ti")
	cost := uint64(0)
	node.Sim.Tune(func(k *simgpu.Knobs) { cost = k.Cards[0].ContextCost })
	c := startCaller(t, node.Exec(lab.Request{"memory": "1Gi"}, lab.Built(t, "test/intercept/plain/caller")))
	c.Must("fork")
	c.context(0)
	equal(t, "free memory", c.free(), ceiling-cost)
	c.alloc(ceiling - cost)
	c.refused(2 * MiB)
	c.Must("leave")

	// The child's memory is still on the card, and comes back while these wait.
	c.context(0)
	c.alloc(ceiling - cost)
	c.refused(2 * MiB)
	equal(t, "the exit status", c.Close(), 0)
}

func TestTheWatchdogNeverStopsAProgramThatTheLibraryAdmitted(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	churn := lab.Built(t, "test/intercept/plain/churn")
	p := probe.Launch(t, node.Exec(lab.Request{"memory": "1Gi"}, "sh", "-ec",
		`"$0" 32 400 1 </dev/null >&2; "$0" 64 200 2 </dev/null >&2`, churn))
	equal(t, "the exit status", p.Wait(), 0)
	if !strings.Contains(p.Stderr(), "out of memory") {
		t.Error("the programs never reached the cap")
	}
}
