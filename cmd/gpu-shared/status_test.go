package main

import (
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func shareNamed(name string, state client.State) client.ShareStatus {
	return client.ShareStatus{
		Share: share.Share{ID: "1234", Owner: share.Owner{Kind: share.KindAllotment, Name: name}, GPUs: []share.GPU{{UUID: "GPU-0", Cap: 4 * share.GiB}}},
		State: state, Bound: true, Layers: []client.Layer{client.LayerLibrary}, Use: make([]client.Use, 1),
	}
}

func TestStatusCutsLongNamesAndKeepsItsColumns(t *testing.T) {
	var status client.Status
	for _, unit := range []string{"a", "訓", "😀", "\x1b[2J", "\xff"} {
		status.Shares = append(status.Shares, shareNamed(strings.Repeat(unit, 1024/len(unit)), client.StateRunning))
	}
	lines := slices.Collect(strings.Lines(new(screen).shares(status)))
	heading, _, _ := strings.Cut(lines[0], "CAP")
	for _, line := range lines[1:] {
		if before, _, _ := strings.Cut(line, "4Gi"); text.Width(before) != len(heading) || len(heading) > 80 || strings.Contains(line, "\x1b") {
			t.Errorf("under %q is %q", heading, line)
		}
	}
}

func TestStatusShowsAStateOnlyWhereAShareIsNotRunning(t *testing.T) {
	for state, want := range map[client.State]string{
		client.StateRunning: "library", "": "library", client.StateBooked: "(not started)", client.StateDraining: "(draining)", "unheard-of": "(unheard-of)",
	} {
		if got := new(screen).shares(client.Status{Shares: []client.ShareStatus{shareNamed("a", state)}}); !strings.HasSuffix(got, "  "+want+"\n") {
			t.Errorf("a share that is %q does not end with %s:\n%s", state, want, got)
		}
	}
}

func TestEachManPageSaysMoreThanHelp(t *testing.T) {
	for _, command := range newApp().VisibleCommands() {
		page := manPage("gpu-shared "+command.Name, command)
		for _, heading := range []string{"EXIT STATUS", "ENVIRONMENT", "FILES", "EXAMPLES"} {
			if !strings.Contains(page, ".SH "+heading+"\n") {
				t.Errorf("the page of %s has no %s; add it to manual.md", command.Name, heading)
			}
		}
	}
}
