package gpu_test

import (
	"debug/elf"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestDeclarationsAgreeWithTheRealHeaders(t *testing.T) {
	t.Parallel()
	layout := exec.Command(lab.Python(t), "-B", "testdata/layout.py")
	layout.Env = []string{"PYTHONPATH=."}
	// go-nvml's copy of nvml.h is the newer, and has the cgroup limits.
	nvmlHeader := lab.Output(t, exec.Command("go", "list", "-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml/pkg/nvml"))
	compile := exec.Command("gcc", "-fsyntax-only", "-I", nvmlHeader, "-I", lab.Headers(t, "13"), "-x", "c", "-")
	compile.Stdin = strings.NewReader(lab.Output(t, layout))
	lab.Output(t, compile)
}

func TestRealDriversExportEveryFunctionThatIsCalled(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob("[ch]*/*.py") // checks and harness
	lab.Check(t, err)
	var source strings.Builder
	for _, file := range files {
		source.WriteString(lab.ReadFile(t, file))
	}
	// The checks look for these before they call them. No NVML that has the cgroup limits can be fetched.
	after535 := regexp.MustCompile(`Green|DevResource|DevSmResource|cuStreamGetCtx_v2|MemoryLimits`)

	for _, library := range []struct{ version, file, prefix string }{
		{"535", "libnvidia-ml.so.1", "nvml"},
		{"535", "libcuda.so.1", "cu"},
		{"595", "libcuda.so.1", "cu"},
	} {
		file, err := elf.Open(filepath.Join(lab.RealDriver(t, library.version), library.file))
		lab.Check(t, err)
		symbols, err := file.DynamicSymbols()
		lab.Check(t, err)
		lab.Check(t, file.Close())
		exported := map[string]bool{}
		for _, symbol := range symbols {
			exported[symbol.Name] = true
		}
		names := regexp.MustCompile(`"(`+library.prefix+`[A-Z]\w+)"`).FindAllStringSubmatch(source.String(), -1)
		if len(names) == 0 {
			t.Errorf("found no call into %s", library.file)
		}
		for _, name := range names {
			if !exported[name[1]] && (library.version != "535" || !after535.MatchString(name[1])) {
				t.Errorf("%s %s has no %s", library.file, library.version, name[1])
			}
		}
	}
}

func TestKernelsAssembleAndNeedTheMemoryThatTheyClaim(t *testing.T) {
	t.Parallel()
	for module, want := range map[string]string{
		"SPIN":                 " 0 bytes stack frame",
		"with_stack(40016)":    " 40016 bytes stack frame",
		"with_data(377487360)": " 377487360 bytes gmem",
	} {
		source := exec.Command(lab.Python(t), "-B", "-c", "from harness.kernels import *; print("+module+".decode())")
		file := filepath.Join(t.TempDir(), "module.ptx")
		lab.WriteFile(t, file, lab.Output(t, source), 0o644)
		for _, card := range []string{"sm_50", "sm_75", "sm_90", "sm_120"} {
			out, err := exec.Command(lab.Tool(t, "ptxas", "bin/ptxas"), "--verbose", "--gpu-name", card, "--output-file", file+".cubin", file).CombinedOutput()
			if err != nil || !strings.Contains(string(out), want) {
				t.Errorf("%s for %s: %v, want %q in:\n%s", module, card, err, want, out)
			}
		}
	}
}
