// Package probe drives build/test/probe, a CUDA and NVML client that does as it is told, wherever
// it runs: on the host, under `gpu-shared exec` or in a container. c/probe.c lists its commands.
package probe

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// Code is the error that CUDA, NVML or the system gave to a command.
type Code int

// OutOfMemory is CUDA_ERROR_OUT_OF_MEMORY.
const OutOfMemory Code = 2

func (c Code) Error() string { return "error " + strconv.Itoa(int(c)) }

// Probe is a running probe. A method with no error result ends the test if its command fails.
type Probe struct {
	*lab.Process
	t       lab.TB
	stdin   io.WriteCloser
	stdout  *os.File
	replies *bufio.Reader
}

// Start starts cmd, which must run the probe with no arguments, and waits until it answers.
func Start(t lab.TB, cmd *exec.Cmd) *Probe {
	t.Helper()
	p := Launch(t, cmd)
	p.Must("pid")
	return p
}

// Launch is Start for a command that may fail to start the probe.
func Launch(t lab.TB, cmd *exec.Cmd) *Probe {
	t.Helper()
	stdin, err := cmd.StdinPipe()
	lab.Check(t, err)
	stdout, theirs, err := os.Pipe()
	lab.Check(t, err)
	defer theirs.Close()
	cmd.Stdout = theirs
	p := &Probe{lab.Start(t, cmd), t, stdin, stdout, bufio.NewReader(stdout)}
	t.Cleanup(func() {
		p.Close()
		stdout.Close()
	})
	return p
}

// Close lets the probe exit, and returns the status of the command that ran it.
func (p *Probe) Close() int {
	p.t.Helper()
	p.stdin.Close()
	return p.Wait()
}

// Do sends a command and returns the reply's values. The error is a Code, unless no reply came.
func (p *Probe) Do(format string, args ...any) ([]string, error) {
	if _, err := fmt.Fprintf(p.stdin, format+"\n", args...); err != nil {
		return nil, err
	}
	if err := p.stdout.SetReadDeadline(time.Now().Add(lab.Patience)); err != nil {
		return nil, err
	}
	line, err := p.replies.ReadString('\n')
	if err != nil {
		return nil, err
	}
	var code Code
	if _, err := fmt.Sscanf(line, "error %d", &code); err == nil {
		return nil, code
	}
	values, ok := strings.CutPrefix(line, "ok")
	if !ok {
		return nil, fmt.Errorf("the reply is %q", line)
	}
	return strings.Fields(values), nil
}

// Must is Do for a command that has to succeed.
func (p *Probe) Must(format string, args ...any) []string {
	p.t.Helper()
	values, err := p.Do(format, args...)
	if err != nil {
		p.t.Fatalf("probe: %s: %v", fmt.Sprintf(format, args...), err)
	}
	return values
}

// Later sends a command, and returns a function that waits for its success.
func (p *Probe) Later(command string) (wait func()) {
	done := make(chan error, 1)
	go func() { _, err := p.Do("%s", command); done <- err }()
	return func() { p.t.Helper(); lab.Check(p.t, <-done) }
}

func (p *Probe) number(text string) uint64 {
	p.t.Helper()
	n, err := strconv.ParseUint(text, 10, 64)
	lab.Check(p.t, err)
	return n
}

// Context makes a device's primary context current.
func (p *Probe) Context(ordinal int) *Probe {
	p.t.Helper()
	p.Must("context %d", ordinal)
	return p
}

// Alloc allocates plain memory and returns its address.
func (p *Probe) Alloc(size uint64) uint64 {
	p.t.Helper()
	return p.number(p.Must("alloc %d", size)[0])
}

// Hold allocates that much on device 0, in a pattern that the command "check" compares.
func (p *Probe) Hold(size uint64) *Probe {
	p.t.Helper()
	p.Context(0).Must("mark %d", size)
	p.Must("check")
	return p
}

// Load runs a kernel whose code takes that much memory, in no call that could be refused.
func (p *Probe) Load(size uint64) {
	p.t.Helper()
	p.Must("load %d", size)
}

// Refused checks that an allocation gets CUDA's out-of-memory error.
func (p *Probe) Refused(size uint64) {
	p.t.Helper()
	if _, err := p.Do("alloc %d", size); err != OutOfMemory { //nolint:errorlint // Never wrapped.
		p.t.Fatalf("allocating %d MiB gave %v, want out of memory", size>>20, err)
	}
}

// Free frees what Alloc returned.
func (p *Probe) Free(address uint64) {
	p.t.Helper()
	p.Must("free %d", address)
}

// Fill allocates all that is reported free, and returns how much that was.
func (p *Probe) Fill() uint64 {
	p.t.Helper()
	return p.number(p.Must("fill")[0])
}

// Memory is a report of a device's memory, in bytes.
type Memory struct{ Free, Total uint64 }

// MemInfo returns CUDA's report for the current context.
func (p *Probe) MemInfo() Memory {
	p.t.Helper()
	values := p.Must("meminfo")
	return Memory{p.number(values[0]), p.number(values[1])}
}

// NVML returns NVML's report for a device.
func (p *Probe) NVML(index int) Memory {
	p.t.Helper()
	values := p.Must("nvml %d", index)
	return Memory{p.number(values[0]), p.number(values[1])}
}

// Total returns a device's memory as CUDA reports it without a context.
func (p *Probe) Total(ordinal int) uint64 {
	p.t.Helper()
	return p.number(p.Must("total %d", ordinal)[0])
}

// UUIDs returns the devices that CUDA sees, by ordinal.
func (p *Probe) UUIDs() []string {
	p.t.Helper()
	uuids := make([]string, p.number(p.Must("count")[0]))
	for i := range uuids {
		uuids[i] = p.Must("uuid %d", i)[0]
	}
	return uuids
}

// PID returns the probe's pid in its own namespace.
func (p *Probe) PID() int {
	p.t.Helper()
	pid, err := strconv.Atoi(p.Must("pid")[0])
	lab.Check(p.t, err)
	return pid
}
