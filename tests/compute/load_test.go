// Package compute tests and measures compute shares, by the simulator's own record of work.
package compute

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// spec is a tenant: what it is granted, and what c/load.c is to do.
type spec struct {
	compute, limit int
	kernel         time.Duration
	options        string
}

func (s spec) request() lab.Request {
	request := lab.Request{"memory": "6Gi", "devices": "0"}
	if strings.Contains(s.options, "--ranks") {
		request["gpus"], request["devices"] = "2", "0,1"
	}
	for key, percent := range map[string]int{"compute": s.compute, "compute-limit": s.limit} {
		if percent > 0 {
			request[key] = fmt.Sprint(percent, "%")
		}
	}
	return request
}

// load is a running c/load.c.
type load struct {
	spec
	*lab.Process
	t       lab.TB
	pids    []int
	input   io.WriteCloser
	output  *os.File
	replies *bufio.Reader
}

// start returns once the tenant has its contexts. It launches nothing until it is told to run.
func start(t lab.TB, node *lab.Node, s spec) *load {
	t.Helper()
	return startAt(t, node, "normal", s)
}

func startAt(t lab.TB, node *lab.Node, priority string, s spec) *load {
	t.Helper()
	request := s.request()
	request["priority"] = priority
	program := append([]string{lab.Built(t, "test/load"), "--kernel", fmt.Sprint(s.kernel.Nanoseconds())}, strings.Fields(s.options)...)
	cmd := node.Exec(request, program...)
	input, err := cmd.StdinPipe()
	lab.Check(t, err)
	output, theirs, err := os.Pipe()
	lab.Check(t, err)
	defer theirs.Close()
	cmd.Stdout = theirs
	l := &load{spec: s, Process: lab.Start(t, cmd), t: t, input: input, output: output, replies: bufio.NewReader(output)}
	t.Cleanup(func() {
		l.end()
		output.Close()
	})
	l.pids = l.reply()
	return l
}

// run starts tenants, and has them all begin at once.
func run(t lab.TB, node *lab.Node, specs ...spec) (loads []*load) {
	t.Helper()
	for _, s := range specs {
		loads = append(loads, start(t, node, s))
	}
	for _, l := range loads {
		l.do("run")
	}
	return loads
}

func (l *load) end() {
	l.input.Close()
	if status := l.Wait(); status != 0 {
		l.t.Errorf("the load ended with status %d", status)
	}
}

func (l *load) do(command string) []int {
	l.t.Helper()
	_, err := fmt.Fprintln(l.input, command)
	lab.Check(l.t, err)
	return l.reply()
}

func (l *load) reply() (numbers []int) {
	l.t.Helper()
	lab.Check(l.t, l.output.SetReadDeadline(time.Now().Add(lab.Patience)))
	line, err := l.replies.ReadString('\n')
	lab.Check(l.t, err)
	for field := range strings.FieldsSeq(line) {
		number, err := strconv.Atoi(field)
		lab.Check(l.t, err)
		numbers = append(numbers, number)
	}
	return numbers
}

// completed gives the work in the tenant's kernels that a card has finished. Of long ones, it counts what is half done too.
func (l *load) completed(card simgpu.Card) (work time.Duration) {
	var busy time.Duration
	for _, pid := range l.pids {
		work, busy = work+time.Duration(card.Work[pid].Kernels)*l.kernel, busy+card.Work[pid].GPUTime
	}
	if _, rest, meets := strings.Cut(l.options, "--meet "); meets {
		var every int
		_, err := fmt.Sscan(rest, &every)
		lab.Check(l.t, err)
		return work * time.Duration(every) / time.Duration(every+1)
	}
	if l.kernel > 10*ms {
		return busy
	}
	return work
}

// sample is the work that each of some tenants had completed at one moment.
type sample struct {
	at   time.Time
	work []time.Duration
}

func take(node *lab.Node, loads ...*load) sample {
	for {
		s := sample{at: time.Now()}
		card := node.Sim.Cards()[0]
		if time.Since(s.at) > time.Millisecond {
			continue // we were kept off the CPU, so the moment is unknown
		}
		for _, l := range loads {
			s.work = append(s.work, l.completed(card))
		}
		return s
	}
}

// since gives each tenant's work after an earlier sample, and all of theirs, in percent of the time.
func (s sample) since(earlier sample) (each []float64, total float64) {
	for i, work := range s.work {
		each = append(each, 100*float64(work-earlier.work[i])/float64(s.at.Sub(earlier.at)))
		total += each[i]
	}
	return each, total
}
