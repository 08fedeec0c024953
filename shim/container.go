package shim

import (
	"context"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/docker"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// restartTime is enough for a restart of the daemon, with a user waiting.
const restartTime = 5 * time.Second

// container is one that is about to be created.
type container struct {
	spec     *specs.Spec
	id       string
	pod      *pod // nil outside Kubernetes
	docker   docker.Record
	detached bool
	node     Node
	daemon   *client.Client
}

// Node says where the node's config and state are.
type Node struct {
	Config, StateDir string
}

func newContainer(spec *specs.Spec, id string) *container {
	return Node{layout.Config(), layout.StateDir()}.container(spec, id)
}

func (n Node) container(spec *specs.Spec, id string) *container {
	daemon := client.New(n.StateDir)
	// A warning goes to the container's stderr too, which nobody reads until it has started, so there is only one.
	level := logrus.WarnLevel
	daemon.OnWait = func(message string) {
		logrus.StandardLogger().Log(level, message)
		level = logrus.InfoLevel
	}
	return &container{spec: spec, id: id, pod: podOf(spec), docker: docker.Find(spec, id), node: n, daemon: daemon}
}

// book gives the container's share, or nil if it is to run as it would without us.
func (c *container) book(ctx context.Context) (*client.Grant, error) {
	if c.pod != nil {
		return c.bookInPod(ctx)
	}
	if IsSandbox(c.spec) {
		return c.unchanged("it only holds the namespaces of a Podman pod")
	}
	grant, err := c.bookOwn(ctx)
	if code := client.CodeOf(err); c.docker.IsRestart() && (code == client.CodeNoRoom || code == client.CodeTimedOut) {
		err = fmt.Errorf("a container with a restart policy waits in the queue only at its first start, so that it cannot hold up dockerd; "+
			"run `docker start` when there is room: %w", err)
	}
	return grant, err
}

// unchanged logs why the container gets no share, and gives book's result for that.
func (c *container) unchanged(why string) (*client.Grant, error) {
	logrus.Debugf("container %.12q is left unchanged: %s", c.id, why)
	return nil, nil
}

// bookOwn books a share that belongs to this container alone.
func (c *container) bookOwn(ctx context.Context) (*client.Grant, error) {
	request, err := share.Parse(c.spec.Annotations, c.spec.Process.Env)
	if err != nil {
		return nil, err
	}
	if message := labelWarning(c.docker.Config.Labels); message != "" && request.IsZero() {
		c.warn(ctx, message)
	}
	ask := client.Ask{Owner: c.owner(), Request: request, Minors: GivenMinors(c.spec), Detached: c.detached, Restarts: c.docker.HasRestartPolicy()}
	visible := visibleDevices(c.spec)
	if visible == "" && len(ask.Minors) == 0 && (request.IsZero() || c.pod != nil && !c.wantsShare(request)) {
		return c.unchanged("it has no request and asks for no GPU")
	}
	var unreadable error
	if visible != "" {
		ask.Visible, unreadable = share.ParseDevices(visible)
	}

	external, err := c.externalLimit(ask, unreadable != nil)
	if err != nil {
		return nil, err
	}
	unlimited := request.IsZero() && external.IsZero()
	ask.HasGPUs = c.hasGPUs(ask)
	// NVIDIA also takes names that we don't, such as a partition's. They mean
	// that the container is not ours, unless it has a limit that we must enforce.
	if unreadable != nil && unlimited && !c.replacesToolkit() {
		return c.unchanged("it has no request, and names devices that only NVIDIA's toolkit knows")
	}
	if unreadable != nil {
		return nil, fmt.Errorf("--gpus or %s: %w", visibleVariable, unreadable)
	}
	// dockerd answers nobody until it has restarted its containers. A container that would get no share must not get a request here.
	if c.docker.IsRestart() && (!unlimited || HasDefaults(c.node.Config)) {
		ask.Request.Wait = new(time.Duration)
	}
	if !external.IsZero() {
		logrus.Debug("another scheduler's limit comes before the container's own request")
		ask.Request = external.Or(ask.Request)
		return c.grantExternal(ctx, ask)
	}
	c.countAsDocker(&ask)
	logrus.Debugf("its engine names the cards %q, the device minors %v and a count of %d", ask.Visible, ask.Minors, ask.Count)
	if unlimited && !c.replacesToolkit() {
		return c.grantDefaults(ctx, ask)
	}
	return c.grant(ctx, ask)
}

// grantDefaults serves a container that asks for a GPU only with --gpus or the like, and could have that without us.
// On a node that has no defaults it starts whether or not the daemon is up.
func (c *container) grantDefaults(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	c.describe(&ask)
	grant, err := c.daemon.Grant(ctx, ask)
	if !Answered(err) && HasDefaults(c.node.Config) {
		return c.grant(ctx, ask)
	}
	if ask.HasGPUs && !Answered(err) {
		retry.For(ctx, restartTime, 100*time.Millisecond, func() bool {
			grant, err = c.daemon.Grant(ctx, ask)
			return Answered(err)
		})
	}
	switch {
	case err == nil:
		return &grant, nil
	case Answered(err) && client.CodeOf(err) != client.CodeNoRequest:
		return nil, err
	case !Answered(err) && ask.HasGPUs:
		c.warn(ctx, fmt.Sprintf("the container has its GPUs with no share and no cap, because %v", err))
	}
	return c.unchanged("it has no request, and " + err.Error())
}

// HasDefaults reports whether the config at path has defaults. If it cannot be read, the daemon is left to decide.
func HasDefaults(path string) bool {
	c, err := config.Load(path)
	return err != nil || config.GivesShares(c.Defaults)
}

// grant waits for a daemon that is away or has no driver yet.
func (c *container) grant(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	c.describe(&ask)
	var grant client.Grant
	var err error
	start := time.Now()
	retry.Until(ctx, 100*time.Millisecond, func() bool {
		grant, err = c.daemon.Grant(ctx, ask)
		if Answered(err) || time.Since(start) >= c.patience(err) {
			return true
		}
		logrus.Debugf("waiting up to %v: %v", c.patience(err), err)
		return false
	})
	if err != nil {
		return nil, err
	}
	return &grant, nil
}

// patience gives how long to wait for the daemon, by what a failed start would cost.
func (c *container) patience(err error) time.Duration {
	switch {
	case c.pod != nil && c.pod.isSandbox:
		return 0 // kubelet shows the reason, and tries again
	case c.pod != nil:
		return 45 * time.Second // kubelet counts it as a crash, but gives up on us after 2 minutes
	case c.docker.HasRestartPolicy():
		return 3 * time.Minute // dockerd never tries again after a failed start
	case c.docker.Dir == "" && client.CodeOf(err) == client.CodeNotReady:
		return 3 * time.Minute // probably a boot, and other engines do not tell their restart policy
	default:
		return restartTime
	}
}
