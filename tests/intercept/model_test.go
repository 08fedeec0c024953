package intercept

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
)

var seeds = flag.Uint64("seeds", 2, "how many random sequences the model test runs on each build")

// A modelProcess is a process of the model, with a way to release each thing that it holds.
type modelProcess struct {
	*caller
	held []func()
}

const modelThreads = 3

type model struct {
	*rig
	dice      *rand.Rand
	processes [3]*modelProcess
	refused   int
}

func (m *model) onCard() (used uint64) {
	for _, p := range m.sim.Cards()[0].Processes {
		used += p.Memory + p.Managed
	}
	return used
}

// judge checks a result: a refusal is right only if the most that the step could cost did not fit.
func (m *model) judge(what string, err error, most uint64) {
	if err == nil {
		return
	}
	if used := m.onCard(); !errors.Is(err, outOfMemory) || used+most <= ceiling {
		m.t.Fatalf("%s gave %v with %s in use", what, err, size(used))
	}
	m.refused++
}

func (m *model) begin() *modelProcess {
	c := m.start()
	c.call("cuInit", 0)
	context, err := c.try("cuDevicePrimaryCtxRetain", out, 0)
	if m.judge("a context", err, contextCost); err != nil {
		c.Close()
		return nil
	}
	for thread := range modelThreads {
		c.on(thread).call("cuCtxSetCurrent", context[0])
	}
	return &modelProcess{caller: c}
}

func (m *model) take(p *modelProcess) string {
	const poolChunk = 32 * MiB
	names := slices.Sorted(maps.Keys(routes))
	name := names[m.dice.IntN(len(names))]
	bytes, rounding := uint64(1+m.dice.IntN(100))*2*MiB, uint64(0)
	switch name {
	case "plain", "managed":
		bytes, rounding = 1+m.dice.Uint64N(bytes>>m.dice.IntN(12)), 2*MiB
	case "default pool", "default pool ptsz", "own pool", "own pool ptsz", "graph", "graph ptsz":
		rounding = poolChunk
	}
	what := fmt.Sprint(name, " of ", size(bytes))
	release, err := routes[name](p.on(m.dice.IntN(modelThreads)), bytes)
	if m.judge(what, err, bytes+rounding); err == nil {
		p.held = append(p.held, release)
	}
	return what
}

// visit makes a second context, allocates in it and destroys it.
func (m *model) visit(p *modelProcess) {
	context, err := p.try("cuCtxCreate_v2", out, 0, 0)
	if m.judge("a second context", err, contextCost); err != nil {
		return
	}
	_, err = p.try("cuMemAlloc_v2", out, 20*MiB)
	m.judge("an allocation in a second context", err, 20*MiB)
	m.check("an allocation in a second context")
	p.call("cuCtxDestroy_v2", context[0])
}

func (m *model) step() string {
	place := &m.processes[m.dice.IntN(len(m.processes))]
	switch p, roll := *place, m.dice.IntN(100); {
	case p == nil:
		*place = m.begin()
		return "a start"
	case roll < 2:
		p.Stop(syscall.SIGKILL)
		*place = nil
		return "a kill"
	case roll < 8:
		m.visit(p)
		return "a context's end"
	case roll < 45 && len(p.held) > 0:
		i := m.dice.IntN(len(p.held))
		p.held[i]()
		p.held = slices.Delete(p.held, i, i+1)
		return "a release"
	default:
		return m.take(p)
	}
}

func (m *model) check(after string) {
	if used := m.onCard(); used > ceiling {
		m.t.Fatalf("after %s the card holds %s", after, size(used))
	}
	for _, p := range m.processes {
		if p != nil {
			equal(m.t, "after "+after+" the charge", size(m.charge(0, p.pid)), size(m.truth(0, p.pid)))
		}
	}
}

func TestRandomSequencesAgreeWithTheSimulatorAtEveryStep(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			eachBuild(t, oneCard, func(t *testing.T, r *rig) {
				m := &model{rig: r, dice: rand.New(rand.NewPCG(seed, 0))}
				for range 1500 {
					m.check(m.step())
				}
				if m.refused < 50 {
					t.Errorf("only %d steps met the cap", m.refused)
				}
			})
		})
	}
}
