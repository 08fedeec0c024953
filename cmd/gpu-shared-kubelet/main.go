// gpu-shared-kubelet offers a node's cards to Kubernetes.
package main

import (
	"context"
	"errors"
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
	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGTERM, unix.SIGINT)
	err := newApp().RunContext(ctx, os.Args)
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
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
		Commands:        []*cli.Command{hostCommand(log)},
		HideHelpCommand: true,
		OnUsageError: func(_ *cli.Context, err error, _ bool) error {
			return fmt.Errorf("%w; see `gpu-shared-kubelet --help`", err)
		},
		Action: func(c *cli.Context) error {
			if c.Args().Present() || o.NodeName == "" {
				return fmt.Errorf("give --node-name, and no arguments; see `%s --help`", c.App.Name)
			}
			return kube.Run(c.Context, o)
		},
	}
}

func hostCommand(log logrus.FieldLogger) *cli.Command {
	o := kube.HostOptions{Log: log}
	return &cli.Command{
		Name:      "host",
		Usage:     "from a privileged pod, install gpu-shared and the config on the node, and run its daemon",
		ArgsUsage: "[-- ARGUMENTS OF gpu-shared setup]",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "prefix", Usage: "install under the node's `DIR`", Value: "/opt/gpu-shared", Destination: &o.Prefix},
			&cli.StringFlag{Name: "driver-root", Usage: "wait for NVIDIA's driver under `DIR`, and not in the usual places", Destination: &o.DriverRoot},
		},
		HideHelpCommand: true,
		Action: func(c *cli.Context) error {
			o.Config, o.Setup = c.String("config"), c.Args().Slice()
			return kube.Host(c.Context, o)
		},
	}
}
