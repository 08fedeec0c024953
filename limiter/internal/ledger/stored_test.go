package ledger

import (
	"encoding/json"
	"os"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The daemon of commit 95c7a4e wrote these files while it had a lender, a parked tenant, a borrower
// and a request in the queue. Only the boot id was replaced.
func TestLedgerThatBorrowsParksAndQueuesOpensWhole(t *testing.T) {
	const stored = "testdata/95c7a4e/"
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS(stored)); err != nil {
		t.Fatal(err)
	}
	l, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	records, torn, err := l.Load()
	if err != nil || len(records) != 3 || len(torn) != 0 {
		t.Fatalf("got %+v, %v, %v", records, torn, err)
	}
	queued, err := LoadNotes[Queued](l, "b1")
	if err != nil || len(queued) != 1 {
		t.Fatalf("the queue is %+v, %v", queued, err)
	}

	lender, parked, borrower := records[0], records[1], records[2]
	if !lender.Lends {
		t.Errorf("the lender is %+v", lender)
	}
	if parked.Checkpoint.State != client.StateParked || parked.Checkpoint.Size("") != 1128*share.MiB {
		t.Errorf("the parked tenant is %+v", parked)
	}
	if gpu := borrower.Share.GPUs[0]; gpu.Cap != share.GiB || gpu.Limit != 8*share.GiB {
		t.Errorf("the borrower has %+v", gpu)
	}

	// A key that was not read is missing when the record is written again.
	for file, read := range map[string]any{
		"d71cfb215965.json":   lender,
		"e1d3a060cc23.json":   parked,
		"e413e493c8cb.json":   borrower,
		"03512841127e.queued": queued[0],
		"all.usage":           l.LoadUsage(),
	} {
		want, err := os.ReadFile(stored + file)
		if err != nil {
			t.Fatal(err)
		}
		if got, _ := json.Marshal(read); string(got) != string(want) {
			t.Errorf("%s was read as\n%s\nbut holds\n%s", file, got, want)
		}
	}
}
