package hook

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/shim"
)

// precreate is a stage of Podman's own, which passes the spec through us before
// any runtime sees it. The container gets the edits that the wrapper would make.
func precreate(ctx context.Context, stdin io.Reader, stdout io.Writer) error {
	original, err := io.ReadAll(stdin)
	if err != nil {
		return err
	}
	var spec specs.Spec
	if err := json.Unmarshal(original, &spec); err != nil {
		return fmt.Errorf("reading the container's spec from stdin: %w", err)
	}
	if spec.Process == nil {
		return fmt.Errorf("stdin holds no spec; at any stage but precreate, run `%s prestart`", layout.HookProgram)
	}
	edited, refusal := shim.EditSpec(ctx, original, podmanID(&spec))
	if refusal != nil {
		if edited, err = withRefusal(&spec, refusal); err != nil {
			return err
		}
	}
	_, err = stdout.Write(edited)
	return err
}

var podmanRecord = regexp.MustCompile(`-containers/([0-9a-f]{64})/userdata/\.containerenv$`)

// podmanID finds the container's id, which Podman does not pass at this stage,
// in the path of a file that it mounts in every container.
func podmanID(spec *specs.Spec) string {
	for _, m := range spec.Mounts {
		if match := podmanRecord.FindStringSubmatch(m.Source); match != nil && m.Destination == "/run/.containerenv" {
			return match[1]
		}
	}
	return rand.Text() // no two containers may pass for one owner
}

// withRefusal gives a spec whose creation fails with that message. Podman drops
// what a precreate hook writes to stderr, but passes on what the runtime says.
func withRefusal(spec *specs.Spec, why error) ([]byte, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if spec.Hooks == nil {
		spec.Hooks = new(specs.Hooks)
	}
	spec.Hooks.CreateRuntime = append(spec.Hooks.CreateRuntime, specs.Hook{
		Path: self,
		Args: []string{layout.HookProgram, "refuse", why.Error()},
		// A hook with no environment of its own may be given the container's.
		Env: []string{layout.StateDirVariable + "=" + layout.StateDir()},
	})
	return json.Marshal(spec)
}
