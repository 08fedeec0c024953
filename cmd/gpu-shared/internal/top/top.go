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
func Run(ctx context.Context, daemon *client.Client, interval time.Duration, order int) error {
	first, err := take(ctx, daemon)
	if err != nil {
		return err
	}
	if term.IsTerminal(unix.Stdout) && os.Getenv("TERM") != "dumb" {
		return live(ctx, daemon, first, interval, &view{order: order})
	}
	time.Sleep(interval) // GPU time is a difference
	second, err := take(ctx, daemon)
	if err != nil {
		return err
	}
	_, err = fmt.Println(strings.Join(frame{width: plainWidth, order: order}.draw(first, second), "\n"))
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

func live(ctx context.Context, daemon *client.Client, now sample, interval time.Duration, v *view) error {
	ctx, quit := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	defer quit()
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, unix.SIGWINCH)
	keys := make(chan string)
	if cooked, err := term.MakeRaw(unix.Stdin); err == nil {
		defer func() { _ = term.Restore(unix.Stdin, cooked) }() // fails only if the terminal has gone
		go readKeys(keys)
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
		lines := frame{width: width, height: height, colour: os.Getenv("NO_COLOR") == "", order: v.order}.draw(before, now)
		if failure != nil {
			f := &frame{width: width}
			f.line("", "%v", failure)
			lines = f.lines
		}
		lines = v.window(lines, height)
		if _, err := fmt.Print(home + strings.Join(lines, clearLine+"\r\n") + clearBelow); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-resized:
		case typed, open := <-keys:
			if !open || !v.press(typed, height) {
				return nil
			}
		case <-tick:
			var next sample
			if next, failure = take(ctx, daemon); failure == nil {
				before, now = now, next
			}
		}
	}
}

func readKeys(keys chan<- string) {
	defer close(keys)
	for typed := make([]byte, 256); ; {
		n, err := os.Stdin.Read(typed)
		if err != nil {
			return
		}
		keys <- string(typed[:n])
	}
}
