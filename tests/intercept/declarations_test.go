package intercept

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// With this, cuda.h declares every variant under its own name.
const realCUDA = `
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
`

var realHeaders = map[string]string{"cuda/driver": realCUDA, "nvml": "#define NVML_NO_UNVERSIONED_FUNC_DEFS\n#include <nvml.h>\n", "vulkan": "#include <vulkan/vk_layer.h>\n"}

func compileText(t *testing.T, text string, args ...string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "check.c")
	lab.WriteFile(t, file, text, 0o644)
	return compile(t, append(args, "-I"+lab.Headers(t, "13"), "-idirafter", lab.Tool(t, "vulkan", "include"), "-I"+lab.Source("cuda-intercept"), file)...)
}

func TestOurPrototypesAreNVIDIAs(t *testing.T) {
	t.Parallel()
	for folder, result := range map[string]string{"cuda/driver": "CUresult", "nvml": "nvmlReturn_t"} {
		compileText(t, realHeaders[folder]+fmt.Sprintf(`
#include "%s/calls.h"
#define SAME(name, ...) _Static_assert(__builtin_types_compatible_p(__typeof__(&name), %s (*)(__VA_ARGS__)), #name);
#define SAME_LAUNCH(name, arguments, ...) SAME(name, __VA_ARGS__)
HOOKED(SAME) CALLED(SAME)
#ifdef LAUNCHES
LAUNCHES(SAME_LAUNCH)
#endif
`, folder, result), "-c")
	}
}

// layoutFacts lists C expressions for all the values, sizes and offsets that a header declares.
func layoutFacts(header string) (facts []string) {
	each := func(pattern, text string) [][]string {
		return regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	}
	for _, constant := range each(`(?m)^(?:\t|#define )((?:CU|NVML|VK)\w+) [=(]`, header) {
		facts = append(facts, constant[1])
	}
	for _, name := range each(`(?m)^(?:typedef (?:unsigned|int|struct \w+ \*).*?|\} )(\w+);`, header) {
		facts = append(facts, "sizeof("+name[1]+")")
	}
	for _, structure := range each(`(?s)typedef struct \{(.*?)\n\} (\w+);`, header) {
		for _, field := range each(`(\w+)(?:\[\d+\])?;`, structure[1]) {
			if field[1] != "unread" {
				facts = append(facts, fmt.Sprintf("offsetof(%s, %s)", structure[2], field[1]),
					fmt.Sprintf("sizeof(((%s *)0)->%s)", structure[2], field[1]))
			}
		}
	}
	return facts
}

func TestOurTypesAndConstantsAreNVIDIAs(t *testing.T) {
	t.Parallel()
	for folder, header := range realHeaders {
		facts := layoutFacts(lab.ReadFile(t, lab.Source("cuda-intercept", folder, "types.h")))
		if len(facts) < 20 {
			t.Fatalf("found only %v in %s/types.h", facts, folder)
		}
		program := "#include <stddef.h>\n#include <stdio.h>\nint main(void) {\n"
		for _, fact := range facts {
			program += fmt.Sprintf("printf(\"%%ld\\n\", (long)(%s));\n", fact)
		}
		values := func(header string) []string {
			return strings.Fields(lab.Output(t, exec.Command(compileText(t, header+program+"}\n"))))
		}
		ours, theirs := values(fmt.Sprintf("#include \"%s/types.h\"\n", folder)), values(header)
		for i, fact := range facts {
			if ours[i] != theirs[i] {
				t.Errorf("%s is %s, and NVIDIA's is %s", fact, ours[i], theirs[i])
			}
		}
	}
}
