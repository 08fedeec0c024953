// Package plugin is the device plugin of one resource.
package plugin

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/kube/internal/allocator"
)

const (
	pollPeriod = time.Second
	// A name that another plugin had is taken only after so many polls without it, as it may be restarting.
	quietPolls = 5
	// An event expires, so one whose cause lasts is recorded again.
	warnEvery = 10 * time.Minute
)

// Plugin offers a resource to kubelet. Only Run's goroutine uses its private fields.
type Plugin struct {
	*allocator.Allocator
	Resource   string
	KubeletDir string
	Log        logrus.FieldLogger

	capacity capacity
	session  *session // nil unless registered
	// displaced means that another plugin registered after session did. To end
	// session would make kubelet drop that plugin, so it stays, and is silent.
	displaced bool
	// yieldFor counts down the polls until the name may be taken.
	yieldFor    int
	warned      time.Time
	lastProblem string
}

// Run keeps the resource registered until ctx ends.
func (p *Plugin) Run(ctx context.Context) error {
	folder, err := fsnotify.NewWatcher()
	if err == nil {
		defer folder.Close()
		err = folder.Add(p.PluginDir)
	}
	if err != nil {
		return fmt.Errorf("watching kubelet's folder %s: %w; give it with --plugin-dir", p.PluginDir, err)
	}
	stale, _ := filepath.Glob(filepath.Join(p.PluginDir, p.socketPrefix()+"*.sock"))
	for _, socket := range stale {
		_ = os.Remove(socket) // kubelet does too, when it starts
	}
	ticks := time.NewTicker(pollPeriod)
	defer ticks.Stop()
	for p.report(p.poll(ctx)); ; {
		var lost <-chan struct{}
		if p.session != nil {
			lost = p.session.lost
		}
		select {
		case <-ctx.Done():
			if p.session != nil && !p.displaced && p.capacity.healthy > 0 {
				p.lower(ctx, 0)
			}
			p.unregister()
			return nil
		case event := <-folder.Events:
			// A kubelet that starts ends each pod that is not yet running, unless we
			// are back before it admits them again. So this registers at once, without a poll.
			if event.Has(fsnotify.Create) && filepath.Base(event.Name) == kubeletSocket && p.yieldFor == 0 && !p.session.current() {
				p.report(p.register(ctx))
			}
		case <-folder.Errors: // the ticks make up for lost events
		case <-lost:
			p.unregister()
		case <-ticks.C:
			p.report(p.poll(ctx))
		}
	}
}

func (p *Plugin) socketPrefix() string {
	return unitPrefix + string(p.Config.Resources()[p.Resource]) + "-"
}

// poll brings the offer into line with the cards. While the daemon is down or waits for the
// driver, the last offer stands, and pods wait.
func (p *Plugin) poll(ctx context.Context) error {
	status, errDaemon := p.Daemon.Status(ctx)
	if errDaemon == nil {
		p.NoteCards(status.GPUs)
		p.updateCapacity(ctx, capacityOf(p.Config, p.Resource, status.GPUs))
	}
	others, err := p.otherResources(ctx)
	if err != nil {
		return fmt.Errorf("asking kubelet for its devices: %w; check that it runs, and --kubelet-dir", err)
	}
	switch {
	case slices.Contains(others, p.Resource) || p.session == nil && p.operatorClaims(ctx):
		p.displaced, p.yieldFor = p.session != nil, quietPolls
		p.warnOfOther(ctx, "GPUResourceTaken", fmt.Sprintf("another device plugin owns %s, so gpu-shared does not offer it.", p.Resource))
		return nil
	case slices.Contains(others, nvidiaResource):
		p.warnOfOther(ctx, "GPUOfferedTwice", fmt.Sprintf("another device plugin offers %s beside gpu-shared's %s, and its pods have no cap. "+
			"Ignore this if the two offer different cards.", nvidiaResource, p.Resource))
	}
	if p.yieldFor = max(p.yieldFor-1, 0); p.yieldFor == 0 && (p.session == nil || p.displaced) {
		if err := p.register(ctx); err != nil {
			return err
		}
	}
	return errDaemon
}

func (p *Plugin) updateCapacity(ctx context.Context, now capacity) {
	was := p.capacity
	if p.capacity = now; now == was {
		return
	}
	p.Log.WithFields(logrus.Fields{"units": now.total, "healthy": now.healthy}).Info("offering")
	if p.session == nil || p.displaced {
		return
	}
	if now.healthy < was.healthy {
		p.lower(ctx, now.healthy)
	}
	p.session.offer(now.devices(p.InUse(p.Resource)))
}

func (p *Plugin) register(ctx context.Context) (err error) {
	p.unregister()
	if p.capacity.total == 0 {
		return nil
	}
	if p.session, err = register(ctx, p, p.capacity.devices(p.InUse(p.Resource))); err == nil {
		p.Log.Info("registered with kubelet")
	}
	return err
}

func (p *Plugin) unregister() {
	if p.session != nil {
		p.session.server.Stop()
	}
	p.session, p.displaced = nil, false
}

// report logs a problem once for as long as it lasts.
func (p *Plugin) report(err error) {
	if err != nil && err.Error() != p.lastProblem {
		p.Log.Warn(err)
	}
	p.lastProblem = fmt.Sprint(err)
}
