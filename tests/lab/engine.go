package lab

import (
	"cmp"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
)

// Request holds the keys of a request, such as "memory", and their values.
type Request map[string]string

// Keys reads a request such as "memory=1Gi memory-limit=12Gi".
func Keys(keys string) Request {
	r := Request{}
	for pair := range strings.FieldsSeq(keys) {
		key, value, _ := strings.Cut(pair, "=")
		r[key] = value
	}
	return r
}

// Annotations returns the request as KEY=VALUE annotations.
func (r Request) Annotations() []string {
	return r.spell(func(key string) string { return "gpu-shared.io/" + key })
}

// Variables returns the request as KEY=VALUE variables.
func (r Request) Variables() []string {
	return r.spell(func(key string) string {
		return "GPU_SHARED_" + strings.ToUpper(strings.ReplaceAll(key, "-", "_"))
	})
}

// Flags returns the request as the flags of `gpu-shared exec`.
func (r Request) Flags() []string {
	return r.spell(func(key string) string { return "--" + key })
}

func (r Request) spell(name func(key string) string) []string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(r)) {
		pairs = append(pairs, name(key)+"="+r[key])
	}
	return pairs
}

// Container describes a container. Its zero value runs the probe, and asks for nothing.
type Container struct {
	Name     string
	Request  Request // as annotations, or as variables where the engine has none
	Image    *Image  // NewImage by default
	Args     []string
	Env      []string
	Mounts   map[string]string // read-only: the host's path, by the path inside
	ReadOnly bool              // its root
	Flags    []string          // more, for the engine's `run`
}

// Engine runs containers through gpu-shared.
type Engine interface {
	// Run returns a command that runs the container on the command's own stdin, stdout and
	// stderr, ends with its status, and removes it.
	Run(c Container) *exec.Cmd
	// Exec returns a command that runs another process in the container of that name.
	Exec(name string, args ...string) *exec.Cmd
}

// Engines names the real engines that Node.Engine can start.
var Engines = []string{"docker-20.10", "docker-26", "containerd-1.6", "containerd-1.7", "containerd-2"}

// Engine starts one of Engines, or returns the bare wrapper for "runc".
func (n *Node) Engine(name string) Engine {
	n.t.Helper()
	switch kind, version, _ := strings.Cut(name, "-"); kind {
	case "docker":
		return n.Docker(version)
	case "containerd":
		return n.Containerd(version)
	case "runc":
		return n.Runc()
	}
	n.t.Fatalf("no engine is named %q", name)
	return nil
}

// complete fills in a container's defaults.
func (n *Node) complete(c Container) Container {
	n.t.Helper()
	c.Name = cmp.Or(c.Name, uniqueName("c"))
	if c.Image == nil {
		c.Image = n.defaultImage()
	}
	if c.Args == nil {
		c.Args = []string{ProbePath}
	}
	return c
}

// imageStore loads each image into an engine once.
type imageStore struct {
	mu     sync.Mutex
	loaded []*Image // guarded by mu
}

func (s *imageStore) need(t TB, image *Image, load func(archive string) *exec.Cmd) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.loaded, image) {
		Output(t, load(image.archive()))
		s.loaded = append(s.loaded, image)
	}
}

// each returns flag before each of values.
func each(flag string, values []string) []string {
	var args []string
	for _, value := range values {
		args = append(args, flag, value)
	}
	return args
}
