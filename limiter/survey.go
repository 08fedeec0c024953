package limiter

import (
	"context"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// Survey gives the cards as this process finds them, with no daemon. It knows of no share.
func Survey(paths Paths) (client.Status, error) {
	ctx := context.Background()
	alone, err := openLone(ctx, paths)
	if err != nil {
		return client.Status{}, err
	}
	defer alone.Close()
	return alone.node.Status(ctx), nil
}
