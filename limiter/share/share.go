package share

import (
	"fmt"
	"slices"
	"time"
)

// ID names a share on its node.
type ID string

// Kind is the sort of thing that owns a share. It decides when the share ends.
type Kind string

// A share owned by a container or an exec ends when its processes have gone.
const (
	KindContainer Kind = "container"
	KindExec      Kind = "exec"
)

// Owner is what a share was granted to. ID and Name are a user's text.
type Owner struct {
	Kind Kind   `json:"kind"`
	ID   string `json:"id"`
	Name string `json:"name,omitempty"`
}

// String names the owner for a message, in a form that is safe to print.
func (o Owner) String() string {
	if o.Name != "" {
		return fmt.Sprintf("%s %.64q", o.Kind, o.Name)
	}
	return fmt.Sprintf("%s %.12q", o.Kind, o.ID)
}

// GPU is a share's part of one card.
type GPU struct {
	UUID string `json:"uuid"`
	Cap  Bytes  `json:"cap"`
}

// Share is what the node granted.
type Share struct {
	ID        ID        `json:"id"`
	Owner     Owner     `json:"owner"`
	GPUs      []GPU     `json:"gpus"`
	OnOverrun Overrun   `json:"onOverrun"`
	Created   time.Time `json:"created"`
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
