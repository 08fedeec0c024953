// Package intercept tests the C libraries, on the simulated driver and on real ones.
//
// Most tests make a share's folder themselves, with no limiter behind it. Then every figure is
// exact, and a test can play the limiter's part at the moment it chooses.
package intercept

// #cgo CFLAGS: -I../../cuda-intercept
// #include "page.h"
import "C"

import (
	"encoding/hex"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
)

const (
	maxSlots    = C.PAGE_SLOTS
	stampShift  = C.PAGE_STAMP_SHIFT
	unseenUnit  = C.PAGE_UNSEEN_UNIT
	pageVersion = C.PAGE_VERSION
)

// GPU is one entry of a limits page. Sizes are in bytes.
type GPU struct {
	UUID             string
	Cap, ContextCost uint64
}

// Share is a tenant's folder.
type Share struct {
	Dir    string
	t      lab.TB
	limits *C.struct_limits_page
	usage  *C.struct_usage_page
}

// NewShare makes a folder that puts the libraries in ours in front of those in driver.
func NewShare(t lab.TB, ours, driver string, gpus ...GPU) *Share {
	t.Helper()
	s := &Share{Dir: lab.TempDir(t), t: t}
	lab.Check(t, os.Mkdir(s.path("driver"), 0o755))
	for _, name := range []string{"libcuda.so", "libnvidia-ml.so"} {
		lab.Check(t, os.Symlink(filepath.Join(ours, name+".1"), s.path(name)))
		lab.Check(t, os.Symlink(filepath.Join(ours, name+".1"), s.path(name+".1")))
		lab.Check(t, os.Symlink(filepath.Join(driver, name+".1"), s.path("driver", name)))
	}

	s.limits = (*C.struct_limits_page)(s.mapFile("limits", 0o644, C.sizeof_struct_limits_page+len(gpus)*maxSlots*8))
	s.limits.magic, s.limits.version = C.PAGE_LIMITS_MAGIC, pageVersion
	s.limits.gpu_count = C.uint32_t(len(gpus))
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&s.limits.share_id)), len(s.limits.share_id)), "test-share")
	for i, gpu := range gpus {
		entry := &s.limits.gpus[i]
		_, err := hex.Decode((*[16]byte)(unsafe.Pointer(&entry.uuid))[:], []byte(strings.ReplaceAll(gpu.UUID[3:], "-", "")))
		lab.Check(t, err)
		entry.cap, entry.context_cost = C.uint64_t(gpu.Cap), C.uint64_t(gpu.ContextCost)
	}

	s.usage = (*C.struct_usage_page)(s.mapFile("usage", 0o666, C.sizeof_struct_usage_page+maxSlots*s.slotSize()))
	s.usage.magic, s.usage.version = C.PAGE_USAGE_MAGIC, pageVersion
	return s
}

// Command returns a command that runs in the share.
func (s *Share) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+s.Dir)
	return cmd
}

func (s *Share) path(elem ...string) string {
	return filepath.Join(s.Dir, filepath.Join(elem...))
}

func (s *Share) mapFile(name string, mode os.FileMode, size int) unsafe.Pointer {
	s.t.Helper()
	file, err := os.Create(s.path(name))
	lab.Check(s.t, err)
	defer file.Close()
	lab.Check(s.t, file.Chmod(mode))
	lab.Check(s.t, file.Truncate(int64(size)))
	data, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	lab.Check(s.t, err)
	s.t.Cleanup(func() { _ = unix.Munmap(data) })
	return unsafe.Pointer(&data[0])
}

func word(field *C.uint64_t) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(field)) }

// limit is the words that the limiter writes for a GPU.
type limit struct{ cap, strays, returning, contextCost, samples *atomic.Uint64 }

func (s *Share) limit(gpu int) limit {
	g := &s.limits.gpus[gpu]
	return limit{word(&g.cap), word(&g.strays), word(&g.returning), word(&g.context_cost), word(&g.samples)}
}

func (s *Share) measured(gpu, slot int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Add(unsafe.Pointer(s.limits), C.sizeof_struct_limits_page+(gpu*maxSlots+slot)*8))
}

func (s *Share) refusals() uint64 { return word(&s.usage.refusals).Load() }

func (s *Share) slotSize() int {
	return C.sizeof_struct_usage_slot + int(s.limits.gpu_count)*C.sizeof_struct_usage_account
}

func (s *Share) slotOffset(slot int) int { return C.sizeof_struct_usage_page + slot*s.slotSize() }

// account is what a slot says of one GPU.
type account struct {
	slot, pid                             int
	tracked, managed, unseen, stamp, busy uint64
}

// accounts reads the slots that bear a pid, be it alive or not.
func (s *Share) accounts(gpu int) (all []account) {
	for i := range int(atomic.LoadUint32((*uint32)(&s.usage.slots_used))) {
		slot := unsafe.Add(unsafe.Pointer(s.usage), s.slotOffset(i))
		pid := atomic.LoadUint32((*uint32)(&(*C.struct_usage_slot)(slot).pid))
		if pid == 0 {
			continue
		}
		a := (*C.struct_usage_account)(unsafe.Add(slot, C.sizeof_struct_usage_slot+gpu*C.sizeof_struct_usage_account))
		figure := word(&a.estimate).Load()
		if measured := s.measured(gpu, i).Load(); measured>>stampShift == figure>>stampShift {
			figure = measured
		}
		released := word(&a.released).Load()
		all = append(all, account{
			slot: i, pid: int(pid), tracked: word(&a.reserved).Load() - released, managed: word(&a.managed).Load(),
			unseen: figure % (1 << stampShift) * unseenUnit, stamp: figure >> stampShift, busy: word(&a.busy).Load(),
		})
	}
	return all
}
