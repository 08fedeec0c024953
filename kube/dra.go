package kube

import (
	"context"
	"errors"

	"k8s.io/client-go/kubernetes"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
)

func runDRA(context.Context, Options, config.Config, kubernetes.Interface, *client.Client) error {
	return errors.New(`offer = "dra" is not supported in this release`)
}
