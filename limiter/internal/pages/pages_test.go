package pages

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// checkLayout takes each C expression with our figure for it, and that of version 1, which running
// containers map. Both sides are held to that, so that neither can move a field, even together.
func checkLayout(t *testing.T, header string, figures map[string][2]uint64) {
	t.Helper()
	source := fmt.Sprintf("#include <stddef.h>\n#include %q\n", header)
	for expression, pair := range figures {
		if pair[0] != pair[1] {
			t.Errorf("%s is %d here, and %d in version 1", expression, pair[0], pair[1])
		}
		source += fmt.Sprintf("_Static_assert(%s == %dULL, %[1]q);\n", expression, pair[1])
	}
	compile := exec.Command("cc", "-fsyntax-only", "-I../../../cuda-intercept", "-xc", "-")
	compile.Stdin = strings.NewReader(source)
	if out, err := compile.CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}

func TestLayoutIsThatOfTheLibraryAndOfVersion1(t *testing.T) {
	at := func(kind, field string) string { return fmt.Sprintf("offsetof(struct %s, %s)", kind, field) }
	checkLayout(t, "page.h", map[string][2]uint64{
		"PAGE_LIMITS_MAGIC":               {limitsMagic, 0x53544d494c534755},
		"PAGE_USAGE_MAGIC":                {usageMagic, 0x4547415355534755},
		"PAGE_VERSION":                    {version, 1},
		"PAGE_MAX_GPUS":                   {share.MaxGPUs, 16},
		"PAGE_SLOTS":                      {maxSlots, 2048},
		"PAGE_STAMP_SHIFT":                {stampShift, 40},
		"PAGE_UNSEEN_UNIT":                {uint64(unseenUnit), 1024},
		at("limits_page", "version"):      {uint64(unsafe.Offsetof(limitsPage{}.version)), 8},
		at("limits_page", "gpu_count"):    {uint64(unsafe.Offsetof(limitsPage{}.gpuCount)), 12},
		at("limits_page", "share_id"):     {uint64(unsafe.Offsetof(limitsPage{}.shareID)), 16},
		at("limits_page", "gpus"):         {uint64(unsafe.Offsetof(limitsPage{}.gpus)), 128},
		at("limits_page", "measured"):     {uint64(sizeOf[limitsPage]()), 4096},
		at("limits_gpu", "cap"):           {uint64(unsafe.Offsetof(limitsGPU{}.cap)), 16},
		at("limits_gpu", "strays"):        {uint64(unsafe.Offsetof(limitsGPU{}.strays)), 24},
		at("limits_gpu", "returning"):     {uint64(unsafe.Offsetof(limitsGPU{}.returning)), 32},
		at("limits_gpu", "context_cost"):  {uint64(unsafe.Offsetof(limitsGPU{}.contextCost)), 40},
		at("limits_gpu", "samples"):       {uint64(unsafe.Offsetof(limitsGPU{}.samples)), 48},
		at("limits_gpu", "loan.limit"):    {uint64(unsafe.Offsetof(limitsGPU{}.loanLimit)), 56},
		at("limits_gpu", "loan.lease"):    {uint64(unsafe.Offsetof(limitsGPU{}.lease)), 64},
		at("limits_gpu", "loan.until"):    {uint64(unsafe.Offsetof(limitsGPU{}.leaseUntil)), 72},
		at("limits_gpu", "loan.rounds"):   {uint64(unsafe.Offsetof(limitsGPU{}.loanRounds)), 80},
		at("limits_gpu", "loan.trims"):    {uint64(unsafe.Offsetof(limitsGPU{}.trims)), 84},
		"sizeof(struct limits_gpu)":       {uint64(sizeOf[limitsGPU]()), 128},
		at("usage_page", "version"):       {uint64(unsafe.Offsetof(usagePage{}.version)), 8},
		at("usage_page", "slots_used"):    {uint64(unsafe.Offsetof(usagePage{}.slotsUsed)), 12},
		at("usage_page", "refusals"):      {uint64(unsafe.Offsetof(usagePage{}.refusals)), 16},
		"sizeof(struct usage_page)":       {uint64(sizeOf[usagePage]()), 128},
		at("usage_slot", "pid"):           {uint64(unsafe.Offsetof(usageSlot{}.pid)), 0},
		at("usage_slot", "pid_namespace"): {uint64(unsafe.Offsetof(usageSlot{}.namespace)), 8},
		at("usage_slot", "accounts"):      {uint64(sizeOf[usageSlot]()), 64},
		at("usage_account", "reserved"):   {uint64(unsafe.Offsetof(usageAccount{}.reserved)), 0},
		at("usage_account", "released"):   {uint64(unsafe.Offsetof(usageAccount{}.released)), 8},
		at("usage_account", "managed"):    {uint64(unsafe.Offsetof(usageAccount{}.managed)), 16},
		at("usage_account", "estimate"):   {uint64(unsafe.Offsetof(usageAccount{}.estimate)), 24},
		at("usage_account", "busy"):       {uint64(unsafe.Offsetof(usageAccount{}.busy)), 32},
		at("usage_account", "claim"):      {uint64(unsafe.Offsetof(usageAccount{}.claim)), 48},
		at("usage_account", "want"):       {uint64(unsafe.Offsetof(usageAccount{}.want)), 56},
		at("usage_account", "trimmed"):    {uint64(unsafe.Offsetof(usageAccount{}.trimmed)), 64},
		"TRIMMED":                         {trimmed, 1 << 32},
		"sizeof(struct usage_account)":    {uint64(sizeOf[usageAccount]()), 128},
	})
}

