package lab

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Patience is how long anything is waited for. Only a failing test takes this long.
const Patience = 90 * time.Second

// Check ends the test if a step of its set-up failed.
func Check(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Await waits until done returns true.
func Await(t TB, what string, done func() bool) {
	t.Helper()
	start := time.Now()
	for !done() {
		if time.Since(start) > Patience {
			t.Fatalf("waited %v for %s", Patience, what)
		}
		time.Sleep(2*time.Millisecond + min(time.Since(start)/10, 100*time.Millisecond))
	}
}

// output is a buffer that may be read while a process writes to it.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer // guarded by mu
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// Process is a started command. It is stopped when the test ends, and if the test has failed,
// its stderr is logged.
type Process struct {
	t              TB
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
	quiet          bool // it did as was wanted, so its stderr explains no failure
}

// Start starts cmd, and keeps what it writes unless cmd sends that elsewhere.
func Start(t TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, exited: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	// A child that it leaves behind may keep the pipes open.
	cmd.WaitDelay = 5 * time.Second
	Check(t, cmd.Start())
	go func() {
		_ = cmd.Wait() // Wait reports the status.
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.Stop(syscall.SIGTERM)
		if text := p.Stderr(); t.Failed() && !p.quiet && text != "" {
			const most = 4000
			t.Logf("stderr of %s %s:\n%s", filepath.Base(cmd.Path), strings.Join(cmd.Args[1:], " "),
				text[max(0, len(text)-most):])
		}
	})
	return p
}

// Stdout returns what the process has written there so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns what the process has written there so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// HostPID returns the process's own pid.
func (p *Process) HostPID() int { return p.cmd.Process.Pid }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Signal signals the process, unless it has ended.
func (p *Process) Signal(signal os.Signal) {
	_ = p.cmd.Process.Signal(signal)
}

// Stop signals the process and waits for it.
func (p *Process) Stop(signal os.Signal) int {
	p.t.Helper()
	p.Signal(signal)
	return p.Wait()
}

// Wait returns the exit status as a shell gives it: 128 plus the signal, if one ended it.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		p.t.Errorf("%s did not end in %v", p.cmd, Patience)
		p.Signal(syscall.SIGKILL)
		<-p.exited
	}
	return shellStatus(p.cmd.ProcessState.Sys().(syscall.WaitStatus))
}

func shellStatus(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// awaitReady waits until a server is ready, and ends the test at once if it exits instead.
func (p *Process) awaitReady(ready func() bool) {
	p.t.Helper()
	Await(p.t, p.cmd.Path+" to be ready", func() bool {
		p.t.Helper()
		if p.Exited() {
			p.t.Fatalf("%s ended with status %d", p.cmd, p.Wait())
		}
		return ready()
	})
}

// Output runs a command that has to succeed, and returns its stdout without the space around it.
func Output(t TB, cmd *exec.Cmd) string {
	t.Helper()
	p := Start(t, cmd)
	if status := p.Wait(); status != 0 {
		t.Fatalf("%s ended with status %d:\n%s", cmd, status, p.Stdout())
	}
	p.quiet = true
	return strings.TrimSpace(p.Stdout())
}

// Fails runs a command that has to fail, with each of words in its stderr, and returns that.
func Fails(t TB, cmd *exec.Cmd, words ...string) string {
	t.Helper()
	p := Start(t, cmd)
	if p.Wait() == 0 {
		t.Fatalf("%s succeeded:\n%s", cmd, p.Stdout())
	}
	for _, word := range words {
		if !strings.Contains(p.Stderr(), word) {
			t.Errorf("the message lacks %q", word)
		}
	}
	return p.Stderr()
}

// TempDir returns a folder that any user may enter and whose path is short enough for sockets.
func TempDir(t TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "lab")
	Check(t, err)
	t.Cleanup(func() {
		if err := removeAll(dir); err != nil {
			t.Errorf("%v", err)
		}
	})
	Check(t, os.Chmod(dir, 0o755))
	return dir
}

// WriteFile writes a file, and makes the folders above it.
func WriteFile(t TB, path, text string, mode os.FileMode) {
	t.Helper()
	Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Check(t, os.WriteFile(path, []byte(text), mode))
}

// ReadFile returns a file's content.
func ReadFile(t TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	Check(t, err)
	return string(content)
}
