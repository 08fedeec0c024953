// gpu-shared-kubelet offers a node's cards to Kubernetes.
package main

import (
	"fmt"
	"os"
	"os/signal"

	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/kube"
)

func main() {
	if err := newApp().Run(os.Args); err != nil {
		fmt.Fprintln(os.Stderr, "gpu-shared-kubelet:", err)
		os.Exit(1)
	}
}

func newApp() *cli.App {
	log := logrus.New()
	log.SetFormatter(&logrus.TextFormatter{DisableColors: true, FullTimestamp: true})
	o := kube.Options{Log: log}
	return &cli.App{
		Name:    "gpu-shared-kubelet",
		Usage:   "offer this node's GPUs to Kubernetes, as its config says",
		Version: layout.Version,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "config", Usage: "read settings from `FILE`", Value: layout.Config(), Destination: &o.Config},
			&cli.StringFlag{Name: "state-dir", Usage: "find the daemon in `DIR`", Value: layout.StateDir(), Destination: &o.StateDir},
			&cli.StringFlag{Name: "node-name", Usage: "this node's `NAME` in the cluster", EnvVars: []string{"NODE_NAME"}, Destination: &o.NodeName},
			&cli.StringFlag{Name: "kubeconfig", Usage: "reach the cluster by `FILE`, and not as a pod", Destination: &o.Kubeconfig},
			&cli.StringFlag{Name: "kubelet-dir", Usage: "kubelet's --root-dir, `DIR`", Value: "/var/lib/kubelet", Destination: &o.KubeletDir},
			&cli.StringFlag{Name: "plugin-dir", Usage: "find kubelet's device-plugin socket in `DIR`", Value: "/var/lib/kubelet/device-plugins", Destination: &o.PluginDir},
			&cli.StringFlag{Name: "cdi-dir", Usage: "write CDI devices to `DIR`", Value: "/var/run/cdi", Destination: &o.CDIDir},
		},
		HideHelpCommand: true,
		OnUsageError: func(_ *cli.Context, err error, _ bool) error {
			return fmt.Errorf("%w; see `gpu-shared-kubelet --help`", err)
		},
		Action: func(c *cli.Context) error {
			if c.Args().Present() || o.NodeName == "" {
				return fmt.Errorf("give --node-name, and no arguments; see `%s --help`", c.App.Name)
			}
			ctx, stop := signal.NotifyContext(c.Context, unix.SIGTERM, unix.SIGINT)
			defer stop()
			return kube.Run(ctx, o)
		},
	}
}
