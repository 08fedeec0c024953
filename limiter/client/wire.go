package client

import (
	"time"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Ask is a request, with who makes it.
//
// A share for an exec covers the caller's descendants. A share for a container
// must be bound to it before the caller exits.
type Ask struct {
	Owner   share.Owner   `json:"owner"`
	Request share.Request `json:"request"`
	// Visible is a list of GPUs that the owner gave in NVIDIA's way, as in
	// share.ParseDevices. It narrows the choice, and is the default count.
	Visible []string `json:"visible,omitempty"`
	// Minors are the N of the /dev/nvidiaN that the owner was already given.
	// They narrow the choice.
	Minors []int `json:"minors,omitempty"`
}

// Grant is a share, and the edits that give it to its owner. An exec's edits
// are variables only, and its LD_LIBRARY_PATH goes before the caller's own.
type Grant struct {
	Share share.Share        `json:"share"`
	Edits cdi.ContainerEdits `json:"edits"`
}

// Binding ties a share to the cgroup of a container's first process.
type Binding struct {
	PID int `json:"pid"`
}

// Change alters a share while its tenant runs.
type Change struct {
	Request share.Request `json:"request"`
	// Force allows a cap below what the tenant uses.
	Force bool `json:"force,omitempty"`
}

// Status is the state of a node.
type Status struct {
	Version string        `json:"version"`
	Driver  string        `json:"driver"`
	GPUs    []GPUStatus   `json:"gpus"`
	Shares  []ShareStatus `json:"shares"`
	// LargestFit is the most memory that a request for one GPU can get now.
	LargestFit share.Bytes `json:"largestFit"`
}

// GPUStatus is the state of a card.
type GPUStatus struct {
	Index   int    `json:"index"`
	UUID    string `json:"uuid"`
	Name    string `json:"name"`
	Healthy bool   `json:"healthy"`
	// Problem says why the card takes no new shares.
	Problem string      `json:"problem,omitempty"`
	Total   share.Bytes `json:"total"`
	// Usable is Total less the driver's own memory and the config's reserve.
	Usable share.Bytes `json:"usable"`
	// Booked is the sum of the caps on the card.
	Booked share.Bytes `json:"booked"`
	// Others is the memory held outside any share.
	Others share.Bytes `json:"others"`
	// Free is what can still be booked.
	Free share.Bytes `json:"free"`
	// Outsiders use the card without a share.
	Outsiders []Process `json:"outsiders"`
}

// Process is a process on a card. Command is a user's text.
type Process struct {
	PID     int         `json:"pid"`
	Command string      `json:"command"`
	Memory  share.Bytes `json:"memory"`
}

// Layer is a means by which a share is held to its cap.
type Layer string

// The layers, from the strongest.
const (
	LayerDriver   Layer = "driver"
	LayerLibrary  Layer = "library"
	LayerWatchdog Layer = "watchdog"
)

// ShareStatus is a share, and what its tenant does with it.
type ShareStatus struct {
	share.Share
	// Bound is false until the owner's processes exist.
	Bound  bool    `json:"bound"`
	Layers []Layer `json:"layers"`
	// Use is in the order of GPUs.
	Use []Use `json:"use"`
	// Refusals counts the allocations that the library refused, on the tenant's word.
	Refusals uint64 `json:"refusals"`
}

// Use is a tenant's use of one card: what NVML reports, and managed memory.
type Use struct {
	Memory    share.Bytes `json:"memory"`
	Peak      share.Bytes `json:"peak"`
	Processes int         `json:"processes"`
}

// EventKind says what happened. Readers must expect kinds that they don't know.
type EventKind string

// The kinds of event.
const (
	EventKill      EventKind = "kill"
	EventOverrun   EventKind = "overrun" // found, but nothing was killed
	EventSet       EventKind = "set"
	EventUnhealthy EventKind = "unhealthy"
	EventHealthy   EventKind = "healthy"
	EventLostShare EventKind = "lost-share"
)

// Event is something that an operator may have to explain.
type Event struct {
	// Seq rises by one with each event, across restarts.
	Seq  uint64    `json:"seq"`
	Time time.Time `json:"time"`
	Kind EventKind `json:"kind"`
	// Message is one line that is safe to print.
	Message string      `json:"message"`
	Share   share.ID    `json:"share,omitempty"`
	Owner   share.Owner `json:"owner,omitzero"`
	GPU     string      `json:"gpu,omitempty"`
	Process Process     `json:"process,omitzero"`
	Use     share.Bytes `json:"use,omitempty"`
	Cap     share.Bytes `json:"cap,omitempty"`
}

// Code is the class of a refusal.
type Code string

// The classes of refusal.
const (
	CodeInvalid   Code = "invalid"
	CodeForbidden Code = "forbidden"
	CodeNotFound  Code = "not-found"
	CodeNoRoom    Code = "no-room"
	// CodeNoRequest answers an empty request on a node that has no defaults.
	CodeNoRequest Code = "no-request"
	CodeInternal  Code = "internal"
)

// Error is the daemon's refusal. Message names the cause and the fix.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string {
	return e.Message
}
