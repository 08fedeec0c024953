package doctor

import (
	"context"
	"maps"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	labelsAreLost = "Docker never passes labels to a runtime"
	notInLabels   = "write `-e GPU_SHARED_MEMORY=4Gi`, or in Compose that variable under `environment:`"
)

// checkLabels finds requests that were written where no runtime can see them.
func (v *visit) checkLabels(ctx context.Context) {
	if docker, err := setup.Open("docker", ""); err != nil || !docker.Installed() {
		return
	}
	if containers, err := setup.DockerContainers(ctx); err != nil {
		v.note(Skip, "", "cannot list Docker's containers (%v). %s, so for a request %s", err, labelsAreLost, notInLabels)
	} else {
		v.judgeLabels(containers)
	}
}

func (v *visit) judgeLabels(containers []setup.DockerContainer) {
	before := len(v.findings)
	for _, c := range containers {
		for _, key := range slices.Sorted(maps.Keys(c.Labels)) {
			// A label may be spelt like one of our annotations, or like a variable.
			if r, err := share.Parse(map[string]string{key: c.Labels[key]}, []string{key + "=" + c.Labels[key]}); err != nil || !r.IsZero() {
				v.note(Warn, "remove the label, and "+notInLabels+", with the runtime gpu-shared",
					"container %.64q has the label %.64q, which sets no cap: %s", strings.TrimPrefix(strings.Join(c.Names, ","), "/"), key, labelsAreLost)
				break
			}
		}
	}
	if len(v.findings) == before {
		v.note(Pass, "", "no container has a request in its labels. %s, so for a request %s", labelsAreLost, notInLabels)
	}
}
