package scheduler

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/place"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// demand is a pod that is to be placed.
type demand struct {
	pod *core.Pod
	limits.Pod
	units map[string]int
	// shape is the same for pods that every node would answer alike.
	shape string

	// nodes are those that kube-scheduler's own filters passed when it asked, which was at the time asked.
	nodes []string
	asked time.Time
	// refused means that it fitted on none, the last time at that count of changes.
	refused bool
	changes int
	// blocked means that a pod could not be evicted for it.
	blocked bool
	// reserved is the node on which it has a tenant, if any. binding is closed once kube-scheduler has chosen.
	reserved string
	binding  chan struct{}
}

func newDemand(pod *core.Pod, resources map[string]config.Offer) (d *demand, err error) {
	d = &demand{pod: pod, units: limits.Units(pod), binding: make(chan struct{})}
	if d.Pod, err = limits.Of(pod, resources); err != nil {
		return nil, err
	}
	maps.DeleteFunc(d.units, func(name string, _ int) bool { return resources[name] == "" && name != config.DefaultSliceResource })
	shape, err := json.Marshal([]any{pod.Namespace, pod.Spec.PriorityClassName, pod.Spec.Priority, d.Limits, d.units})
	d.shape = string(shape)
	return d, err
}

// asks is a pod's limits as one node would ask its daemon for them.
type asks struct {
	limits []limits.Limit
	asks   []client.Ask
	notes  []string
	// refusal is for what the node's config forbids, and tooLarge for what its cards cannot hold.
	refusal, tooLarge error
}

func (n *node) asksOf(d *demand) *asks {
	return remembered(&n.asks, d.shape, func() *asks {
		a, offered := new(asks), n.offer.Config.Resources()
		for _, l := range d.Limits {
			if offered[l.Resource] == "" {
				continue
			}
			request, notes, tooLarge := l.On(n.offer.Config, n.offer.Cards)
			ask, refusal := n.empty.Review(client.Ask{
				Owner: share.Owner{Kind: share.KindAllotment, Name: l.Container}, Request: request,
				Namespace: d.pod.Namespace, PriorityClass: d.pod.Spec.PriorityClassName,
			})
			a.limits, a.asks, a.notes = append(a.limits, l), append(a.asks, ask), append(a.notes, notes...)
			a.refusal, a.tooLarge = cmp.Or(a.refusal, refusal), cmp.Or(a.tooLarge, tooLarge)
		}
		return a
	})
}

// place chooses the cards of each container. It goes from the last, since an init container can use what later ones will have.
func (a *asks) place(before *place.Room) (*offer.Assignment, error) {
	if err := cmp.Or(a.refusal, a.tooLarge); err != nil {
		return nil, err
	}
	cards := &offer.Assignment{Containers: map[string][]string{}}
	for i, l := range slices.Backward(a.limits) {
		if i+1 < len(a.limits) && l.PassesTo(a.limits[i+1]) {
			cards.Containers[l.Container] = cards.Containers[a.limits[i+1].Container]
			continue
		}
		gpus, err := a.placeOne(i, before, cards)
		if err != nil {
			return nil, err
		}
		for _, g := range gpus {
			cards.Containers[l.Container] = append(cards.Containers[l.Container], g.UUID)
		}
		if l.Init && !a.hasSidecar(i) {
			gpus = beyond(gpus, cards)
		}
		if len(gpus) > 0 {
			cards.Shares = append(cards.Shares, gpus)
		}
	}
	return cards, nil
}

// hasSidecar reports whether an earlier container still runs beside an init container. All of their shares are then counted.
func (a *asks) hasSidecar(i int) bool {
	return slices.ContainsFunc(a.limits[:i], func(l limits.Limit) bool { return !l.Init })
}

func (a *asks) placeOne(i int, before *place.Room, later *offer.Assignment) ([]share.GPU, error) {
	ask, room := a.asks[i], before
	if len(later.Shares) > 0 && (!a.limits[i].Init || a.hasSidecar(i)) {
		room = before.Clone()
		book(room, ask.Namespace, later)
	} else if len(later.Shares) > 0 {
		same, theirs := ask, slices.Concat(later.Shares...)
		same.Request.Devices = slices.DeleteFunc(slices.Clone(ask.Request.Devices), func(uuid string) bool {
			return !slices.ContainsFunc(theirs, func(g share.GPU) bool { return g.UUID == uuid })
		})
		if gpus, err := room.Place(same); err == nil {
			return gpus, nil
		}
	}
	return room.Place(ask)
}

// beyond gives what an init container needs more than the later containers have in the same places.
func beyond(gpus []share.GPU, later *offer.Assignment) (more []share.GPU) {
	sums := offer.Sum(slices.Concat(later.Shares...))
	for _, g := range gpus {
		has := sums[offer.PlaceOf(g)]
		if g.Cap, g.Compute = max(g.Cap-has.Cap, 0), max(g.Compute-has.Compute, 0); g.Cap > 0 || g.Compute > 0 {
			more = append(more, g)
		}
	}
	return more
}

// verdict is a node's answer to a pod.
type verdict struct {
	refusal error
	// cards is nil if the pod asks for nothing that the node offers through us.
	cards *offer.Assignment
	// cost is lower on the better node. It goes by what the pod would not get, by whether a tenant
	// would be parked, by what is left on the pod's cards, and by what is left on the node.
	cost [4]int64
}

var errShort = errors.New("Insufficient") // kube-scheduler's word, which Tekton looks for

// mayPass reports whether the refusal could end if other pods left.
func (v *verdict) mayPass() bool {
	return errors.Is(v.refusal, place.ErrNoRoom) || errors.Is(v.refusal, errShort)
}

func (n *node) judge(d *demand) *verdict {
	if n.tenants[d.pod.UID] != nil {
		return n.judgeWithout(d, nil)
	}
	return remembered(&n.verdicts, d.shape, func() *verdict { return n.judgeWithout(d, nil) })
}

// judgeWithout gives the verdict as it will be once some tenants have gone.
func (n *node) judgeWithout(d *demand, gone []*tenant) *verdict {
	v, tenants := &verdict{refusal: n.unreadable}, n.counted(d, gone)
	if n.offer != nil && len(n.asksOf(d).asks) > 0 {
		a, room := n.asksOf(d), n.room(d, tenants, gone, false)
		v.cards, v.refusal = a.place(room)
		if errors.Is(v.refusal, place.ErrNoRoom) && slices.ContainsFunc(n.offer.Shares, func(s offer.Share) bool { return s.Idle }) {
			room, v.cost[1] = n.room(d, tenants, gone, true), 1
			v.cards, v.refusal = a.place(room)
		}
		if v.refusal == nil {
			book(room, d.pod.Namespace, v.cards)
			there, all := room.Free(slices.Concat(v.cards.Shares...))
			if v.cost[0], v.cost[2], v.cost[3] = int64(len(a.notes)), int64(there), int64(all); n.offer.Config.SpreadPods {
				v.cost[2], v.cost[3] = -v.cost[2], -v.cost[3]
			}
		}
	}
	// kubelet ends a pod for good if its units are not free, and kube-scheduler may have been told to leave them to us.
	for _, name := range slices.Sorted(maps.Keys(d.units)) {
		allocatable := n.object.Status.Allocatable[core.ResourceName(name)]
		left := int(allocatable.Value())
		for _, t := range tenants {
			left -= t.units[name]
		}
		if d.units[name] > left && v.refusal == nil {
			v.refusal = fmt.Errorf("%w %s", errShort, name)
		}
	}
	return v
}
