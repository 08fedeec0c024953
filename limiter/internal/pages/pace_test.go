package pages

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestPacingLayoutIsThatOfTheLibraryAndOfVersion1(t *testing.T) {
	checkLayout(t, "page.h", map[string][2]uint64{
		"offsetof(struct limits_page, throttled)":         {uint64(unsafe.Offsetof(limitsPage{}.throttled)), 32},
		"offsetof(struct limits_gpu, gate.closed)":        {uint64(unsafe.Offsetof(limitsGPU{}.gateClosed)), 120},
		"offsetof(struct limits_gpu, gate.beat)":          {uint64(unsafe.Offsetof(limitsGPU{}.gateBeat)), 124},
		"offsetof(struct usage_account, progress.busy)":   {uint64(unsafe.Offsetof(usageAccount{}.progressBusy)), 112},
		"offsetof(struct usage_account, progress.state)":  {uint64(unsafe.Offsetof(usageAccount{}.progressState)), 120},
		"offsetof(struct usage_account, progress.beat)":   {uint64(unsafe.Offsetof(usageAccount{}.progressBeat)), 124},
		"offsetof(struct usage_account, progress.starts)": {uint64(unsafe.Offsetof(usageAccount{}.progressStarts)), 122},
		"offsetof(struct limits_gpu, notify)":             {uint64(unsafe.Offsetof(limitsGPU{}.notify)), 112},
		"offsetof(struct limits_gpu, short_queue)":        {uint64(unsafe.Offsetof(limitsGPU{}.shortQueue)), 116},
		"offsetof(struct limits_gpu, queue_time)":         {uint64(unsafe.Offsetof(limitsGPU{}.queueTime)), 104},
		"offsetof(struct limits_gpu, passes)":             {uint64(unsafe.Offsetof(limitsGPU{}.passes)), 108},
		"offsetof(struct usage_account, light_busy)":      {uint64(unsafe.Offsetof(usageAccount{}.lightBusy)), 96},
		"offsetof(struct usage_account, waits)":           {uint64(unsafe.Offsetof(usageAccount{}.waits)), 104},
		"PROGRESS_LIGHT":                                  {progressLight, 8},
		"PROGRESS_RUNNING":                                {progressRunning, 1},
		"PROGRESS_WAITING":                                {progressWaiting, 2},
		"PROGRESS_STUCK":                                  {progressStuck, 4},
	})
}

func TestParkingLayoutIsThatOfTheLibraryAndOfVersion1(t *testing.T) {
	checkLayout(t, "page.h", map[string][2]uint64{
		"offsetof(struct limits_page, order)":           {uint64(unsafe.Offsetof(limitsPage{}.order)), 36},
		"offsetof(struct usage_slot, parking.state)":    {uint64(unsafe.Offsetof(usageSlot{}.state)), 16},
		"offsetof(struct usage_slot, parking.obstacle)": {uint64(unsafe.Offsetof(usageSlot{}.obstacle)), 20},
		"offsetof(struct usage_slot, parking.refused)":  {uint64(unsafe.Offsetof(usageSlot{}.refused)), 24},
		"offsetof(struct usage_slot, parking.error)":    {uint64(unsafe.Offsetof(usageSlot{}.error)), 28},
		"offsetof(struct usage_slot, parking.activity)": {uint64(unsafe.Offsetof(usageSlot{}.activity)), 32},
		"offsetof(struct usage_slot, parking.waiting)":  {uint64(unsafe.Offsetof(usageSlot{}.waiting)), 36},

		"ORDER_RUN": {uint64(Run), 0}, "ORDER_LOCK": {uint64(Lock), 1}, "ORDER_LEAVE": {uint64(Leave), 2}, "ORDER_STAY": {uint64(Stay), 3},
		"PROCESS_RUNNING": {uint64(Running), 0}, "PROCESS_LOCKED": {uint64(Locked), 1}, "PROCESS_PARKED": {uint64(Parked), 2},
		"PROCESS_RESTORING": {uint64(Restoring), 3}, "PROCESS_BROKEN": {uint64(Broken), 4},
		"OBSTACLE_MANAGED": {uint64(Managed), 1}, "OBSTACLE_SHARED": {uint64(Shared), 2}, "OBSTACLE_GRAPHICS": {uint64(Graphics), 3},
		"OBSTACLE_CHECKPOINTS": {uint64(Checkpoints), 4}, "OBSTACLE_REFUSED": {uint64(Refused), 5}, "OBSTACLE_UNSEEN_CALLS": {uint64(UnseenCalls), 6},
	})
}

func TestProgressOfAScribbledPageIsItsWholeSlots(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "share")
	s := &share.Share{ID: "a", GPUs: []share.GPU{{UUID: "GPU-" + strings.Repeat("0", 32)}}}
	p, err := Create(dir, s, Access{DirMode: 0o700, UsageMode: 0o600, UID: os.Geteuid()})
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	var r Reader
	for size, want := range map[int]int{
		0: 0, slotOffset(1, 0) - 1: 0, slotOffset(1, 1) - 1: 0, slotOffset(1, 20) + 1: 20, 2 * slotOffset(1, maxSlots): maxSlots,
	} {
		if err := os.WriteFile(filepath.Join(dir, UsageFile), []byte(strings.Repeat("\xff", size)), 0o600); err != nil {
			t.Fatal(err)
		}
		if reports, _ := r.Progress(p); len(reports[0]) != want {
			t.Errorf("a page of %d bytes gave %d reports, want %d", size, len(reports[0]), want)
		}
	}
}
