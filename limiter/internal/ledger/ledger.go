// Package ledger keeps the node's shares on disk, a file to each, so that harm
// to one record reaches no other.
package ledger

import (
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Version changes only when an older daemon would misread a record. A new field
// whose absence means "as before" needs no change.
const Version = 1

// Record is all that must be known of a share after a restart.
type Record struct {
	Version int         `json:"version"`
	Share   share.Share `json:"share"`
	// Boot is the boot to which the record's pids and cgroups belong.
	Boot string `json:"boot"`
	// UID and Caller asked for the share. An exec's tenant is Caller's descendants.
	UID    int     `json:"uid"`
	Caller proc.ID `json:"caller"`
	// Detached, NoLibrary and Restarts are as in client.Ask.
	Detached  bool `json:"detached,omitempty"`
	NoLibrary bool `json:"bare,omitempty"`
	Restarts  bool `json:"restarts,omitempty"`
	// WholeCards means isolation=none. NoLibrary is then set too.
	WholeCards bool `json:"wholeCards,omitempty"`
	// UserID is the uid of the share's user, if that is a login and not root.
	UserID int `json:"userID,omitempty"`
	// InPod means that Kubernetes runs the tenant.
	InPod bool `json:"inPod,omitempty"`
	// Lends means that the tenant's library can wait for memory, so that its idle guarantee may be lent.
	Lends bool `json:"lends,omitempty"`
	// TimedOut means that it has reached its time limit, and is being stopped.
	TimedOut bool `json:"timedOut,omitempty"`
	// Command, Image and Waited are for the history.
	Command string        `json:"command,omitempty"`
	Image   string        `json:"image,omitempty"`
	Waited  time.Duration `json:"waited,omitempty"`
	// Bindings are the containers that draw on the share.
	Bindings []Binding `json:"bindings,omitempty"`
	// Checkpoint is set from the start of a park to the end of the wake.
	Checkpoint Checkpoint           `json:"away,omitzero"`
	Totals     client.ParkingTotals `json:"parkingTotals,omitzero"`
	// Booked is summed up to the share's last change.
	Booked Booked `json:"booked,omitzero"`
}

// Booked is what a share has booked from its creation until some time.
type Booked struct {
	Until time.Time `json:"until"`
	// ByteSeconds is the sum of each cap times how long it was booked.
	ByteSeconds float64     `json:"byteSeconds"`
	LargestCap  share.Bytes `json:"largestCap"`
	// ByCard is ByteSeconds for each of the share's GPUs.
	ByCard []float64 `json:"byCard,omitempty"`
}

// BookedUntil gives Booked with the time since the last change counted in.
func (r Record) BookedUntil(now time.Time) Booked {
	sum := r.Booked
	var seconds float64
	if sum.Until.IsZero() {
		seconds = now.Sub(r.Share.Created).Seconds() - r.ParkingTotals(now).ParkedSeconds
	} else if !r.OffCards() {
		seconds = now.Sub(sum.Until).Seconds()
	}
	if sum.ByCard = slices.Clone(sum.ByCard); len(sum.ByCard) != len(r.Share.GPUs) { // a record may have only the sum
		sum.ByCard = slices.Repeat([]float64{sum.ByteSeconds / float64(len(r.Share.GPUs))}, len(r.Share.GPUs))
	}
	for i, g := range r.Share.GPUs {
		sum.ByCard[i] += max(seconds, 0) * float64(g.Cap)
		sum.ByteSeconds += max(seconds, 0) * float64(g.Cap)
		sum.LargestCap = max(sum.LargestCap, g.Cap)
	}
	sum.Until = now
	return sum
}

// Checkpoint is a tenant's stay in host memory.
type Checkpoint struct {
	// State is parking, parked or waking. It stays as it was if the tenant ends meanwhile.
	State client.State `json:"state"`
	// Since is when it was parked.
	Since time.Time `json:"since,omitzero"`
	// Images never changes; a change makes a new slice.
	Images []Image `json:"images,omitempty"`
}

// Image is what one process held on one card.
type Image struct {
	Process proc.ID     `json:"process"`
	GPU     string      `json:"gpu"`
	Size    share.Bytes `json:"size"`
}

// Size gives the sum of the images from one card, or from all if uuid is empty.
func (a Checkpoint) Size(uuid string) (sum share.Bytes) {
	for _, image := range a.Images {
		if uuid == "" || image.GPU == uuid {
			sum += image.Size
		}
	}
	return sum
}

// OffCards reports whether the share books nothing on its cards.
func (r Record) OffCards() bool {
	return r.Checkpoint.State == client.StateParked
}

// ParkingTotals gives Totals with the present stay counted up to a time.
func (r Record) ParkingTotals(now time.Time) client.ParkingTotals {
	if !r.Checkpoint.Since.IsZero() {
		r.Totals.ParkedSeconds += max(now.Sub(r.Checkpoint.Since), 0).Seconds()
	}
	return r.Totals
}

// Ran gives how much of its time limit the share has used. Time in host memory does not count.
func (r Record) Ran(now time.Time) time.Duration {
	return now.Sub(r.Share.Created) - time.Duration(r.ParkingTotals(now).ParkedSeconds*float64(time.Second))
}

// Ends gives when the share reaches its time limit, or zero if it has none or may be parked.
func (r Record) Ends() time.Time {
	if r.Share.TimeLimitSeconds == 0 || r.Share.ParkAfterSeconds != 0 {
		return time.Time{}
	}
	return r.Share.Created.Add(r.Share.TimeLimit())
}

// Binding is a container that draws on a share.
type Binding struct {
	Container string      `json:"container,omitempty"`
	Init      proc.ID     `json:"init"`
	Cgroup    proc.Cgroup `json:"cgroup"`
	// Mounts is the inode of a rootless container's mount namespace. It stands for Cgroup, which such a container may lack.
	Mounts uint64 `json:"mounts,omitempty"`
	// TerminationLog is as in client.Binding.
	TerminationLog string `json:"terminationLog,omitempty"`
	// Limited is the cgroup v2 that the driver itself holds to the caps, if any.
	Limited proc.Cgroup `json:"limited,omitzero"`
}

// LastsUntilReleased reports whether the share goes on whatever its processes do.
func (r Record) LastsUntilReleased() bool {
	return r.Share.Owner.Kind == share.KindAllotment || r.Share.Owner.Kind == share.KindClaim
}

// SharedByPod reports whether several containers may draw on the share.
func (r Record) SharedByPod() bool {
	return r.LastsUntilReleased() || r.Share.Owner.Kind == share.KindPod
}

// Clone gives a copy that shares no memory with r.
func (r Record) Clone() Record {
	r.Share.GPUs = slices.Clone(r.Share.GPUs)
	r.Bindings = slices.Clone(r.Bindings)
	return r
}

// NewID gives an id that no share has had.
func NewID() share.ID {
	var id [6]byte
	_, _ = rand.Read(id[:]) // never fails
	return share.ID(hex.EncodeToString(id[:]))
}

// Ledger is a folder of records. One process at a time may use it.
type Ledger struct {
	dir string
}

// Open makes the folder if it is missing.
func Open(dir string) (*Ledger, error) {
	return &Ledger{dir}, os.MkdirAll(dir, 0o700)
}

func (l *Ledger) path(id share.ID) string {
	return filepath.Join(l.dir, string(id)+".json")
}

// Put writes a record whole, or leaves the old one as it was.
func (l *Ledger) Put(r Record) error {
	r.Version = Version
	return l.write(l.path(r.Share.ID), r)
}

func (l *Ledger) write(path string, record any) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(l.dir)); err != nil {
		return fmt.Errorf("writing the ledger: %w; check that %s has room", err, l.dir)
	}
	return nil
}

