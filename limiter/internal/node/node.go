// Package node joins the parts of the limiter, and gives each call of the API its course:
// admit says what a request may have and schedule says when, store books, lifecycle and
// partition make and end, and inject delivers.
package node

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/auto"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/lifecycle"
	"gpu-shared.io/gpu-shared/limiter/internal/outsiders"
	"gpu-shared.io/gpu-shared/limiter/internal/park"
	"gpu-shared.io/gpu-shared/limiter/internal/partition"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/users"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// ErrNoDriver is in the error of an Open that may succeed once NVIDIA's driver is loaded.
var ErrNoDriver = errors.New("NVIDIA's driver is not ready")

// Options say how to run a node.
type Options struct {
	Config config.Config
	// StateDir is an absolute path that no other node uses.
	StateDir   string
	DriverRoot string
	// Standalone is for a node that lives inside one exec, and knows of no other share.
	Standalone bool
	// Serving ends when the daemon is about to end, so that calls which wait in the queue return.
	Serving context.Context
	Events  *events.Journal
	Log     *logrus.Logger
}

// Caller is who makes a call.
type Caller = admit.Caller

// Node is the cards of one machine and the shares on them. A share is on disk
// before it is handed out, so a restart never forgets a tenant that is running.
type Node struct {
	// Close stops watching. The shares stay, and their caps hold.
	Close func()

	options    Options
	boot       string
	settings   atomic.Pointer[settings]
	driver     *gpu.Driver
	cards      cards.Cards
	store      *store.Store
	shares     *lifecycle.Shares
	partitions *partition.Partitions
	injector   *inject.Injector
	records    *ledger.Ledger
	line       *schedule.Scheduler
	parker     *park.Parker
	booker     *auto.Booker
	users      users.Directory
	// asking has, for each owner with a call of Grant open, a channel that is closed after that.
	asking sync.Map
}

// Open finds the cards, takes up the shares in the ledger, and starts watching. ctx bounds only the opening.
func Open(ctx context.Context, options Options) (*Node, error) {
	settings := options.Config
	n := &Node{options: options, boot: proc.BootID()}
	install, err := layout.FindInstall()
	if err != nil {
		return nil, err
	}
	if n.driver, err = gpu.Load(ctx, options.DriverRoot); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDriver, err)
	}
	n.injector = &inject.Injector{Driver: n.driver, Install: install, StateDir: options.StateDir, Log: options.Log}
	if n.records, err = ledger.Open(filepath.Join(options.StateDir, "ledger")); err != nil {
		return nil, err
	}
	n.store, n.line = store.New(n.records), schedule.New()
	if err := n.adoptPolicy(settings, settings.SHA256); err != nil {
		return nil, err
	}
	n.cards, err = cards.New(n.driver, settings, watchdog.Options{Tenants: n.store.Tenants, Report: n.report, ReportOnly: settings.ReportOnly, Log: options.Log})
	if err != nil {
		return nil, err
	}
	if err := n.cards.LoadCordons(layout.CordonDir(options.StateDir)); err != nil {
		return nil, err
	}
	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	n.Close = stop
	if err := n.start(ctx, running); err != nil {
		stop()
		return nil, err
	}
	return n, nil
}

// start makes each part from those before it, and runs them until running ends.
func (n *Node) start(ctx, running context.Context) (err error) {
	options, settings := n.options, n.options.Config
	n.partitions, err = partition.Open(running, partition.Options{
		Cards: n.cards, Store: n.store, Ledger: n.records, Boot: n.boot,
		Standalone: options.Standalone, Report: options.Events.Add, Log: options.Log,
	})
	if err != nil {
		return err
	}
	n.parker = park.New(running, park.Options{
		Store: n.store, Cards: n.cards, Line: n.line, Driver: n.driver.Version, HostMemory: settings.ParkingMemory, Report: n.report,
	})
	n.shares = &lifecycle.Shares{Store: n.store, Cards: n.cards, Partitions: n.partitions, StateDir: options.StateDir, Standalone: options.Standalone, Report: n.report, Log: options.Log}
	if !options.Standalone {
		n.shares.History = history.Open(options.StateDir, func(err error) {
			options.Events.AddSeldom("history", client.Event{Kind: client.EventWarning, Message: err.Error()})
		})
	}
	live, err := n.shares.Recover(n.records, n.boot, func(r ledger.Record) string {
		user, _ := n.users.ByID(ctx, r.UID) // or else its number will do
		return user.Name
	})
	if err != nil {
		return err
	}
	n.booker = auto.New(auto.Options{Store: n.store, Line: n.line, Rooms: n.rooms, Sample: n.cards.Sample, Policy: n.policy, Log: options.Log})
	n.store.Load(func() { n.cards.Notify(); n.line.Notify(); n.parker.Notify(); n.booker.Notify() }, live...)
	n.cards.Run(running, n.store.Tenants, n.parker.Evict)
	n.shares.Run(running)
	n.lookUpGroups(n.policy(), n.activeUsers())
	go n.line.Run(running, schedule.Node{State: n.state, Sample: n.cards.Sample, Park: n.parker.ParkIdle, DropIfAbandoned: n.dropIfAbandoned})
	if options.Standalone {
		return nil
	}
	n.partitions.Enable(ctx, settings.EnableMIG)
	if err := n.recoverQueue(ctx); err != nil {
		return err
	}
	n.parker.Recover()
	go n.parker.Run()
	go n.booker.Run(running)
	if policy := settings.Outsiders; policy.Report {
		policy.Kill = policy.Kill && !settings.ReportOnly
		go outsiders.Watch{Policy: policy, Cards: n.cards, Tenants: n.store.Tenants, Users: &n.users, Report: options.Events.Add}.Run(running)
	}
	open, closing := context.WithCancel(running)
	var saver sync.WaitGroup
	saver.Go(func() { n.shares.SaveUsage(open, n.records) })
	stop := n.Close
	n.Close = func() { closing(); saver.Wait(); stop() }
	return nil
}

// report records an event, with the user of its share.
func (n *Node) report(event client.Event) {
	if t := n.store.Tenants().Get(event.Share); t != nil {
		event.User = t.Share.User
	}
	n.options.Events.Add(event)
}

// Bind makes a container that is created, but not yet started, a share's tenant.
func (n *Node) Bind(ctx context.Context, caller Caller, id share.ID, container client.Binding) error {
	owner := share.Owner{Kind: share.KindContainer, ID: fmt.Sprintf("%.256s", container.Container)}
	user := ""
	if t := n.store.Tenants().Get(id); t != nil {
		if err := caller.MayChange(t); err != nil {
			return err
		}
		owner, user = t.Share.Owner, t.Share.User
	}
	return n.recordRefusal(caller, owner, user, n.shares.Bind(ctx, id, container, proc.OwnCgroup))
}

// Release ends a share that nothing draws on, and leaves any other. It also takes a pod out of the queue. exitStatus may be nil.
func (n *Node) Release(ctx context.Context, caller Caller, id share.ID, exitStatus *int) error {
	if w := n.line.Find(func(w *schedule.Waiter) bool { return w.ID == id && w.IsPod() }); w != nil && caller.Admin {
		n.cancel(func(w *schedule.Waiter) error {
			return admit.Refuse(client.CodeInvalid, "%v has been released", w.Ask.Owner)
		}, w)
	}
	return n.shares.Release(ctx, caller, id, exitStatus)
}
