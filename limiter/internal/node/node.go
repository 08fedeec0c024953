// Package node is the limiter: it grants a node's shares, and ends them.
//
// Lock order: Node.changing, then Node.mu. NVML is never called under Node.mu,
// and the watchers take neither.
package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Options say how to run a node.
type Options struct {
	Config config.Config
	// StateDir is an absolute path that no other node uses.
	StateDir   string
	DriverRoot string
	// Standalone is for a node that lives inside one exec, and knows of no other share.
	Standalone bool
	Events     *events.Journal
	Log        logrus.FieldLogger
}

// Caller is who makes a call.
type Caller struct {
	UID     int
	Process proc.ID
	// Admin may change anything. A Member may take and change shares for its own processes.
	Admin  bool
	Member bool
}

// Node is the cards of one machine and the shares on them. A share is on disk
// before it is handed out, so a restart never forgets a tenant that is running.
type Node struct {
	Events *events.Journal

	options  Options
	boot     string
	driver   *gpu.Driver
	cards    []*card
	injector *inject.Injector
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc

	ledger   *ledger.Ledger
	orphaned chan struct{} // wakes the reclaimer

	// changing is held by whatever takes room on a card, or changes its
	// partitions, from when it looks until it has committed.
	changing sync.Mutex

	mu      sync.Mutex
	made    []*made                         // guarded by mu
	keepers map[share.ID]context.CancelFunc // guarded by mu
	tenants atomic.Pointer[tenant.Set]      // stored under mu
}

// Open finds the cards, takes up the shares in the ledger, and starts watching.
func Open(_ context.Context, options Options) (*Node, error) {
	install, err := layout.FindInstall()
	if err != nil {
		return nil, err
	}
	n := &Node{options: options, boot: proc.BootID(), keepers: map[share.ID]context.CancelFunc{}, orphaned: make(chan struct{}, 1)}
	n.tenants.Store(tenant.NewSet())
	if n.driver, err = gpu.Open(options.DriverRoot); err != nil {
		return nil, err
	}
	n.injector = &inject.Injector{Driver: n.driver, Install: install, StateDir: options.StateDir}
	if err := n.findCards(); err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(n.sharesDir(), 0o700), os.Chmod(n.sharesDir(), 0o711)); err != nil {
		return nil, err
	}
	if n.ledger, err = ledger.Open(filepath.Join(options.StateDir, "ledger")); err != nil {
		return nil, err
	}
	n.Events = options.Events
	n.ctx, n.cancel = context.WithCancel(context.Background())
	if err := n.restore(); err != nil {
		n.Close()
		return nil, err
	}
	for _, c := range n.cards {
		go c.Run(n.ctx)
		go c.pacer.Run(n.ctx)
	}
	if !options.Standalone {
		go n.reclaimer()
		n.enableListed()
	}
	return n, nil
}

// Close stops watching. The shares stay, and their caps hold.
func (n *Node) Close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cancel()
}

// Ping returns unless the node is stuck on its ledger.
func (n *Node) Ping() {
	n.mu.Lock()
	defer n.mu.Unlock()
}

func (n *Node) sharesDir() string {
	return filepath.Join(n.options.StateDir, "shares")
}

func (n *Node) shareDir(id share.ID) string {
	return filepath.Join(n.sharesDir(), string(id))
}

func (n *Node) watchOptions() watchdog.Options {
	return watchdog.Options{
		Tenants:    n.tenants.Load,
		Report:     func(event client.Event) { n.Events.Add(event) },
		ReportOnly: n.options.Config.ReportOnly,
	}
}

// commit writes a tenant's record and then makes it the live one. It needs n.mu.
func (n *Node) commit(t *tenant.Tenant) error {
	if err := n.ledger.Put(t.Record); err != nil {
		return err
	}
	n.tenants.Store(n.tenants.Load().With(t))
	n.keep(t)
	n.wake()
	return nil
}

func (n *Node) log(s *share.Share) logrus.FieldLogger {
	return n.options.Log.WithFields(logrus.Fields{"share": s.ID, "owner": s.Owner.String()})
}

func refuse(code client.Code, format string, args ...any) error {
	return &client.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// mayChange refuses a caller who has no say over a share.
func mayChange(caller Caller, t *tenant.Tenant) error {
	if caller.Admin || caller.Member && caller.UID == t.UID {
		return nil
	}
	return refuse(client.CodeForbidden, "share %s is not yours to change; run this as root", t.Share.ID)
}
