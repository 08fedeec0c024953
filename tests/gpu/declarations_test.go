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
	compile := exec.Command("gcc", "-fsyntax-only", "-I", lab.Headers(t, "13"), "-x", "c", "-")
	compile.Stdin = strings.NewReader(lab.Output(t, layout))
	lab.Output(t, compile)
}

func TestRealDriversExportEveryFunctionThatIsCalled(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob("*/*.py")
	lab.Check(t, err)
	var source strings.Builder
	for _, file := range files {
		source.WriteString(lab.ReadFile(t, file))
	}
	// A name that is first looked for with has may be missing.
	calls := regexp.MustCompile(`has\("\w+"`).ReplaceAllString(source.String(), "")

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
		names := regexp.MustCompile(`"(`+library.prefix+`[A-Z]\w+)"`).FindAllStringSubmatch(calls, -1)
		if len(names) == 0 {
			t.Errorf("found no call into %s", library.file)
		}
		for _, name := range names {
			if !exported[name[1]] {
				t.Errorf("%s %s has no %s", library.file, library.version, name[1])
			}
		}
	}
}
