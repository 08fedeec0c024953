package toolkit

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOurLinkStandsInUntilTheToolkitIsInstalled(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	ours, link, theirs := filepath.Join(first, "gpu-shared-hook"), filepath.Join(first, Hook), filepath.Join(second, Hook)
	env := []string{"PATH=/overridden", "PATH=" + first + "::" + second + "/"}
	if err := errors.Join(os.WriteFile(ours, nil, 0o755), os.Symlink(ours, link)); err != nil {
		t.Fatal(err)
	}
	if !StandsIn(link, env) || StandsIn(ours, env) || FindHook(env) != "" {
		t.Errorf("with no toolkit, it finds %q, and the link stands in: %v", FindHook(env), StandsIn(link, env))
	}
	if err := os.WriteFile(theirs, nil, 0o755); err != nil {
		t.Fatal(err)
	}
	if StandsIn(link, env) || StandsIn(theirs, env) || FindHook(env) != theirs {
		t.Errorf("with the toolkit, it finds %q, and the link stands in: %v", FindHook(env), StandsIn(link, env))
	}
}

func TestOnlyPartsThatWereAskedForAreMissed(t *testing.T) {
	files := []string{"/usr/lib64/libcuda.so.595.1", "/usr/lib64/libnvcuvid.so.595.1"}
	for capabilities, want := range map[string][]string{
		"":                   nil,
		"compute,utility":    nil,
		"compute, Video\r\n": {"libnvidia-encode.so"},
		"all":                {"libnvidia-encode.so", "libEGL_nvidia.so"},
	} {
		got := MissingParts(capabilities, files)
		if len(got) != len(want) {
			t.Fatalf("%q gave %q", capabilities, got)
		}
		for i, library := range want {
			if !strings.Contains(got[i], library) {
				t.Errorf("%q gave %q", capabilities, got)
			}
		}
	}
}
