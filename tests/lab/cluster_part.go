package lab

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// Part is one of a cluster's servers. Unlike a Process, it may outlive the test that started it.
type Part struct {
	// Log is the file that holds its output, over all its starts.
	Log string

	command func() *exec.Cmd
	ready   func() bool
	process *os.Process
	exited  chan struct{}
}

// Start starts a part that is stopped, with any further flags, and waits until it is ready.
func (p *Part) Start(t TB, flags ...string) {
	t.Helper()
	p.launch(t, flags...)
	p.await(t)
}

// Kill ends the part as a crash would.
func (p *Part) Kill() {
	if p.process != nil {
		_ = p.process.Signal(syscall.SIGKILL) // It may have ended already.
		<-p.exited
	}
}

// Freeze stops the part where it is, with its connections open.
func (p *Part) Freeze(t TB) {
	t.Helper()
	Check(t, p.process.Signal(syscall.SIGSTOP))
}

// Restart is Kill, then Start.
func (p *Part) Restart(t TB, flags ...string) {
	t.Helper()
	p.Kill()
	p.Start(t, flags...)
}

func (p *Part) launch(t TB, flags ...string) {
	t.Helper()
	log, err := os.OpenFile(p.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	Check(t, err)
	defer log.Close()
	cmd := p.command()
	cmd.Args = append(cmd.Args, flags...)
	cmd.Stdout, cmd.Stderr = log, log
	Check(t, cmd.Start())
	exited := make(chan struct{})
	p.process, p.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait() // Its log says why.
		close(exited)
	}()
}

func (p *Part) await(t TB) {
	t.Helper()
	Await(t, "the writer of "+p.Log+" to be ready", func() bool {
		t.Helper()
		select {
		case <-p.exited:
			t.Fatalf("it ended early: %s", p.tail(t))
		default:
		}
		return p.ready()
	})
}

// tail returns the end of the log, less Kubernetes' lines of mere information.
func (p *Part) tail(t TB) string {
	t.Helper()
	var lines []string
	for line := range strings.Lines(ReadFile(t, p.Log)) {
		if !strings.HasPrefix(line, "I0") && !strings.HasPrefix(line, "I1") {
			lines = append(lines, fmt.Sprintf("%.400s\n", strings.TrimSpace(line)))
		}
	}
	const most = 10
	return p.Log + ":\n" + strings.Join(lines[max(0, len(lines)-most):], "")
}
