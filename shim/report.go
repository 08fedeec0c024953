package shim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// Refused records as an event why a container did not start, unless the daemon
// has refused it and so has recorded that itself. The spec may be nil.
func Refused(ctx context.Context, spec *specs.Spec, id string, why error) {
	newContainer(cmp.Or(spec, new(specs.Spec)), id).refused(ctx, why)
}

func (c *container) refused(ctx context.Context, why error) {
	if !Answered(why) && !errors.Is(why, context.DeadlineExceeded) {
		c.notify(ctx, client.EventRefused, why.Error())
	}
}

// Warn records that a container may not work as its user expects.
func Warn(ctx context.Context, spec *specs.Spec, id, message string) {
	newContainer(spec, id).warn(ctx, message)
}

// warn tells the container's user, and the node's operator, that it may not work as expected.
func (c *container) warn(ctx context.Context, message string) {
	logrus.Warn(message)
	c.notify(ctx, client.EventWarning, message)
}

// notify tries once, and briefly: the engine shows the message in any case.
func (c *container) notify(ctx context.Context, kind client.EventKind, message string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	notice := client.Notice{Kind: kind, Owner: c.owner(), Message: fmt.Sprintf("%.1000s", message)}
	if err := c.daemon.Notify(ctx, notice); err != nil {
		logrus.Debugf("no event was recorded: %v", err)
	}
}

// Answered reports whether a call ended with the daemon's decision, for or against.
// Otherwise the daemon was away or not ready, or the error is not from a call at all.
func Answered(err error) bool {
	code := client.CodeOf(err)
	return err == nil || code != "" && code != client.CodeNotReady
}
