package server

import (
	"context"
	"errors"
	"os/user"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
)

// group looks layout.Group up through NSS, which may be a slow directory server.
type group struct {
	lookup func(name string) (*user.Group, error)
	calls  singleflight.Group
	last   atomic.Pointer[user.Group]
}

// has reports whether the group is among gids. If NSS is slow or fails, its last answer stands.
func (g *group) has(ctx context.Context, gids []uint32) (bool, error) {
	timeout := 10 * time.Second
	if g.last.Load() != nil {
		timeout = time.Second / 4
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var err error
	select {
	case result := <-g.calls.DoChan("", g.refresh):
		err = result.Err
	case <-ctx.Done():
		err = ctx.Err()
	}
	known := g.last.Load()
	if known == nil {
		return false, admit.Refuse(client.CodeInternal, "looking up the group %s: %v; check `getent group %[1]s`", layout.Group, err)
	}
	return slices.ContainsFunc(gids, func(gid uint32) bool { return strconv.FormatUint(uint64(gid), 10) == known.Gid }), nil
}

func (g *group) refresh() (any, error) {
	found, err := g.lookup(layout.Group)
	if errors.As(err, new(user.UnknownGroupError)) {
		found, err = new(user.Group), nil
	}
	if err == nil {
		g.last.Store(found)
	}
	return nil, err
}
