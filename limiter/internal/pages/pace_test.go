package pages

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestPacingLayoutIsThatOfTheLibraryAndOfVersion1(t *testing.T) {
	checkLayout(t, "pace_page.h", map[string][2]uint64{
		"PAGE_PACED_AT": {limitsPaced, 32},
		"PAGE_GATE_AT + offsetof(struct gate, closed)":   {gpuGateClosed, 120},
		"PAGE_GATE_AT + offsetof(struct gate, beat)":     {gpuGateBeat, 124},
		"PAGE_PULSE_AT + offsetof(struct pulse, busy)":   {accountPulseBusy, 112},
		"PAGE_PULSE_AT + offsetof(struct pulse, state)":  {accountPulseState, 120},
		"PAGE_PULSE_AT + offsetof(struct pulse, beat)":   {accountPulseBeat, 124},
		"PAGE_PULSE_AT + offsetof(struct pulse, starts)": {accountPulseStarts, 122},
		"PULSE_RUNNING": {pulseRunning, 1},
		"PULSE_WAITING": {pulseWaiting, 2},
		"PULSE_STUCK":   {pulseStuck, 4},
	})
}

func TestPulsesOfAScribbledPageAreItsWholeSlots(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "share")
	s := &share.Share{ID: "a", GPUs: []share.GPU{{UUID: "GPU-" + strings.Repeat("0", 32)}}}
	p, err := Create(dir, s, Access{DirMode: 0o700, UsageMode: 0o600, UID: os.Geteuid()})
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	var r Reader
	for size, want := range map[int]int{
		0: 0, usageSlots - 1: 0, usageSlots + slotSize(1) - 1: 0, usageSlots + 20*slotSize(1) + 1: 20, 2 * usageSize(1): maxSlots,
	} {
		if err := os.WriteFile(filepath.Join(dir, UsageFile), []byte(strings.Repeat("\xff", size)), 0o600); err != nil {
			t.Fatal(err)
		}
		if pulses, _ := r.Pulses(nil, p, 0); len(pulses) != want {
			t.Errorf("a page of %d bytes gave %d pulses, want %d", size, len(pulses), want)
		}
	}
}
