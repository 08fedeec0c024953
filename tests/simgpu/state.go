package simgpu

// #include "timeline.h"
import "C"

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

func load32(p *C.uint32_t) uint32     { return atomic.LoadUint32((*uint32)(p)) }
func store32(p *C.uint32_t, v uint32) { atomic.StoreUint32((*uint32)(p), v) }
func load64(p *C.uint64_t) uint64     { return atomic.LoadUint64((*uint64)(p)) }
func store64(p *C.uint64_t, v uint64) { atomic.StoreUint64((*uint64)(p), v) }

func storeBool(p *C.uint32_t, v bool) {
	if v {
		store32(p, 1)
	} else {
		store32(p, 0)
	}
}

func bytesOf[T any](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

// setText fills a C array with a string, which must be shorter than it.
func setText[T any](array *T, text string) {
	room := bytesOf(array)
	clear(room[copy(room, text):])
}

// uuid is the same for the same seed, as a card's is from one boot to the next.
func uuid(prefix string, seed ...any) string {
	h := sha256.Sum256(fmt.Appendln(nil, seed...))
	return fmt.Sprintf("%s-%x-%x-%x-%x-%x", prefix, h[:4], h[4:6], h[6:8], h[8:10], h[10:16])
}

func sparseFile(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", name, err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err := file.Truncate(size); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

// backingSize is the size of the file behind device memory that processes share.
const backingSize = 1 << 62

func (n *Node) mapState() (err error) {
	if n.stateFile, err = sparseFile("simgpu-state", C.sizeof_struct_state); err != nil {
		return err
	}
	if n.backing, err = sparseFile("simgpu-memory", backingSize); err != nil {
		return err
	}
	mapping, err := unix.Mmap(int(n.stateFile.Fd()), 0, C.sizeof_struct_state,
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the simulator's state: %w", err)
	}
	n.state = (*C.struct_state)(unsafe.Pointer(&mapping[0]))

	var namespace unix.Stat_t
	if err := unix.Stat("/proc/self/ns/pid", &namespace); err != nil {
		return fmt.Errorf("find this pid namespace: %w", err)
	}
	n.state.pid_namespace = C.uint64_t(namespace.Ino)
	storeBool(&n.state.instant, n.config.Instant)
	storeBool(&n.state.cgroup_limits, n.config.CgroupLimits)
	C.timeline_start(n.state)
	return nil
}

func (n *Node) addCards(models []model) {
	for index, m := range models {
		c := &card{
			model: m, index: index, minor: index, shared: &n.state.cards[index],
			uuid: uuid("GPU", m.name, index), granted: map[int]uint64{}, limits: map[uint64]limit{},
			finished: map[int]Work{},
		}
		if n.config.Shuffled {
			c.minor = len(models) - 1 - index
		}
		c.describe()
		n.cards = append(n.cards, c)
	}
	n.state.card_count = C.uint32_t(len(models))

	fastestFirst := slices.Clone(n.cards)
	slices.SortStableFunc(fastestFirst, func(a, b *card) int {
		return cmp.Or(cmp.Compare(b.ccMajor, a.ccMajor), cmp.Compare(b.sms, a.sms))
	})
	for rank, c := range fastestFirst {
		if n.config.Shuffled {
			rank = c.minor
		}
		c.shared.rank = C.uint32_t(rank)
	}
}

// describe writes what never changes about the card.
func (c *card) describe() {
	s := c.shared
	setText(&s.name, c.name)
	setText(&s.uuid, c.uuid)
	s.total, s.reserved = C.uint64_t(c.total*MiB), C.uint64_t(c.reserved*MiB)
	s.minor, s.bus = C.uint32_t(c.minor), C.uint32_t(0x17+8*c.index)
	s.pci_device, s.sms = C.uint32_t(c.pciDevice), C.uint32_t(c.sms)
	s.cc_major, s.cc_minor = C.uint32_t(c.ccMajor), C.uint32_t(c.ccMinor)
	s.architecture, s.brand = C.uint32_t(c.arch), C.uint32_t(c.brand)
	storeBool(&s.mig_mode, c.startsWithMIG)
	storeBool(&s.mig_pending, c.startsWithMIG)
	s.profile_count = C.uint32_t(len(c.profiles))
	for i, p := range c.profiles {
		s.profiles[i] = C.struct_profile{
			kind: C.uint32_t(p.kind), id: C.uint32_t(p.id), slices: C.uint32_t(p.slices),
			size: C.uint32_t(p.size), count: C.uint32_t(p.count), sms: C.uint32_t(p.sms),
			memory: C.uint64_t(p.mb) * MiB,
		}
		setText(&s.profiles[i].name, p.name)
		for _, start := range p.starts {
			s.profiles[i].starts |= 1 << start
		}
	}
}
