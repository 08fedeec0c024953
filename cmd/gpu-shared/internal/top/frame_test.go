package top

import (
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
			GPUs: []client.GPUStatus{{UUID: "GPU-0", Usable: 1023*share.MiB + 999*share.KiB, Unwatched: "no figures", Outsiders: []client.Process{{Command: name}}}},
			Shares: []client.ShareStatus{{
				Share: share.Share{ID: "a", Owner: owner, GPUs: []share.GPU{{UUID: "GPU-0", Cap: 4 * share.GiB, Compute: 30}}},
				State: state, Use: []client.Use{{Memory: 1000*share.MiB + 999*share.KiB, GPUSeconds: gpuSeconds}},
			}},
		},
		kills: []client.Event{{Owner: owner, Process: client.Process{PID: 4194304, Command: name}}},
	}
}

func TestNoLineIsWiderThanTheTerminal(t *testing.T) {
	for _, unit := range []string{"a", "訓", "😀", "\x1b[2J", "\xff"} {
		s := sampleAt(0, strings.Repeat(unit, 1024/len(unit)), client.StateRunning, 0)
		for _, width := range []int{80, 100, 200} {
			for _, line := range draw(s, s, width, false) {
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
		`25% +30% +-`:  sampleAt(4, "train", client.StateRunning, 11),
		`0% +30% +-`:   sampleAt(4, "train", client.StateRunning, 1), // the daemon has restarted
		`\(draining\)`: sampleAt(4, "train", client.StateDraining, 11),
	} {
		frame := strings.Join(draw(before, now, 80, false), "\n")
		if !regexp.MustCompile(`(?m)^ +train .* / 4Gi +`+want+`$`).MatchString(frame) || !strings.Contains(frame, "gets no samples") {
			t.Errorf("no row ends with %s in\n%s", want, frame)
		}
	}
}
