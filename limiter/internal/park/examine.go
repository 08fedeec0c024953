package park

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	firstDriver, firstDriverForContainers = 570, 580
	// spare is the host memory that must be left after a park, for the driver's own needs and the program's.
	spare = 256 * share.MiB
)

var obstacles = map[pages.Obstacle]string{
	pages.Managed:     "it uses managed memory, which the driver cannot move",
	pages.Shared:      "it has shared GPU memory with another process, as NCCL and CUDA IPC do, and the driver cannot move that",
	pages.Graphics:    "it uses graphics or MPS, which the driver cannot move",
	pages.Checkpoints: "it makes checkpoints of its own",
	pages.Refused:     "the driver has refused to move one of its processes",
	pages.UnseenCalls: "it has looked up more CUDA functions than could wake it; upgrade gpu-shared",
	pages.NoThread:    "one of its processes lost the LD_LIBRARY_PATH that exec gave it, and has a library that cannot be parked",
}

// images gives what a tenant's processes held at the last sample.
func (p *Parker) images(t *tenant.Tenant) (images []ledger.Image) {
	for _, c := range p.Cards.Of(&t.Share) {
		for _, m := range c.View().Members[t.Share.ID] {
			images = append(images, ledger.Image{Process: m.ID, GPU: c.Card.UUID, Size: m.Memory})
		}
	}
	return images
}

// examine gives the images that a park would make, or why it would not be safe. A failed attempt can break a process.
func (p *Parker) examine(t *tenant.Tenant) ([]ledger.Image, error) {
	switch {
	case t.Share.ParkAfterSeconds == 0:
		return nil, errors.New("its request has no park-after; start it again with one")
	case p.HostMemory == 0:
		return nil, errors.New("parking is off on this node; set host-memory under [parking] in its config")
	case t.Share.Partitioned():
		return nil, errors.New("the driver cannot move a MIG partition; ask for isolation=soft")
	case t.Pages.Lost():
		return nil, errors.New("its pages are lost, so nothing could wake it")
	case !p.Cards.Guard(&t.Share):
		return nil, errors.New("the watchdog could not keep it off its GPUs, as it gets no samples or only reports")
	}
	reports, _ := t.Pages.Parking()
	for _, r := range reports {
		if r.State == pages.Broken {
			return nil, fmt.Errorf("the driver has lost the GPU state of one of its processes (CUDA error %d)", r.Error)
		} else if r.Obstacle != 0 {
			return nil, errors.New(cmp.Or(obstacles[r.Obstacle], "its library rules that out"))
		}
	}
	for _, c := range p.Cards.Of(&t.Share) {
		if view := c.View(); view.Bypassed[t.Share.ID] {
			return nil, errors.New("one of its processes goes around the intercept library, so nothing could wake that")
		} else if view.Returning[t.Share.ID] > 0 {
			return nil, errors.New("the driver still holds memory of one of its processes that has ended, as it does while a forked child lives")
		} else if slices.ContainsFunc(view.Members[t.Share.ID], func(m watchdog.Member) bool { return !m.OnlyCompute }) {
			return nil, errors.New(obstacles[pages.Graphics])
		}
	}
	images := p.images(t)
	if len(images) == 0 {
		return nil, nil // it has no context, so the driver has no part in it
	}
	var version int
	_, _ = fmt.Sscanf(p.Driver, "%d", &version) // an odd version counts as old
	if version < firstDriver || version < firstDriverForContainers && !t.Share.Owner.Kind.OnHost() {
		return nil, fmt.Errorf("driver %s cannot move it; that takes %d, and %d for a container", p.Driver, firstDriver, firstDriverForContainers)
	}
	return images, p.hostRoom(t.Share.ID, images, p.Store.Tenants())
}

// hostRoom refuses images that pass the config's host-memory, or could get a process killed for want of host memory.
func (p *Parker) hostRoom(id share.ID, images []ledger.Image, tenants *tenant.Set) error {
	size, others := ledger.Checkpoint{Images: images}.Size(""), tenants.Without(id)
	if left := max(p.HostMemory-HostMemoryUsed(others), 0); size > left {
		return fmt.Errorf("it holds %v, and %v is left of parking's host-memory; raise that in the node's config", size, left)
	}
	for _, image := range images {
		if room, err := proc.CgroupMemoryRoom(image.Process.PID); err != nil && !image.Process.Gone() {
			return fmt.Errorf("its memory cgroup cannot be read: %w", err)
		} else if err == nil && share.Bytes(room) < size+spare {
			return fmt.Errorf("it needs %v of host memory, and its memory cgroup has %v left; raise its limit on RAM", size+spare, share.Bytes(room))
		}
	}
	room, err := proc.HostMemoryRoom()
	for _, t := range others.All() {
		if t.Live() && t.Checkpoint.Since.IsZero() { // it is still copying
			room -= int64(t.Checkpoint.Size(""))
		}
	}
	if err == nil && share.Bytes(room) < size+spare {
		err = fmt.Errorf("it needs %v of host memory, and the host has %v available", size+spare, share.Bytes(max(room, 0)))
	}
	return err
}
