package lab

import (
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/containerd/console"
)

// Terminal is a pseudo-terminal of 80 by 24, with a command as the leader of its session.
type Terminal struct {
	*Process
	master console.Console
	screen output
}

// OnTerminal starts a command with a terminal as its stdin and its stderr.
func OnTerminal(t TB, cmd *exec.Cmd) *Terminal {
	t.Helper()
	master, path, err := console.NewPty()
	Check(t, err)
	Check(t, master.Resize(console.WinSize{Width: 80, Height: 24}))
	slave, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
	Check(t, err)
	defer slave.Close()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.Stdin, cmd.Stderr, cmd.SysProcAttr.Setsid, cmd.SysProcAttr.Setctty = slave, slave, true, true
	term := &Terminal{Process: Start(t, cmd), master: master}
	go func() {
		_, _ = io.Copy(&term.screen, master) // it ends with the last process that has the terminal
		_ = master.Close()
	}()
	return term
}

// Press types keys.
func (term *Terminal) Press(keys string) {
	_, err := io.WriteString(term.master, keys)
	Check(term.t, err)
}

// Screen gives all that has been written to the terminal.
func (term *Terminal) Screen() string {
	return strings.ReplaceAll(term.screen.String(), "\r", "")
}
