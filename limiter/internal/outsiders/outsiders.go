// Package outsiders names the users of the GPU processes that have no share, and reports or kills them.
package outsiders

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/users"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
)

const period = time.Second / 2

// Named gives a view's outsiders with their users. One whose name is slow to come has its uid.
func Named(ctx context.Context, view watchdog.View, directory *users.Directory) []client.Process {
	ctx, cancel := context.WithTimeout(ctx, time.Second/4)
	defer cancel()
	all := append([]client.Process{}, view.Outsiders...)
	for i, p := range all {
		if who, known := view.Identities[p.PID]; known {
			user, _ := directory.ByID(ctx, who.UID)
			all[i].User = user.Name
		}
	}
	return all
}

// Watch carries out the config's [outsiders].
type Watch struct {
	Policy  config.Outsiders
	Cards   cards.Cards
	Tenants func() *tenant.Set
	Users   *users.Directory
	Report  func(client.Event)
}

// Run deals once with each process, until ctx ends.
func (w Watch) Run(ctx context.Context) {
	var done map[proc.ID]bool
	retry.Until(ctx, period, func() bool {
		w.Cards.Sample(ctx)
		before := done
		done = map[proc.ID]bool{}
		for _, c := range w.Cards {
			view := c.View()
			for _, p := range view.Outsiders {
				if who, runs := view.Identities[p.PID]; runs && !done[who.ID] {
					done[who.ID] = before[who.ID] || w.handle(ctx, c, p, who)
				}
			}
		}
		return false
	})
}

// handle reports whether it is done with a process. Until its user is known, it is left alone.
func (w Watch) handle(ctx context.Context, c *cards.Card, found client.Process, who watchdog.Identity) bool {
	user, err := w.Users.ByID(ctx, who.UID)
	if err != nil {
		return false
	}
	if slices.ContainsFunc(w.Policy.Allow, func(name string) bool { return strings.EqualFold(name, user.Name) || name == strconv.Itoa(who.UID) }) {
		return true
	}
	p, err := who.Open()
	if err != nil {
		return false
	}
	defer p.Close()
	if w.Tenants().Of(p.PID) != "" || p.Exiting() {
		return false
	}
	found.User = user.Name
	verb := "found"
	if w.Policy.Kill {
		verb = "killed"
		if err := p.Signal(0); err != nil {
			verb = fmt.Sprintf("could not kill (%v)", err)
		}
	}
	message := fmt.Sprintf("%s pid %d (%q) of user %q, which holds %v on %v with no share, because it went around gpu-shared's library. "+
		"Run it with `gpu-shared exec -- COMMAND` or, if it is in a container, with the runtime gpu-shared", verb, p.PID, p.Command, user.Name, found.Memory, c.Card)
	w.Report(client.Event{Kind: client.EventOutsider, User: user.Name, GPU: c.Card.UUID, Process: found, Message: message})
	if w.Policy.Kill {
		forks := proc.Forks(p.PID) // they would keep its memory on the card
		p.Tell("gpu-shared: "+message, 5*time.Millisecond)
		_ = p.Signal(unix.SIGKILL) // the event tells if it cannot be
		for _, id := range forks {
			if fork, err := id.Open(); err == nil {
				if fork.MayHoldDriver() && fork.RunsAs(who.UID) && w.Tenants().Of(id.PID) == "" {
					_ = fork.Signal(unix.SIGKILL)
				}
				fork.Close()
			}
		}
	}
	return true
}
