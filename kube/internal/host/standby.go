package host

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// An upgrade starts the new pod beside the old one, and ends the old one only once the new one is
// ready. A pod with a bad config never gets so far, so it replaces nothing.

// AwaitLock waits until the pod that this one replaces has let go of a file, and locks it.
func AwaitLock(ctx context.Context, path string, log logrus.FieldLogger) (*os.File, error) {
	lock, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	taken := func() bool { return unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil }
	if !taken() {
		log.Infof("standing by until the program that holds %s has ended", path)
		if !retry.Until(ctx, 50*time.Millisecond, taken) {
			return nil, errors.Join(ctx.Err(), lock.Close())
		}
	}
	return lock, nil
}

// Probe is kubelet's check of the pod. It is ready if its config is valid and a daemon serves, its own or the one
// that it is to replace. It is alive unless a daemon has hung.
func Probe(ctx context.Context, configFile string, ready bool) error {
	_, err := client.New(nodeRoot + layout.DefaultStateDir).Status(ctx)
	if ready {
		_, errConfig := config.Load(configFile)
		return errors.Join(err, errConfig)
	}
	if errors.Is(err, client.ErrDown) || client.CodeOf(err) != "" {
		return nil
	}
	return err
}
