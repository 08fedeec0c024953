package top

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/limiter/client"
)

const (
	plainWidth, plainHeight = 80, 24

	// The other screen, no cursor, and no wrapping of long lines; and the reverse.
	takeScreen  = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	home        = "\x1b[H"
	clearLine   = "\x1b[K"
	clearBelow  = "\x1b[J"
)

// Run shows the node on a terminal until its user quits. Anything else gets one plain frame.
func Run(ctx context.Context, daemon *client.Client, interval time.Duration) error {
	first, err := take(ctx, daemon)
	if err != nil {
		return err
	}
	if term.IsTerminal(unix.Stdout) && os.Getenv("TERM") != "dumb" {
		return live(ctx, daemon, first, interval)
	}
	time.Sleep(interval) // GPU time is a difference
	second, err := take(ctx, daemon)
	if err != nil {
		return err
	}
	_, err = fmt.Println(strings.Join(draw(first, second, plainWidth, false), "\n"))
	return err
}

func take(ctx context.Context, daemon *client.Client) (s sample, err error) {
	if s.status, err = daemon.Status(ctx); err != nil {
		return s, describe.Error(err)
	}
	s.at = time.Now()
	events, err := daemon.Events(ctx, 0)
	s.kills = slices.DeleteFunc(events, func(e client.Event) bool { return e.Kind != client.EventKill })
	return s, err
}

func live(ctx context.Context, daemon *client.Client, now sample, interval time.Duration) error {
	ctx, quit := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	defer quit()
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, unix.SIGWINCH)
	if cooked, err := term.MakeRaw(unix.Stdin); err == nil {
		defer func() { _ = term.Restore(unix.Stdin, cooked) }() // fails only if the terminal has gone
		go quitOnKey(quit)
	}
	fmt.Print(takeScreen)
	defer fmt.Print(leaveScreen)

	var before sample
	var failure error
	for tick := time.Tick(interval); ; {
		width, height, err := term.GetSize(unix.Stdout)
		if err != nil || height == 0 {
			width, height = plainWidth, plainHeight
		}
		lines := draw(before, now, width, os.Getenv("NO_COLOR") == "")
		if failure != nil {
			f := &frame{width: width}
			f.line("", "%v", failure)
			lines = f.lines
		}
		if hidden := len(lines) - height + 1; hidden > 1 {
			lines = append(lines[:height-1], fmt.Sprintf("%d more lines: `gpu-shared top | less` shows them", hidden))
		}
		if _, err := fmt.Print(home + strings.Join(lines, clearLine+"\r\n") + clearBelow); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-resized:
		case <-tick:
			var next sample
			if next, failure = take(ctx, daemon); failure == nil {
				before, now = now, next
			}
		}
	}
}

// quitOnKey takes q, and Ctrl-C and Ctrl-D, which a raw terminal passes as they are.
func quitOnKey(quit func()) {
	defer quit()
	for key := make([]byte, 1); !strings.ContainsAny(string(key), "qQ\x03\x04"); {
		if _, err := os.Stdin.Read(key); err != nil {
			return
		}
	}
}
