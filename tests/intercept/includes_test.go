package intercept

import (
	"debug/elf"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// includes maps each module of the libraries, a .c file with its header, to those that it includes.
func includes(t *testing.T) map[string][]string {
	t.Helper()
	graph, line := map[string][]string{}, regexp.MustCompile(`(?m)^#include "(.+)\.h"`)
	lab.Check(t, fs.WalkDir(os.DirFS(lab.Source("cuda-intercept")), ".", func(file string, _ fs.DirEntry, err error) error {
		if ext := path.Ext(file); ext == ".c" || ext == ".h" {
			module := strings.TrimSuffix(file, ext)
			for _, match := range line.FindAllStringSubmatch(lab.ReadFile(t, lab.Source("cuda-intercept", file)), -1) {
				if match[1] != module {
					graph[module] = append(graph[module], match[1])
				}
			}
		}
		return err
	}))
	if len(graph) < 30 {
		t.Fatalf("found only %d modules", len(graph))
	}
	return graph
}

func TestIncludesRunOneWay(t *testing.T) {
	// A folder may include from itself and from those before it.
	orders := [][]string{
		{".", "common", "cuda/driver", "cuda/memory", "cuda/compute", "cuda/parking", "cuda"},
		{".", "common", "nvml"},
		{".", "common", "refuse"},
		{".", "common", "vulkan"},
	}
	graph := includes(t)
	for module, all := range graph {
		for _, included := range all {
			if !slices.ContainsFunc(orders, func(order []string) bool {
				return slices.Contains(order[:slices.Index(order, path.Dir(module))+1], path.Dir(included))
			}) {
				t.Errorf("%s includes %s, from a folder that it may not build on", module, included)
			}
		}
	}
	checkNoCircle(t, "include", graph)
}

// calls compiles each .c file in the folders, and maps it to the files whose functions or variables it uses.
func calls(t *testing.T, folders []string, flags ...string) map[string][]string {
	t.Helper()
	root, object := lab.Source("cuda-intercept"), filepath.Join(t.TempDir(), "object.o")
	flags = append(flags, "-c", "-o", object, "-std=gnu11", "-D_GNU_SOURCE", `-DSHARE_FOLDER=""`, `-DDRIVER_FILE="%s"`, "-I", root)
	definedIn, uses := map[string]string{}, map[string][]string{}
	for _, folder := range folders {
		files, err := fs.Glob(os.DirFS(root), folder+"/*.c")
		if len(files) == 0 {
			t.Fatalf("found no source in %s: %v", folder, err)
		}
		for _, file := range files {
			cc := exec.Command("cc", append(flags, filepath.Join(root, file))...)
			cc.Dir = lab.Source() // python.c embeds a file by its path from there
			lab.Output(t, cc)
			for _, symbol := range symbolsOf(t, object) {
				if symbol.Section == elf.SHN_UNDEF {
					uses[file] = append(uses[file], symbol.Name)
				} else if elf.ST_BIND(symbol.Info) != elf.STB_LOCAL {
					definedIn[symbol.Name] = file
				}
			}
		}
	}
	graph := map[string][]string{}
	for file, names := range uses {
		for _, name := range names {
			if other := definedIn[name]; other != "" && !slices.Contains(graph[file], other) {
				graph[file] = append(graph[file], other)
			}
		}
	}
	return graph
}

func symbolsOf(t *testing.T, object string) []elf.Symbol {
	t.Helper()
	file, err := elf.Open(object)
	lab.Check(t, err)
	defer file.Close()
	symbols, err := file.Symbols()
	lab.Check(t, err)
	return symbols
}

// driver.h and nvml.h declare every hook, so a file can call upwards with no include to show it.
func TestCallsRunOneWay(t *testing.T) {
	t.Parallel()
	cuda := []string{"common", "cuda/driver", "cuda/memory", "cuda/compute", "cuda"}
	checkNoCircle(t, "call", calls(t, []string{"common", "nvml"}))
	checkNoCircle(t, "call", calls(t, cuda))
	checkNoCircle(t, "call", calls(t, append(cuda, "cuda/parking"), "-DPARKING", "-I", lab.Built(t, "obj/intercept")))
}

func checkNoCircle(t *testing.T, verb string, graph map[string][]string) {
	t.Helper()
	done := map[string]bool{}
	var visit func(chain []string)
	visit = func(chain []string) {
		last := chain[len(chain)-1]
		if done[last] {
			return
		}
		for _, next := range graph[last] {
			if start := slices.Index(chain, next); start >= 0 {
				t.Errorf("these %s each other in a circle: %s", verb, strings.Join(chain[start:], ", "))
			} else {
				visit(append(chain, next))
			}
		}
		done[last] = true
	}
	for first := range graph {
		visit([]string{first})
	}
}
