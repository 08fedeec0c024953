package limiter

import (
	"context"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
)

// Survey gives the cards as this process finds them, with no daemon. It knows of no share.
func Survey(paths Paths) (status client.Status, err error) {
	if paths.StateDir, err = makeStandaloneDir(); err != nil {
		return status, err
	}
	ctx := context.Background()
	s, err := openStandalone(ctx, paths, gpu.Quiet())
	if err != nil {
		return status, err
	}
	defer s.Close()
	return s.node.Status(ctx), nil
}
