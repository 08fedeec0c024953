package share

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// ID names a share on its node.
type ID string

// Kind is the sort of thing that owns a share. It decides when the share ends.
type Kind string

// The kinds of owner.
const (
	// A container's or an exec's share ends when its processes have gone.
	KindContainer Kind = "container"
	KindExec      Kind = "exec"
	// A program on the host that asked for nothing has a share for the life of its process.
	KindProcess Kind = "process"
	// A pod's share is bound to its sandbox first, and then to any number of
	// containers. It ends when all of them have gone.
	KindPod Kind = "pod"
	// The share of a device plugin's allocation (KindAllotment) or of a resource claim
	// is bound to any number of containers, and ends only when it is released.
	KindAllotment Kind = "allotment"
	KindClaim     Kind = "claim"
)

// OnHost reports whether the tenant is known by its processes, and not by a container.
func (k Kind) OnHost() bool {
	return k == KindExec || k == KindProcess
}

// Word gives the kind as messages and tables name it.
func (k Kind) Word() string {
	if k == KindAllotment {
		return "allocation" // kubelet's word
	}
	return string(k)
}

// Owner is what a share was granted to. ID and Name are a user's text.
type Owner struct {
	Kind Kind   `json:"kind"`
	ID   string `json:"id"`
	Name string `json:"name,omitempty"`
}

// String names the owner for a message, in a form that is safe to print.
func (o Owner) String() string {
	if o.Name != "" {
		return fmt.Sprintf("%s %.64q", o.Kind.Word(), o.Name)
	}
	return fmt.Sprintf("%s %.12q", o.Kind.Word(), o.ID)
}

// GPU is a share's part of one card.
type GPU struct {
	UUID string `json:"uuid"`
	Cap  Bytes  `json:"cap"`
	// Limit is the most that the tenant may hold by borrowing, if it may. Cap is then its guarantee.
	Limit Bytes `json:"limit,omitempty"`
	// Ceiling is the most that the Cap of an Auto share may grow to, where that is less than the card.
	Ceiling Bytes `json:"ceiling,omitempty"`
	// Compute is the GPU time that is guaranteed, if any.
	Compute Percent `json:"compute,omitempty"`
	// Partition is set if the share is a MIG partition of the card. Cap and
	// Compute are then the partition's.
	Partition Partition `json:"partition,omitzero"`
}

// Partition is a MIG instance.
type Partition struct {
	// Profile is NVIDIA's name for its shape, like "1g.10gb".
	Profile string `json:"profile"`
	// Start is the first of the card's memory slices that it takes.
	Start int    `json:"start"`
	UUID  string `json:"uuid,omitempty"`
}

// Share is what the node granted.
type Share struct {
	ID    ID    `json:"id"`
	Owner Owner `json:"owner"`
	GPUs  []GPU `json:"gpus"`
	// Auto means that each Cap follows what the tenant allocates, and may be 0.
	Auto bool `json:"auto,omitempty"`
	// ComputeLimit is the ceiling on GPU time on each card, if any.
	ComputeLimit Percent   `json:"computeLimit,omitempty"`
	OnOverrun    Overrun   `json:"onOverrun"`
	Created      time.Time `json:"created"`
	// User is whose quota pays: a login name, or a pod's namespace.
	User     string   `json:"user,omitempty"`
	Priority Priority `json:"priority,omitempty"`
	// ParkAfterSeconds is how long the tenant must be idle before it may be parked, or 0 if it may not be.
	ParkAfterSeconds float64 `json:"parkAfterSeconds,omitempty"`
	// TimeLimitSeconds is the longest that the tenant may run, or 0 if there is no limit.
	TimeLimitSeconds float64 `json:"timeLimitSeconds,omitempty"`
	Pod              Pod     `json:"pod,omitzero"`
}

// TimeLimit gives TimeLimitSeconds, or Forever.
func (s *Share) TimeLimit() time.Duration {
	return cmp.Or(time.Duration(s.TimeLimitSeconds*float64(time.Second)), Forever)
}

// SetTimeLimit takes a request's.
func (s *Share) SetTimeLimit(limit time.Duration) {
	if s.TimeLimitSeconds = limit.Seconds(); limit == Forever {
		s.TimeLimitSeconds = 0
	}
}

// Pod is where Kubernetes runs a tenant. Container is empty if several may draw on the share.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name,omitempty"`
	Container string `json:"container,omitempty"`
}

// Partitioned reports whether the share is a MIG partition.
func (s *Share) Partitioned() bool {
	return len(s.GPUs) > 0 && s.GPUs[0].Partition.Profile != ""
}

// Terms gives the share on its first card for a message, like "4Gi, compute 30%".
func (s *Share) Terms() string {
	if len(s.GPUs) == 0 {
		return "nothing"
	}
	terms := s.GPUs[0].Cap.String()
	if s.Auto {
		terms = "auto"
	}
	if limit := max(s.GPUs[0].Limit, s.GPUs[0].Ceiling); limit != 0 {
		terms += ", memory-limit " + limit.String()
	}
	if compute := s.GPUs[0].Compute; compute != 0 {
		terms += ", compute " + compute.String()
	}
	if s.ComputeLimit != 0 {
		terms += ", compute-limit " + s.ComputeLimit.String()
	}
	if s.Priority.Rank() != 0 {
		terms += ", priority " + string(s.Priority)
	}
	if s.ParkAfterSeconds != 0 {
		terms += fmt.Sprint(", park-after ", time.Duration(s.ParkAfterSeconds*float64(time.Second)))
	}
	if s.TimeLimitSeconds != 0 {
		terms += ", time-limit " + FormatTime(s.TimeLimit())
	}
	return terms
}

// Index gives the card's place in s.GPUs, or -1 if it was not granted.
func (s *Share) Index(uuid string) int {
	return slices.IndexFunc(s.GPUs, func(g GPU) bool { return g.UUID == uuid })
}

// Cap gives the share's cap on a card, which is 0 if it was not granted.
func (s *Share) Cap(uuid string) Bytes {
	if i := s.Index(uuid); i >= 0 {
		return s.GPUs[i].Cap
	}
	return 0
}

// Most gives the most that the tenant may hold on a card, with what it may borrow.
func (s *Share) Most(uuid string) Bytes {
	if i := s.Index(uuid); i >= 0 {
		return max(s.GPUs[i].Cap, s.GPUs[i].Limit)
	}
	return 0
}

// Reach gives the most that the tenant could ever hold on its i-th card, by borrowing or by booking more.
func (s *Share) Reach(i int) Bytes {
	if s.Auto {
		return cmp.Or(s.GPUs[i].Ceiling, maxSize)
	}
	return max(s.GPUs[i].Cap, s.GPUs[i].Limit)
}
