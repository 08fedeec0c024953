package pages

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// storedPage gives a page that the daemon and the library of commit 95c7a4e wrote.
func storedPage(t *testing.T, tenant, name string) []byte {
	t.Helper()
	return releasedPage(t, filepath.Join("../95c7a4e", tenant, name))
}

// openStored opens a copy of a tenant's pages, and locks the first slot as its live process does.
func openStored(t *testing.T, tenant string) (p *Pages, dir string) {
	t.Helper()
	dir = t.TempDir()
	for _, name := range []string{LimitsFile, UsageFile} {
		if err := os.WriteFile(filepath.Join(dir, name), storedPage(t, tenant, name), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	usage, err := os.OpenFile(filepath.Join(dir, UsageFile), os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = usage.Close() })
	if err := unix.FcntlFlock(usage.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 128, Len: 1}); err != nil {
		t.Fatal(err)
	}
	p, err = Open(dir, 1)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p, dir
}

// Each tenant has one card, and one process with a context of 104Mi.
func TestPagesOfBorrowingAndParkingOpenWhole(t *testing.T) {
	const mi, gi = 1 << 20, 1 << 30
	measured := NewStamped(4, 104*mi)
	for tenant, want := range map[string]struct {
		cap, limit, lease share.Bytes
		leaseRenewed      int64
		account           Account
		refusals          uint64
		step              Step
		state             ProcessState
		activity          uint32
	}{
		"borrower": {
			cap: gi, limit: 8 * gi, lease: 3688 * mi, leaseRenewed: 0x6b36174d, refusals: 1, activity: 1,
			account: Account{PID: 1, Namespace: 0xf0000194, Reserved: 3 * gi, Estimate: measured},
		},
		"lender": {
			cap: 13 * gi, limit: 13 * gi, lease: 12248 * mi, leaseRenewed: 0x6b36174b, activity: 1,
			account: Account{PID: 232, Namespace: 0xf0000364, Reserved: 11*gi + 512*mi, Released: 11 * gi, Estimate: measured},
		},
		"parked": {
			cap: 4 * gi, leaseRenewed: 0x6b361749, step: Stay, state: Parked, activity: 2,
			account: Account{PID: 126, Namespace: 0xf0000364, Reserved: gi, Estimate: NewStamped(4, 512*mi)},
		},
	} {
		t.Run(tenant, func(t *testing.T) {
			p, dir := openStored(t, tenant)
			if got := new(Reader).Accounts(nil, p, 0); !slices.Equal(got, []Account{want.account}) {
				t.Errorf("the accounts are %+v, want %+v", got, want.account)
			}
			if got := p.Measured(0, 0); got != measured {
				t.Errorf("%v was measured under the stamp %d", got.Bytes(), got.Stamp())
			}
			if got := p.Lease(0); got != want.lease {
				t.Errorf("the lease is %v, want %v", got, want.lease)
			}
			if got := p.Refusals(); got != want.refusals {
				t.Errorf("%d refusals, want %d", got, want.refusals)
			}
			if got := p.Order().Step(); got != want.step {
				t.Errorf("the order is step %d, want %d", got, want.step)
			}
			reports, activity := p.Parking()
			if !slices.Equal(reports, []Report{{State: want.state}}) || activity != want.activity {
				t.Errorf("the reports are %+v with activity %d, want state %d with %d", reports, activity, want.state, want.activity)
			}

			// Only the library reads these, so today's code must write them where they already are.
			p.SetCap(0, want.cap, want.limit)
			p.SetContextCost(0, 104*mi)
			p.RenewLease(0, time.Unix(want.leaseRenewed, 0), false)
			p.SetThrottled(0, true, tenant == "borrower")
			if got, _ := os.ReadFile(filepath.Join(dir, LimitsFile)); !bytes.Equal(got, storedPage(t, tenant, LimitsFile)) {
				t.Error("writing the same limits again changed the page")
			}
		})
	}
}
