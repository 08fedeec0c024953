package top

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// sampleAt has one tenant, which has had that much GPU time.
func sampleAt(second int64, name string, state client.State, gpuSeconds float64) sample {
	owner := share.Owner{Name: name}
	return sample{
		at: time.Unix(second, 0),
		status: client.Status{
			GPUs:  []client.GPUStatus{{UUID: "GPU-0", Usable: 1023*share.MiB + 999*share.KiB, Unwatched: "no figures", Outsiders: []client.Process{{Command: name, User: name}}, Utilisation: make([]share.Percent, 60)}},
			Queue: []client.Waiter{{ID: "0123456789ab", Owner: owner, User: name, Reason: client.WaitQuota}},
			Users: []client.UserStatus{{User: name}},
			Shares: []client.ShareStatus{{
				Share: share.Share{ID: "a", Owner: owner, User: name, GPUs: []share.GPU{{UUID: "GPU-0", Cap: 4 * share.GiB, Compute: 30}}},
				State: state, Use: []client.Use{{Memory: 1000*share.MiB + 999*share.KiB, GPUSeconds: gpuSeconds, HeldSeconds: gpuSeconds / 5}},
			}},
		},
		kills: []client.Event{{Owner: owner, Process: client.Process{PID: 4194304, Command: name}}},
	}
}

func TestNoLineIsWiderThanTheTerminal(t *testing.T) {
	for _, unit := range []string{"a", "訓", "😀", "\x1b[2J", "\xff"} {
		s := sampleAt(0, strings.Repeat(unit, 1024/len(unit)), client.StateRunning, 0)
		for _, width := range []int{80, 100, 200} {
			for _, line := range (frame{width: width}).draw(s, s) {
				if text.Width(line) > width || strings.Contains(line, "\x1b") {
					t.Errorf("%d columns have %q", width, line)
				}
			}
		}
	}
}

func TestTenantsRowShowsItsGPUTimeOrItsState(t *testing.T) {
	before := sampleAt(0, "train", client.StateRunning, 10)
	for want, now := range map[string]sample{
		`25% +5% +30% +-`: sampleAt(4, "train", client.StateRunning, 11),
		`0% +0% +30% +-`:  sampleAt(4, "train", client.StateRunning, 1), // the daemon has restarted
		`\(draining\)`:    sampleAt(4, "train", client.StateDraining, 11),
	} {
		drawn := strings.Join(frame{width: 80}.draw(before, now), "\n")
		if !regexp.MustCompile(`(?m)^ +train .* / 4Gi +`+want+`$`).MatchString(drawn) || !strings.Contains(drawn, "gets no samples") {
			t.Errorf("no row ends with %s in\n%s", want, drawn)
		}
	}
}

func TestKeysSortAndScrollAFullNodeWithinTheScreen(t *testing.T) {
	s := sampleAt(0, "t0", client.StateRunning, 0)
	for i := range share.Bytes(99) {
		next := s.status.Shares[0]
		next.Owner.Name, next.Use = fmt.Sprintf("t%d", i+1), []client.Use{{Memory: share.GiB + i}}
		s.status.Shares = append(s.status.Shares, next)
	}
	v := new(view)
	for _, c := range []struct{ typed, shown, hidden string }{
		{"", " t1 ", " t99 "},
		{"G", "Queue", " t1 "},
		{"g\x1b[6~\x1b[B", " t30 ", " t1 "},
		{"\x1b[5~kkks", " t99 ", " t1 "},
	} {
		v.press(c.typed, 24)
		lines := v.window(frame{width: 80, order: v.order}.draw(s, s), 24)
		if screen := strings.Join(lines, "\n"); len(lines) != 24 || !strings.Contains(screen, c.shown) || strings.Contains(screen, c.hidden) {
			t.Errorf("after %q the screen is\n%s", c.typed, screen)
		}
	}
}