// Remove takes a record away, if it is there.
func (l *Ledger) Remove(id share.ID) error {
	return remove(l.path(id))
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Damaged reports whether Load has ever set the share's record aside.
func (l *Ledger) Damaged(id share.ID) bool {
	_, err := os.Stat(l.path(id) + tornSuffix)
	return err == nil
}

const tornSuffix = ".torn"

// Load reads every record. One that is damaged is renamed to end in ".torn",
// and comes back among torn. One from a later release is an error, since going
// on without it would book its memory twice.
func (l *Ledger) Load() (records []Record, torn []string, err error) {
	entries, err := os.ReadDir(l.dir)
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range entries {
		path := filepath.Join(l.dir, entry.Name())
		if strings.HasPrefix(entry.Name(), ".") {
			_ = os.Remove(path) // a write that a crash cut short; it is never read
			continue
		}
		if filepath.Ext(path) != ".json" {
			continue
		}
		data, err := os.ReadFile(path)
		var r Record
		err = errors.Join(err, json.Unmarshal(data, &r))
		switch gpus := len(r.Share.GPUs); {
		case r.Version > Version:
			return nil, nil, fmt.Errorf("%s is of format %d, and this release knows %d; run the release that wrote it until its shares have ended",
				path, r.Version, Version)
		case err != nil || r.Version < 1 || l.path(r.Share.ID) != path || gpus == 0 || gpus > share.MaxGPUs:
			if os.Rename(path, path+tornSuffix) == nil {
				path += tornSuffix
			}
			torn = append(torn, path)
		default:
			records = append(records, r)
		}
	}
	return records, torn, nil
}
