package proc

import (
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sleeper starts a child under that name, and takes hold of it.
func sleeper(t *testing.T, name string, stderr *os.File) *Process {
	t.Helper()
	link := filepath.Join(t.TempDir(), name)
	check(t, os.Symlink("/bin/sh", link))
	cmd := exec.Command(link, "-c", "echo; read line")
	cmd.Stderr = stderr
	_, errIn := cmd.StdinPipe()
	out, errOut := cmd.StdoutPipe()
	check(t, errors.Join(errIn, errOut, cmd.Start()))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, err := out.Read(make([]byte, 1))
	check(t, err)
	p, err := Open(cmd.Process.Pid)
	check(t, err)
	t.Cleanup(p.Close)
	return p
}

func TestCommandCannotForgeItsParent(t *testing.T) {
	const name = "a) S 1 (\n"
	p := sleeper(t, name, os.Stderr)
	parent, ok := Ancestor(p.PID, func(ID) bool { return true })
	if p.Command != name || !ok || parent.PID != os.Getpid() {
		t.Errorf("got %+v with parent %v", p.Stat, parent)
	}
}

func TestIDNamesOneProcessOnly(t *testing.T) {
	p := sleeper(t, "sh", os.Stderr)
	if earlier := (ID{p.PID, p.Start - 1}); p.Gone() || p.Exiting() || !earlier.Gone() {
		t.Fatal("a live process counts as gone, or as the one that had its pid before")
	}
	check(t, p.Signal(unix.SIGKILL))
	check(t, p.Wait(t.Context()))
	if !p.Gone() || p.Alive() || !p.Exiting() {
		t.Error("a zombie counts as alive")
	}
}

func TestTellWritesOnlyWhereTheProcessCould(t *testing.T) {
	r, w, err := os.Pipe()
	check(t, err)
	defer r.Close()
	defer w.Close()
	sleeper(t, "sh", r).Tell("to the read end", time.Minute)
	sleeper(t, "sh", w).Tell("hello", time.Minute)
	got := make([]byte, 100)
	n, _ := r.Read(got)
	if string(got[:n]) != "hello\n" {
		t.Errorf("the pipe holds %q", got[:n])
	}

	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	check(t, err)
	defer file.Close()
	sleeper(t, "sh", file).Tell("hello", time.Minute)
	if text, _ := io.ReadAll(io.NewSectionReader(file, 0, 100)); len(text) != 0 {
		t.Errorf("a file was written with our rights: %q", text)
	}
}

func TestFullPipeDoesNotHoldTellUp(t *testing.T) {
	r, w, err := os.Pipe()
	check(t, err)
	defer r.Close()
	defer w.Close()
	size, err := unix.FcntlInt(w.Fd(), unix.F_GETPIPE_SZ, 0)
	check(t, err)
	_, err = w.Write(make([]byte, size))
	check(t, err)
	sleeper(t, "sh", w).Tell("hello", time.Minute)
	if len(tellers) != 0 {
		t.Error("the write is still waiting")
	}
}

func TestDeathsTellsOfEachEndOnce(t *testing.T) {
	deaths, err := NewDeaths()
	check(t, err)
	defer deaths.Close()
	want := map[int]int{}
	for i := range len(deaths.events) + 2 {
		p, err := deaths.Open(sleeper(t, "sh", os.Stderr).PID)
		check(t, err)
		defer p.Close()
		if i > 0 {
			check(t, p.Signal(unix.SIGKILL))
			check(t, p.Wait(t.Context()))
			want[p.PID] = 1
		}
	}
	got := map[int]int{}
	for range 2 {
		deaths.Each(func(pid int) { got[pid]++ })
		if !maps.Equal(got, want) {
			t.Errorf("told of %v, want %v", got, want)
		}
	}
}
