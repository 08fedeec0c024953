package limiter

import (
	"context"
	"errors"
	"fmt"
	"os"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// lone is the limiter inside an exec that has no daemon.
type lone struct {
	node   *node.Node
	events *events.Journal
	dir    string
	self   node.Caller
}

func openLone(ctx context.Context, paths Paths) (*lone, error) {
	self, err := proc.ReadStat(os.Getpid())
	if err != nil {
		return nil, fmt.Errorf("reading /proc: %w; mount it", err)
	}
	if paths.StateDir, err = os.MkdirTemp("", "gpu-shared-"); err != nil {
		return nil, fmt.Errorf("%w; set TMPDIR to a folder that you can write", err)
	}
	l := &lone{dir: paths.StateDir, self: node.Caller{UID: os.Geteuid(), Process: self.ID, Admin: true}}
	options, err := paths.options(gpu.Quiet())
	options.Standalone = true
	// The command may change its user, and must still reach its library.
	if err = errors.Join(err, os.Chmod(l.dir, 0o711)); err == nil {
		l.events, err = events.Open(events.Path(l.dir), options.Log)
	}
	if err == nil {
		options.Events = l.events
		if l.node, err = node.Open(ctx, options); err != nil {
			l.events.Close()
		}
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(l.dir))
	}
	return l, nil
}

func (l *lone) Close() {
	l.node.Close()
	l.events.Close()
	_ = os.RemoveAll(l.dir)
}

func (l *lone) Grant(ctx context.Context, ask client.Ask) (client.Grant, error) {
	return l.node.Grant(ctx, l.self, ask)
}

// Release has nothing to do: the share goes with its folder.
func (*lone) Release(context.Context, share.ID) error {
	return nil
}

func (l *lone) Events(ctx context.Context, after uint64) ([]client.Event, error) {
	now, cancel := context.WithCancel(ctx)
	cancel()
	return l.events.After(now, after), nil
}

func (l *lone) Follow(ctx context.Context, after uint64, handle func(client.Event)) {
	for ctx.Err() == nil {
		for _, event := range l.events.After(ctx, after) {
			handle(event)
			after = event.Seq
		}
	}
}
