package intercept

import (
	"io/fs"
	"os"
	"path"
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
	}
	graph, done := includes(t), map[string]bool{}
	var visit func(chain []string)
	visit = func(chain []string) {
		module := chain[len(chain)-1]
		if done[module] {
			return
		}
		for _, included := range graph[module] {
			if !slices.ContainsFunc(orders, func(order []string) bool {
				return slices.Contains(order[:slices.Index(order, path.Dir(module))+1], path.Dir(included))
			}) {
				t.Errorf("%s includes %s, from a folder that it may not build on", module, included)
			}
			if start := slices.Index(chain, included); start >= 0 {
				t.Errorf("these include each other in a circle: %s", strings.Join(chain[start:], ", "))
			} else {
				visit(append(chain, included))
			}
		}
		done[module] = true
	}
	for module := range graph {
		visit([]string{module})
	}
}
