package pages

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// releasedPage gives a page that the first release wrote. Each line of its file is an offset and
// the bytes there; all other bytes are zero.
func releasedPage(t *testing.T, name string) (page []byte) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata/v1", name+".txt"))
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(text)) {
		var offset int
		var data []byte
		if _, err := fmt.Sscanf(line, "%d %x", &offset, &data); err != nil {
			t.Fatal(err)
		}
		page = append(append(page, make([]byte, offset-len(page))...), data...)
	}
	return page
}

// The share has two cards. On the second, its one process has a context of 104Mi, has allocated
// 1Gi and 64Mi of managed memory, has freed another 256Mi, and was refused twice.
func TestReleasedPagesOpenWhole(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{LimitsFile, UsageFile} {
		if err := os.WriteFile(filepath.Join(dir, name), releasedPage(t, name), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	p, err := Open(dir, 2)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()

	for gpu, want := range [][3]share.Bytes{{}, {share.GiB, 64 * share.MiB, 104 * share.MiB}} {
		accounts := new(Reader).Accounts(nil, p, gpu)
		if len(accounts) != 1 || accounts[0].PID != 1 || accounts[0].Busy {
			t.Fatalf("GPU %d has the accounts %+v", gpu, accounts)
		}
		a := accounts[0]
		if got := [3]share.Bytes{a.Tracked(), a.Managed, p.Measured(gpu, a.Slot).Bytes()}; got != want {
			t.Errorf("on GPU %d the tracked, managed and unseen memory are %v, want %v", gpu, got, want)
		}
	}
	if got := p.Refusals(); got != 2 {
		t.Errorf("%d refusals, want 2", got)
	}

	// The released library reads the second card's cap at this offset.
	p.SetCap(1, 5*share.GiB, 0)
	want := releasedPage(t, LimitsFile)
	copy(want[272:], []byte{0, 0, 0, 0x40, 1, 0, 0, 0})
	if got, _ := os.ReadFile(filepath.Join(dir, LimitsFile)); !bytes.Equal(got, want) {
		t.Error("opening the limits page and setting a cap did not change just that cap")
	}
}