// A process takes and frees memory while NVML reads it at a random moment.
func TestUnseenIsExactWhenStillAndNeverInventedWhenNot(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	const truth, old = 300, 200
	for range 20000 {
		base := -uint64(random.IntN(2000)) // the counters wrap
		a, held := Account{Reserved: base + 1000, Released: base}, share.Bytes(1000)
		type moment struct {
			Account
			nvml share.Bytes
		}
		history := []moment{{a, held + truth}}
		step := func(change func()) { change(); history = append(history, moment{a, held + truth}) }
		for range 4 {
			n := share.Bytes(1 + random.IntN(200))
			if random.IntN(2) == 0 {
				step(func() { a.Busy, a.Reserved = true, a.Reserved+uint64(n) })
				step(func() { held += n })
				step(func() { a.Busy = false })
			} else {
				step(func() { a.Busy = true })
				step(func() { held -= n })
				step(func() { a.Busy, a.Released = false, a.Released+uint64(n) })
			}
		}
		first := random.IntN(len(history))
		sampled := first + random.IntN(len(history)-first)
		before, after := history[first].Account, history[sampled+random.IntN(len(history)-sampled)].Account
		got := Unseen(before, after, history[sampled].nvml, old)
		if got > truth || got < old || Still(before, after) && got != truth {
			t.Fatalf("from %+v to %+v with %d in NVML, unseen is %d; the truth is %d", before, after, history[sampled].nvml, got, truth)
		}
	}
}

func create(t testing.TB) (p *Pages, dir string) {
	t.Helper()
	dir = filepath.Join(t.TempDir(), "share")
	uuid := "GPU-" + strings.Repeat("0", 31)
	p, err := Create(dir, &share.Share{GPUs: []share.GPU{{UUID: uuid + "1"}, {UUID: uuid + "2"}}}, Access{DirMode: 0o700, UsageMode: 0o600, UID: -1})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p, dir
}

func usageWith(slot int) []byte {
	page := make([]byte, slotOffset(2, slot+1))
	at[usagePage](page, 0).slotsUsed = uint32(slot + 1)
	at[usageSlot](page, slotOffset(2, slot)).pid = 77
	at[usageAccount](page, len(page)-sizeOf[usageAccount]()).reserved = 4096
	return page
}

func TestLastSlotIsRead(t *testing.T) {
	p, dir := create(t)
	if err := os.WriteFile(filepath.Join(dir, UsageFile), usageWith(maxSlots-1), 0); err != nil {
		t.Fatal(err)
	}
	want := Account{Slot: maxSlots - 1, PID: 77, Reserved: 4096}
	if got := new(Reader).Accounts(nil, p, 1); len(got) != 1 || got[0] != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func FuzzUsagePage(f *testing.F) {
	f.Add([]byte{}, uint32(0))
	f.Add(usageWith(0), uint32(0))
	f.Add(usageWith(20)[:4000], uint32(1<<31))
	f.Add([]byte(strings.Repeat("\xff", 1000)), uint32(1<<20))
	p, dir := create(f)
	path := filepath.Join(dir, UsageFile)
	var reader Reader
	f.Fuzz(func(t *testing.T, page []byte, growth uint32) {
		if os.WriteFile(path, page, 0) != nil || os.Truncate(path, int64(len(page))+int64(growth)) != nil {
			t.Fatal("cannot write the page")
		}
		last := -1
		for _, a := range reader.Accounts(nil, p, 1) {
			unseen := Unseen(a, a, share.GiB, a.Estimate.Bytes())
			if a.Slot <= last || a.Slot >= maxSlots || a.Tracked() < 0 || a.Managed < 0 || unseen < 0 {
				t.Fatalf("after slot %d comes %+v, with %d unseen", last, a, unseen)
			}
			last = a.Slot
			p.Publish(1, Sample{Unseen: []SlotFigure{{a.Slot, NewStamped(a.Estimate.Stamp(), unseen)}}})
		}
		if len(reader.buffer) > slotOffset(2, maxSlots) {
			t.Fatalf("%d bytes were read", len(reader.buffer))
		}
	})
}
