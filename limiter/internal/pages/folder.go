package pages

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// DefaultContextCost is what a new context reserves until its card has shown the real cost.
const DefaultContextCost = 512 * share.MiB

// Access says how a share's folder is guarded.
type Access struct {
	DirMode   os.FileMode
	UsageMode os.FileMode
	// UID owns the usage page.
	UID int
	// Visitor, if not 0, is a user who may enter the folder, as a rootless engine must to mount the pages.
	Visitor int
	// Confine puts the folder on a tmpfs just large enough, so that the tenant
	// cannot fill the host by growing its page. It needs root.
	Confine bool
	// Libraries is for a folder that is to hold copies of the intercept libraries too.
	Libraries bool
}

// Create makes a share's folder and its pages, or nothing.
func Create(dir string, s *share.Share, access Access) (p *Pages, err error) {
	limits, err := newLimits(s)
	if err != nil {
		return nil, err
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, Remove(dir))
		}
	}()
	// A process that touches a hole in a page when the disk is full dies of SIGBUS, so
	// the pages are written whole. On a tmpfs of their own nothing else can take their
	// room, and a slot that is never used costs no memory.
	usage := make([]byte, slotOffset(len(s.GPUs), maxSlots))
	*at[usagePage](usage, 0) = usagePage{magic: usageMagic, version: version}
	written := usage
	if access.Confine {
		written = usage[:sizeOf[usagePage]()]
		slack, flags := 256<<10, unix.MS_NOEXEC // for rounding to the largest page size
		if access.Libraries {
			slack, flags = 4<<20, 0
		}
		options := fmt.Sprintf("size=%d,nr_inodes=32,mode=700", len(limits)+len(usage)+slack)
		if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil && !access.Libraries {
			options += ",context=system_u:object_r:container_file_t:s0" // or else no container may open the pages
		}
		if err := unix.Mount("gpu-shared", dir, "tmpfs", uintptr(unix.MS_NOSUID|unix.MS_NODEV|flags), options); err != nil {
			return nil, fmt.Errorf("mounting a tmpfs on %s: %w", dir, err)
		}
	}
	limitsPath, usagePath := filepath.Join(dir, LimitsFile), filepath.Join(dir, UsageFile)
	// Only we may enter the folder until the last step, so nobody can put a link in a page's place.
	err = errors.Join(
		os.WriteFile(limitsPath, limits, 0o600),
		os.Chmod(limitsPath, 0o644),
		os.WriteFile(usagePath, written, 0o600),
		os.Truncate(usagePath, int64(len(usage))),
		os.Chmod(usagePath, access.UsageMode),
		os.Chown(usagePath, access.UID, -1),
		os.Chmod(dir, access.DirMode),
	)
	if err == nil && access.Visitor != 0 {
		err = letEnter(dir, access.Visitor)
	}
	if err != nil {
		return nil, err
	}
	return Open(dir, len(s.GPUs))
}

// letEnter writes the access control list u::rwx,u:UID:x,g::-,m::x,o::-, as linux/posix_acl_xattr.h lays it out.
func letEnter(dir string, uid int) error {
	const version, owner, user, group, mask, other, nobody = 2, 0x1, 0x2, 0x4, 0x10, 0x20, math.MaxUint32
	list, _ := binary.Append(nil, binary.LittleEndian, []uint32{ // it is plain data
		version, owner | 7<<16, nobody, user | 1<<16, uint32(uid), group, nobody, mask | 1<<16, nobody, other, nobody,
	})
	if err := unix.Setxattr(dir, "system.posix_acl_access", list, 0); err != nil {
		return fmt.Errorf("letting uid %d into %s, which takes access control lists: %w", uid, dir, err)
	}
	return nil
}

func newLimits(s *share.Share) ([]byte, error) {
	data := make([]byte, measuredOffset(len(s.GPUs), 0))
	page := at[limitsPage](data, 0)
	page.magic, page.version, page.gpuCount = limitsMagic, version, uint32(len(s.GPUs))
	copy(page.shareID[:len(page.shareID)-1], s.ID)
	if s.Auto {
		page.auto.Store(1)
	}
	for i, gpu := range s.GPUs {
		g := &page.gpus[i]
		uuid, err := hex.DecodeString(strings.ReplaceAll(strings.TrimPrefix(gpu.UUID, "GPU"), "-", ""))
		if err != nil || len(uuid) != len(g.uuid) {
			return nil, fmt.Errorf("NVML gave %q, which is not a GPU's UUID", gpu.UUID)
		}
		copy(g.uuid[:], uuid)
		g.cap.Store(uint64(gpu.Cap))
		if s.Auto || gpu.Limit != 0 {
			g.loanLimit.Store(uint64(s.Reach(i)))
		}
		g.contextCost.Store(uint64(DefaultContextCost))
	}
	return data, nil
}

// Remove takes a share's folder away. Processes that map its pages keep them.
func Remove(dir string) error {
	// Where this fails on a real mount, removing the folder says so.
	_ = unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	return os.RemoveAll(dir)
}
