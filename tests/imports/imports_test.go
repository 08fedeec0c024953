// Package imports holds the direction in which the Go packages import each other.
package imports

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "gpu-shared.io/gpu-shared/"

func under(pkg string, folders ...string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(pkg+"/", folder+"/") })
}

// forbidden says why a file may not import one of our packages, or nothing if it may.
func forbidden(file, imported string) string {
	switch {
	case under(file, "internal", "limiter/share") && !under(imported, "internal", "limiter/share"):
		return "all programs build on internal/ and limiter/share, so those import only each other"
	case under(imported, "tests") && !under(file, "tests") && !strings.HasSuffix(file, "_test.go"):
		return "the product must not know of the tests or the simulator"
	}
	return ""
}

// The files are parsed, not built, so that those for other architectures count too.
func TestImportsRunOneWay(t *testing.T) {
	source, seen := os.DirFS("../.."), 0
	err := fs.WalkDir(source, ".", func(file string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(file) != ".go" {
			if file == "build" {
				return fs.SkipDir
			}
			return err
		}
		parsed, err := parser.ParseFile(token.NewFileSet(), "../../"+file, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range parsed.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if imported, ours := strings.CutPrefix(imported, module); ours {
				seen++
				if why := forbidden(file, imported); why != "" {
					t.Errorf("%s imports %s: %s", file, imported, why)
				}
			}
		}
		return nil
	})
	if err != nil || seen == 0 {
		t.Fatalf("saw %d imports of our own packages: %v", seen, err)
	}
}
