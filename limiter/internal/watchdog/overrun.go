package watchdog

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// allowance is how far past its cap a tenant may be on one card, in memory that
	// no call could refuse. Lazily loaded code has reached 360Mi, and NCCL's buffers 512Mi.
	allowance = share.GiB
	// A tenant past its cap goes on growing if it reaches a new high in maxRises
	// different seconds of one riseWindow.
	maxRises   = 10
	riseWindow = time.Minute
)

// overrun is the story of a tenant since it was last within its cap on a card.
type overrun struct {
	// strays is the least that its processes without the library have held since.
	strays share.Bytes
	// shrunk means that its cap was lowered since.
	shrunk bool
	since  time.Time // when it passed its cap
	high   share.Bytes
	rises  []time.Time
}

// usage is what a tenant's live processes hold on a card.
type usage struct {
	limit, memory share.Bytes
	// strays is the part of memory that processes without the library hold.
	strays share.Bytes
}

func (u *usage) add(p *member, memory share.Bytes) {
	if u.memory += memory; !p.hasSlot {
		u.strays += memory
	}
}

// observe adds a sample to the story.
func (o *overrun) observe(u usage, now time.Time) {
	if u.memory <= u.limit {
		*o = overrun{strays: u.strays}
		return
	}
	o.since, o.strays = cmp.Or(o.since, now), min(o.strays, u.strays)
	o.rises = slices.DeleteFunc(o.rises, func(at time.Time) bool { return now.Sub(at) > riseWindow })
	if u.memory > o.high && (len(o.rises) == 0 || now.Sub(o.rises[len(o.rises)-1]) >= time.Second) {
		o.rises = append(o.rises, now)
	}
	o.high = max(o.high, u.memory)
}

// neighbours is what the rest of a card means for a tenant that is past its cap.
type neighbours struct {
	// short means that the card cannot give the other tenants all of their caps.
	short bool
	// hostMemory means that the card has no memory of its own. A process's figure
	// may then include its pinned host memory, which no cap covers.
	hostMemory bool
}

// judge says whether a tenant must be brought back within its cap. why is empty
// for a clear overrun, and else says what ended the tenant's allowance.
func (o *overrun) judge(u usage, n neighbours) (kill bool, why string) {
	switch {
	case u.memory <= u.limit:
		return false, ""
	case u.limit == 0 || u.strays > o.strays || o.shrunk:
		return true, ""
	case n.hostMemory:
		return false, ""
	case u.memory > u.limit+allowance:
		return true, fmt.Sprintf(", and past the %v more that is allowed for memory that no call could refuse", allowance)
	case len(o.rises) >= maxRises:
		return true, ", and went on growing"
	case n.short:
		return true, ", in room that is promised to another share"
	default:
		return false, ""
	}
}
