// Package simgpu runs a node of simulated NVIDIA cards: a driver root whose libcuda.so.1 and
// libnvidia-ml.so.1 share one state among all the processes that load them, in containers too.
//
// A Node plays the kernel module. It notices deaths, decides who gets memory and makes partitions.
// The libraries do the rest by themselves, in the shared mapping that state.h lays out.
package simgpu

// #include "state.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// Config is what is fixed for a node's life. Only Models is required.
type Config struct {
	// Models lists the cards in NVML's order, such as "t4,a100+mig,h100+sms=188+mib=196608".
	Models string
	// Instant makes allocations and launches cost next to nothing, and kernels take no time.
	Instant bool
	// Shuffled makes CUDA's ordinals and the device minors run against NVML's indexes.
	Shuffled bool
	// CgroupLimits gives NVML the calls that set and get a cgroup's memory limit.
	CgroupLimits bool
	// Without names exported symbols that this driver lacks.
	Without []string
	// NvidiaSMI is the path of a real nvidia-smi to copy into the driver root.
	NvidiaSMI string
	// Vulkan is the folder of the tool "vulkan". With it, the node has a driver for that too.
	Vulkan string
	// LibDir holds the built libraries. The default is the nearest build/simgpu at or above the
	// working directory.
	LibDir string
}

// Node is a running simulated node. Its methods may be called from any goroutine.
type Node struct {
	config             Config
	root               string
	stateFile, backing *os.File
	listener           *net.UnixListener
	done               chan struct{}
	workers            sync.WaitGroup

	mu        sync.Mutex // guards all below, and the server's writes to state
	state     *C.struct_state
	closed    bool
	version   string
	knobs     Knobs
	cards     []*card
	peers     map[*process]bool
	exports   map[uint64]*export // by the inode of their pipe
	lanes     [C.MAX_LANES]*account
	serial    uint64
	procMount bool
}

// Start makes a driver root in a new temporary folder and serves it until Close.
func Start(config Config) (*Node, error) {
	models, err := parseModels(config.Models)
	if err != nil {
		return nil, err
	}
	if config.LibDir == "" {
		if config.LibDir, err = findLibDir(); err != nil {
			return nil, err
		}
	}
	n := &Node{
		config: config, done: make(chan struct{}),
		peers: map[*process]bool{}, exports: map[uint64]*export{},
	}
	if err := n.mapState(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	n.addCards(models)
	n.knobs = defaultKnobs(models, config.Instant)
	n.publishKnobs()
	if err := n.makeRoot(); err != nil {
		return nil, errors.Join(fmt.Errorf("make the driver root: %w", err), n.Close())
	}
	n.workers.Go(n.accept)
	n.workers.Go(n.sampleUtilization)
	return n, nil
}

// Root is the driver root, which holds the device nodes too.
func (n *Node) Root() string { return n.root }

// LibraryDir is the folder of the driver root that holds libcuda.so.1 and libnvidia-ml.so.1.
func (n *Node) LibraryDir() string { return filepath.Join(n.root, "usr/lib64") }

// Env returns the variables to append to a command's environment so that it uses this node.
func (n *Node) Env() []string {
	before := func(name, dir string) string {
		if rest := os.Getenv(name); rest != "" {
			dir += ":" + rest
		}
		return name + "=" + dir
	}
	env := []string{"GPU_SHARED_DRIVER_ROOT=" + n.root, before("LD_LIBRARY_PATH", n.LibraryDir())}
	if n.config.NvidiaSMI != "" {
		env = append(env, before("PATH", filepath.Join(n.root, "usr/bin")))
	}
	if n.config.Vulkan != "" {
		env = append(env, "VK_ADD_DRIVER_FILES="+filepath.Join(n.root, vulkanManifest), "SIMGPU_SOFTWARE_DRIVER="+n.config.Vulkan+"/lib/libvulkan_lvp.so")
	}
	return env
}

// Close removes the driver root. Processes that still use the node find its cards lost.
func (n *Node) Close() error {
	n.mu.Lock()
	if n.closed {
		n.mu.Unlock()
		return nil
	}
	n.closed = true
	close(n.done)
	for _, c := range n.cards {
		store32(&c.shared.health, C.LOST)
	}
	var errs []error
	if n.listener != nil {
		errs = append(errs, n.listener.Close())
	}
	for p := range n.peers {
		_ = p.conn.CloseRead()
	}
	for _, e := range n.exports {
		_ = e.pipe.Close()
	}
	if n.procMount {
		errs = append(errs, unix.Unmount(procDriver, unix.MNT_DETACH))
	}
	n.mu.Unlock()
	n.workers.Wait()

	if n.state != nil {
		errs = append(errs, unix.Munmap(bytesOf(n.state)))
	}
	for _, file := range []*os.File{n.stateFile, n.backing} {
		if file != nil {
			errs = append(errs, file.Close())
		}
	}
	return errors.Join(append(errs, os.RemoveAll(n.root))...)
}

// locked runs f under the node's lock, unless the node is closed and its state is gone.
func (n *Node) locked(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.closed {
		f()
	}
}

// onCard is locked for a call that names a card by its NVML index and may fail.
func (n *Node) onCard(index int, f func(*card) error) error {
	err := os.ErrClosed
	n.locked(func() {
		if index < 0 || index >= len(n.cards) {
			err = fmt.Errorf("there is no card %d among the node's %d", index, len(n.cards))
			return
		}
		n.settle()
		err = f(n.cards[index])
	})
	return err
}
