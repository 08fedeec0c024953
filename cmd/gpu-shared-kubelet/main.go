// gpu-shared-kubelet offers a node's cards to Kubernetes.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"

	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/kube"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), unix.SIGTERM, unix.SIGINT)
	var status int
	var err error
	name := filepath.Base(os.Args[0])
	if name == "gpu-shared" {
		status, err = runAsCommand(ctx, os.Args[1:])
	} else {
		err = newApp().RunContext(ctx, os.Args)
	}
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		status = 1
	}
	os.Exit(status)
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
			&cli.StringFlag{Name: "nri-socket", Usage: "be an NRI plugin of the runtime at `SOCKET`, usually /var/run/nri/nri.sock", Destination: &o.NRISocket},
			&cli.StringFlag{Name: "http-address", Usage: "serve /metrics, /healthz and /readyz at `ADDRESS`, like :9835", Destination: &o.HTTPAddress},
		},
		Commands: []*cli.Command{hostCommand(log), schedulerCommand(log), {
			Name: "drained", Usage: "fail while any pod holds a share, or waits for the scheduler", HideHelpCommand: true, Flags: []cli.Flag{nameFlag()},
			Action: func(c *cli.Context) error { return kube.Drained(c.Context, o.Kubeconfig, c.String("name")) },
		}, {
			Name: "unlabel", Usage: "take gpu-shared's labels off every node", HideHelpCommand: true,
			Action: func(c *cli.Context) error { return kube.Unlabel(c.Context, o.Kubeconfig) },
		}},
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

func nameFlag() cli.Flag {
	return &cli.StringFlag{Name: "name", Usage: "the `NAME` of our kube-scheduler, as in a pod's schedulerName", Value: "gpu-shared"}
}

func schedulerCommand(log logrus.FieldLogger) *cli.Command {
	o := kube.SchedulerOptions{Log: log}
	return &cli.Command{
		Name:  "scheduler",
		Usage: "be the extender of a kube-scheduler, and the webhook that sends it pods",
		Flags: []cli.Flag{
			nameFlag(),
			&cli.StringFlag{Name: "extender-address", Usage: "serve kube-scheduler at `ADDRESS`, which nobody else may reach", Value: "127.0.0.1:9836", Destination: &o.ExtenderAddress},
			&cli.StringFlag{Name: "webhook-address", Usage: "serve the API server at `ADDRESS`", Value: ":9443", Destination: &o.WebhookAddress},
			&cli.StringFlag{Name: "cert-dir", Usage: "read the webhook's tls.crt and tls.key from `DIR`", Required: true, Destination: &o.CertDir},
			&cli.BoolFlag{Name: "evict", Usage: "evict pods of lower priority for one that finds no room on a GPU", Destination: &o.Evict},
		},
		HideHelpCommand: true,
		Action: func(c *cli.Context) error {
			o.Kubeconfig, o.Name = c.String("kubeconfig"), c.String("name")
			return kube.Schedule(c.Context, o)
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
			&cli.StringFlag{Name: "prefix", Usage: "install under the node's `DIR`", Value: "/opt/gpu-shared", EnvVars: []string{prefixVariable}, Destination: &o.Prefix},
			&cli.StringFlag{Name: "driver-root", Usage: "wait for NVIDIA's driver under `DIR`, and not in the usual places", Destination: &o.DriverRoot},
			&cli.BoolFlag{Name: "is-ready", Usage: "only check that the config is valid, and that a daemon serves"},
			&cli.BoolFlag{Name: "is-alive", Usage: "only check that the daemon has not hung"},
		},
		HideHelpCommand: true,
		Action: func(c *cli.Context) error {
			o.Config, o.Setup = c.String("config"), c.Args().Slice()
			if c.Bool("is-ready") || c.Bool("is-alive") {
				return kube.ProbeHost(c.Context, o.Config, c.Bool("is-ready"))
			}
			return kube.Host(c.Context, o)
		},
	}
}
