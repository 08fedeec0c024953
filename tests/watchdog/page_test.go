package watchdog

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestTenantThatRuinsItsUsagePageHarmsNobodyElse(t *testing.T) {
	t.Parallel()
	inside := func(script string) func(*testing.T, *lab.Node, container) {
		return func(t *testing.T, _ *lab.Node, c container) {
			lab.Output(t, c.runc.Exec(c.name, "sh", "-ec", script, "/.gpu-shared/usage"))
		}
	}
	// busybox takes no such locks, and the file outside is the same one.
	outside := func(lock func(*testing.T, *lab.Node, int) error) func(*testing.T, *lab.Node, container) {
		return func(t *testing.T, node *lab.Node, c container) {
			page, err := os.OpenFile(filepath.Join(node.StateDir(), "shares", string(shareOf(t, node, c.name).ID), "usage"), os.O_RDWR, 0)
			lab.Check(t, err)
			t.Cleanup(func() { page.Close() })
			lab.Check(t, lock(t, node, int(page.Fd())))
		}
	}
	for name, ruin := range map[string]func(*testing.T, *lab.Node, container){
		"noise":    inside(`dd if=/dev/urandom of=$0 bs=4096 count=96 conv=notrunc`),
		"all ones": inside(`tr '\0' '\377' </dev/zero | dd of=$0 bs=4096 count=96 conv=notrunc iflag=fullblock`),
		"truncate": inside(`: >$0`),
		"sparse":   inside(`truncate -s 100G $0`),
		"grow":     inside(`if dd if=/dev/zero of=$0 bs=1M count=16; then exit 1; fi`),
		"lock": outside(func(_ *testing.T, _ *lab.Node, fd int) error {
			if err := unix.Flock(fd, unix.LOCK_EX); err != nil {
				return err
			}
			return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
		}),
		"lease": outside(func(_ *testing.T, node *lab.Node, fd int) error {
			node.KillDaemon()
			_, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_WRLCK)
			node.StartDaemon()
			return err
		}),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "rtx2080ti")
			runc := node.Runc()
			hostile, neighbour := run(t, runc, "hostile", memory("2Gi")), run(t, runc, "neighbour", memory("8Gi"))
			neighbour.Context(0)
			rogue, pid := hostile.rogue()
			ruin(t, node, hostile)

			if used := shareOf(t, node, "hostile").Use[0].Memory; used < 156*MiB || used > 2*GiB+156*MiB {
				t.Errorf("it is said to use %v", used)
			}
			overrun(t, rogue, 2*GiB)
			checkFills(t, node, neighbour, 8*GiB)
			checkKills(t, node, pid)
			hostile.Close()
			neighbour.Close()
			node.AwaitEmpty()
			node.StopDaemon()
		})
	}
}
