package client

import (
	"time"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Ask is a request, with who makes it.
//
// A share for an exec covers the caller's descendants. One for a container or a
// pod must be bound before the caller exits. A pod, an allotment or a claim that
// asks again, by its kind and id, gets the share that it has.
type Ask struct {
	Owner   share.Owner   `json:"owner"`
	Request share.Request `json:"request"`
	// Visible is a list of GPUs that the owner gave in NVIDIA's way, as in
	// share.ParseDevices. It narrows the choice, and is the default count.
	Visible []string `json:"visible,omitempty"`
	// Minors are the N of the /dev/nvidiaN that the owner was already given, or that
	// an exec may open. They narrow the choice.
	Minors []int `json:"minors,omitempty"`
	// Count is how many GPUs the engine asked for without naming them, as with
	// `--gpus 2`. The request's own count comes first.
	Count int `json:"count,omitempty"`
	// Exact is what a scheduler chose: the cards, with the cap and compute on
	// each, or one partition's profile and start. Request then gives no memory,
	// compute or cards, and the node's defaults for those do not apply.
	Exact []share.GPU `json:"exact,omitempty"`
	// Existing asks for the share that the owner has, and never for a new one.
	Existing bool `json:"existing,omitempty"`
	// Detached lets the caller exit before the share is bound.
	Detached bool `json:"detached,omitempty"`
	// NoLibrary is for a container whose spec can no longer change. It gets no
	// edits, and only the watchdog and the driver hold its cap.
	NoLibrary bool `json:"bare,omitempty"`
	// HasGPUs is for a container that would have GPUs without us. With no request and no defaults, it gets memory=auto.
	HasGPUs bool `json:"hasGPUs,omitempty"`
	// Masked is for an exec in whose mount namespace another exec has covered the driver's files.
	Masked bool `json:"masked,omitempty"`
	// Restarts is for a container that its engine starts again when it ends. Its
	// room then stays booked for a short time, unless the share is released.
	Restarts bool `json:"restarts,omitempty"`
	// Namespace is set for a pod, a container in one, an allotment or a claim. It is then
	// the user. An allotment that gets CodeNoRoom keeps its place in the queue while it asks
	// again within a minute, and until the id that the status gives it is released.
	Namespace string `json:"namespace,omitempty"`
	// Pod and Container are the names in that namespace, for the status and the metrics.
	Pod       string `json:"pod,omitempty"`
	Container string `json:"container,omitempty"`
	// PriorityClass is the pod's, which the node's config may give a priority.
	PriorityClass string `json:"priorityClass,omitempty"`
	// PodPriority is the pod's spec.priority, which orders the queue before the request's own priority.
	PodPriority int32 `json:"podPriority,omitempty"`
	// Command and Image are for the history, which keeps their first 256 bytes.
	Command string `json:"command,omitempty"`
	Image   string `json:"image,omitempty"`
}

// Grant is a share, and the edits that give it to its owner. An exec's edits
// are variables only, and its LD_LIBRARY_PATH goes before the caller's own.
type Grant struct {
	Share share.Share        `json:"share"`
	Edits cdi.ContainerEdits `json:"edits"`
	// WholeCards means isolation=none.
	WholeCards bool `json:"wholeCards,omitempty"`
	// Warning, if any, is for the user.
	Warning string `json:"warning,omitempty"`
	// CUDA is the newest version of CUDA that the driver supports, like "12.4", if it is known.
	CUDA string `json:"cuda,omitempty"`
}

// Binding ties a share to the cgroup of a container's first process.
type Binding struct {
	PID int `json:"pid"`
	// Container is the runtime's id for it.
	Container string `json:"container,omitempty"`
	// TerminationLog is the host's file from which kubelet takes the container's termination message.
	TerminationLog string `json:"terminationLog,omitempty"`
	// Minors are the N of the /dev/nvidiaN in its spec. It is refused if one is not of the share.
	Minors []int `json:"minors,omitempty"`
}

// Adoption is a pod's container that asked for a cap, and runs with no share. Its request is in Ask.
type Adoption struct {
	Ask     Ask     `json:"ask"`
	Binding Binding `json:"binding"`
}

// Adopted is what became of such a container. It is zero if the container has ended, or has a share.
type Adopted struct {
	// NoGPU means that it has none, and was left alone.
	NoGPU bool `json:"noGPU,omitempty"`
	// Share is the one whose cap the watchdog now holds it to.
	Share share.ID `json:"share,omitempty"`
	// Killed says why it could not be held to its cap, and was killed.
	Killed string `json:"killed,omitempty"`
}

// Output is what a command printed, and its exit status.
type Output struct {
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
	Status int    `json:"status"`
}

// Change alters a share while its tenant runs, or a request while it waits.
type Change struct {
	Request share.Request `json:"request"`
	// Force allows a cap below what the tenant uses.
	Force bool `json:"force,omitempty"`
}

// Changed is a share after a Change. Of a request that waits it has only the ID and the Owner, and then Waiter is set.
type Changed struct {
	share.Share
	Waiter *Waiter `json:"waiter,omitempty"`
}

// Cordon keeps new shares off a card.
type Cordon struct {
	Reason string `json:"reason,omitempty"`
}

// MIGMode is the mode that a card is to have.
type MIGMode struct {
	Enabled bool `json:"enabled"`
}

// Notice is a refusal or a warning that a runtime or a hook gave by itself.
type Notice struct {
	// Kind is EventRefused or EventWarning.
	Kind    EventKind   `json:"kind"`
	Owner   share.Owner `json:"owner"`
	Message string      `json:"message"`
}

// Status is the state of a node.
type Status struct {
	Version string `json:"version"`
	Driver  string `json:"driver"`
	// DriverRoot is the folder under which the daemon found the driver.
	DriverRoot string        `json:"driverRoot,omitempty"`
	GPUs       []GPUStatus   `json:"gpus"`
	Shares     []ShareStatus `json:"shares"`
	// Queue is the requests that wait for room, the next first.
	Queue []Waiter `json:"queue"`
	// Users are those that have a share or wait for one, by name.
	Users []UserStatus `json:"users"`
	// Groups are those of their groups that have a quota, each with its name in User.
	Groups []UserStatus `json:"groups,omitempty"`
	// LargestFit is the most memory that a request for one GPU can get now.
	LargestFit share.Bytes `json:"largestFit"`
	// Parking is absent while it is off and no tenant is parked.
	Parking HostMemory `json:"parking,omitzero"`
	// Config is the file that the daemon read last.
	Config ConfigFile `json:"config,omitzero"`
}

// HostMemory is what parked tenants hold of the host's memory, and the most that they may.
type HostMemory struct {
	Used  share.Bytes `json:"hostMemory"`
	Limit share.Bytes `json:"hostMemoryLimit"`
}

// Waiter is a request in the queue. Its share will have the same ID.
type Waiter struct {
	ID      share.ID      `json:"id"`
	Owner   share.Owner   `json:"owner"`
	User    string        `json:"user"`
	Request share.Request `json:"request"`
	Since   time.Time     `json:"since"`
	// Until is when it gives up, if ever.
	Until time.Time `json:"until,omitzero"`
	// LatestStart is when time limits will have made its room, if that is known.
	LatestStart time.Time `json:"latestStart,omitzero"`
	// Place counts from 1.
	Place  int        `json:"place"`
	Reason WaitReason `json:"reason"`
	// Behind is the service that is in its way, with WaitService.
	Behind share.Owner `json:"behind,omitzero"`
}

// WaitReason is what a request waits for. Readers must expect reasons that they don't know.
type WaitReason string

// The reasons to wait.
const (
	WaitRoom    WaitReason = "room"    // no card has enough free
	WaitTurn    WaitReason = "turn"    // the free room is kept for an earlier request
	WaitQuota   WaitReason = "quota"   // its user's shares must end first
	WaitService WaitReason = "service" // a share that is not expected to end is in its way, so no room is kept for it
	WaitCard    WaitReason = "card"    // too few cards could take it even if they were empty, so no room is kept for it
	WaitCaller  WaitReason = "caller"  // the process that asked has stopped answering
)

// UserStatus is what one user's shares add up to, over all cards.
type UserStatus struct {
	User    string        `json:"user"`
	Memory  share.Bytes   `json:"memory"`
	Compute share.Percent `json:"compute"`
	// MemoryLimit is Memory with all that the shares may borrow.
	MemoryLimit share.Bytes `json:"memoryLimit"`
	Shares      int         `json:"shares"`
	Waiting     int         `json:"waiting"`
	// The quotas are absent where there is no limit.
	MemoryQuota      *share.Bytes   `json:"memoryQuota,omitempty"`
	MemoryLimitQuota *share.Bytes   `json:"memoryLimitQuota,omitempty"`
	ComputeQuota     *share.Percent `json:"computeQuota,omitempty"`
	SharesQuota      *int           `json:"sharesQuota,omitempty"`
}

// Selection is the shares and waiting requests that have one of Names, if any is given, and are User's, if that is.
// A name may be a pattern, as in a shell.
type Selection struct {
	Names []string `json:"names,omitempty"`
	User  string   `json:"user,omitempty"`
}

// Stopped is a share that was stopped, or a request that was taken out of the queue.
type Stopped struct {
	ID     share.ID    `json:"id"`
	Owner  share.Owner `json:"owner"`
	Queued bool        `json:"queued,omitempty"`
	// Killed means that SIGTERM was not enough.
	Killed bool `json:"killed,omitempty"`
	// Error is why one of a Selection was not stopped.
	Error *Error `json:"error,omitempty"`
}

// ConfigFile names one version of a config file.
type ConfigFile struct {
	Path string `json:"path"`
	// SHA256 is of its content, in hexadecimal. A missing file counts as empty.
	SHA256 string `json:"sha256"`
}

// GPUStatus is the state of a card.
type GPUStatus struct {
	Index   int    `json:"index"`
	UUID    string `json:"uuid"`
	Name    string `json:"name"`
	Healthy bool   `json:"healthy"`
	// Problem says why the card takes no new shares.
	Problem string `json:"problem,omitempty"`
	// Cordoned means that an admin has taken it out for new shares.
	Cordoned bool `json:"cordoned,omitempty"`
	// Distances says how far it is from each card, by index: 1 over NVLink, and more for each kind of
	// bridge on the way. It is absent on a node with fewer than three cards.
	Distances []int `json:"distances,omitempty"`
	// Unwatched says why the watchdog gets no figures by process from the card.
	Unwatched string `json:"unwatched,omitempty"`
	// Exclusive means that the card's compute mode allows one context at a time.
	Exclusive bool        `json:"exclusive,omitempty"`
	Total     share.Bytes `json:"total"`
	// Usable is Total less the driver's own memory and the config's reserve.
	Usable share.Bytes `json:"usable"`
	// Booked is the sum of the caps on the card.
	Booked share.Bytes `json:"booked"`
	// Others is the memory held outside any share.
	Others share.Bytes `json:"others"`
	// Unlisted is the part of Others that NVML gives to no process.
	Unlisted share.Bytes `json:"unlisted,omitempty"`
	// Free is what can still be booked. It is below 0 where the card has less than is promised.
	Free share.Bytes `json:"free"`
	// Outsiders use the card without a share.
	Outsiders []Process `json:"outsiders"`
	// Compute is the sum of the guarantees on the card.
	Compute share.Percent `json:"compute"`
	// Utilisation is the part of each of the last 60 seconds in which the card ran a kernel,
	// oldest first. It is absent where NVML cannot tell, as in MIG mode.
	Utilisation []share.Percent `json:"utilisation,omitempty"`
	// Kills counts the watchdog's kills on the card since the daemon started.
	Kills uint64 `json:"kills"`
	// MIG is nil for a card that cannot be partitioned.
	MIG *MIGStatus `json:"mig,omitempty"`
}

// MIGStatus is the partitioning of a card.
type MIGStatus struct {
	Enabled bool `json:"enabled"`
	// Pending means that Enabled changes at the card's next reset.
	Pending bool `json:"pending"`
	// Profiles and Partitions are empty unless Enabled.
	Profiles   []Profile         `json:"profiles"`
	Partitions []PartitionStatus `json:"partitions"`
}

// Profile is a shape that a partition can have.
type Profile struct {
	Name    string        `json:"name"`
	Memory  share.Bytes   `json:"memory"`
	Compute share.Percent `json:"compute"`
	// A partition takes Size of the card's memory slices, from one of Starts.
	Size   int   `json:"size"`
	Starts []int `json:"starts"`
}

// PartitionStatus is a partition that exists.
type PartitionStatus struct {
	share.Partition
	Size   int         `json:"size"`
	Memory share.Bytes `json:"memory"`
	// Share is empty if no share has it.
	Share share.ID `json:"share,omitempty"`
	// Foreign means that someone else made it, so that it is never destroyed.
	Foreign bool `json:"foreign"`
	// Busy means that a process uses it.
	Busy bool `json:"busy"`
}

// Process is a process on a card. Command is a user's text.
type Process struct {
	PID     int         `json:"pid"`
	Command string      `json:"command"`
	Memory  share.Bytes `json:"memory"`
	// User is set for a process that has no share, if it is known.
	User string `json:"user,omitempty"`
}

// Layer is a means by which a share is held to its cap.
type Layer string

// The layers, from the strongest.
const (
	LayerMIG      Layer = "mig"
	LayerDriver   Layer = "driver"
	LayerLibrary  Layer = "library"
	LayerWatchdog Layer = "watchdog"
)

// State is where a share is in its life. Readers must expect states that they don't know.
type State string

// The states of a share. Its room is booked in each of them, unless it is parked or has ended while it was.
const (
	StatePreparing  State = "preparing"  // its pages or its partition are being made
	StateBooked     State = "booked"     // it waits for its container to be created
	StateRunning    State = "running"    // its processes are known
	StateParking    State = "parking"    // they are moving to host memory
	StateParked     State = "parked"     // they are in host memory
	StateWaking     State = "waking"     // they are moving back
	StateDraining   State = "draining"   // they have ended, and the driver still holds their memory
	StateRestarting State = "restarting" // its room waits for the engine to start the container again
)

// ShareStatus is a share, and what its tenant does with it.
type ShareStatus struct {
	share.Share
	State State `json:"state"`
	// WholeCards means isolation=none.
	WholeCards bool `json:"wholeCards,omitempty"`
	// Bound is false until the owner's processes exist.
	Bound  bool    `json:"bound"`
	Layers []Layer `json:"layers"`
	// Use is in the order of GPUs.
	Use []Use `json:"use"`
	// Refusals counts the allocations that the library refused, on the tenant's word.
	Refusals uint64 `json:"refusals"`
	// Draws means that one of its processes uses Vulkan or OpenGL, whose work is not throttled, and which cannot be parked.
	Draws bool `json:"draws,omitempty"`
	// SecondsLeft is what remains of its time limit, if it has one.
	SecondsLeft *float64 `json:"secondsLeft,omitempty"`
	// Parking is nil for a share without park-after.
	Parking *ParkingStatus `json:"parking,omitempty"`
}

// ParkingStatus is how a tenant with park-after stands.
type ParkingStatus struct {
	// IdleSeconds is the time since its last CUDA call, or since the daemon started.
	IdleSeconds float64 `json:"idleSeconds"`
	// Obstacle says why it cannot be parked, if it cannot.
	Obstacle string `json:"obstacle,omitempty"`
	// HostMemory is what it has booked there.
	HostMemory share.Bytes `json:"hostMemory"`
	// WaitingSince is set while it waits to be back on its cards, and Reason while it waits for room there.
	WaitingSince time.Time  `json:"waitingSince,omitzero"`
	Reason       WaitReason `json:"reason,omitempty"`
	ParkingTotals
}

// ParkingTotals are over the life of a share. A wake lasts from the call that asks for it until the
// tenant runs, so it includes the wait for room.
type ParkingTotals struct {
	Parks           int     `json:"parks"`
	ParkedSeconds   float64 `json:"parkedSeconds"`
	Wakes           int     `json:"wakes"`
	WakeSeconds     float64 `json:"wakeSeconds"`
	LastWakeSeconds float64 `json:"lastWakeSeconds"`
	// PeakHostMemory is the most that it has held there.
	PeakHostMemory share.Bytes `json:"peakHostMemory"`
}

// Use is a tenant's use of one card: what NVML reports, and managed memory.
type Use struct {
	Memory share.Bytes `json:"memory"`
	Peak   share.Bytes `json:"peak"`
	// Borrowed is the part of Memory beyond the cap, for a tenant that may borrow.
	Borrowed  share.Bytes `json:"borrowed,omitempty"`
	Processes int         `json:"processes"`
	Kills     uint64      `json:"kills"`
	// GPUSeconds is the GPU time that the tenant got, and HeldSeconds is how long it had work and was held back.
	GPUSeconds  float64 `json:"gpuSeconds"`
	HeldSeconds float64 `json:"heldSeconds"`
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
	EventUngated   EventKind = "ungated" // a tenant computes while its gate is closed
	EventMIGMode   EventKind = "mig-mode"
	EventUnwatched EventKind = "unwatched"  // the watchdog gets no figures by process from a card
	EventWatched   EventKind = "watched"    // it gets them again
	EventUnlisted  EventKind = "unlisted"   // much of a card's memory belongs to no listed process
	EventRefused   EventKind = "refused"    // a request got no share, or its container did not start
	EventWarning   EventKind = "warning"    // a tenant started, but may not work as its user expects
	EventStop      EventKind = "stop"       // someone stopped a share
	EventOutsider  EventKind = "outsider"   // a process with no share was found, or killed
	EventReload    EventKind = "reload"     // the daemon has read its config again
	EventPark      EventKind = "park"       // a tenant has moved to host memory
	EventWake      EventKind = "wake"       // it is back on its cards
	EventTimeLimit EventKind = "time-limit" // a share has reached its time limit, and is being stopped
	EventLeftQueue EventKind = "left-queue" // a request has left the queue with no share
	EventCordon    EventKind = "cordon"
	EventUncordon  EventKind = "uncordon"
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
	User    string      `json:"user,omitempty"`
	// Container is the runtime's id for the container that Process was in.
	Container string      `json:"container,omitempty"`
	GPU       string      `json:"gpu,omitempty"`
	Process   Process     `json:"process,omitzero"`
	Use       share.Bytes `json:"use,omitempty"`
	Cap       share.Bytes `json:"cap,omitempty"`
}

// Code is the class of a refusal.
type Code string

// The classes of refusal.
const (
	CodeInvalid   Code = "invalid"
	CodeForbidden Code = "forbidden"
	CodeNotFound  Code = "not-found"
	CodeNoRoom    Code = "no-room"
	// CodeNoRequest answers an empty request from a container that is to run as it would without us.
	CodeNoRequest Code = "no-request"
	// CodeNotReady means that the daemon is still waiting for NVIDIA's driver.
	CodeNotReady Code = "not-ready"
	CodeInternal Code = "internal"
	// CodeQueued means that the request is in the queue. The caller keeps its place by sending it again at once.
	CodeQueued Code = "queued"
	// CodeTimedOut means that the request's wait is over.
	CodeTimedOut Code = "timed-out"
)

// Error is the daemon's refusal. Message names the cause and the fix.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Waiter is set with CodeQueued.
	Waiter *Waiter `json:"waiter,omitempty"`
	// Reason may be set with CodeNoRoom.
	Reason WaitReason `json:"reason,omitempty"`
}

func (e *Error) Error() string {
	return e.Message
}
