package upgrade

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func checkKept(t *testing.T, then, now []string) {
	t.Helper()
	if len(then) < 20 {
		t.Fatalf("found only these in the release: %q", then)
	}
	for _, name := range then {
		if !slices.Contains(now, name) {
			t.Errorf("the release had this, and it has gone or changed: %s", name)
		}
	}
}

func TestGoNamesAndJSONKeysOfTheReleaseStay(t *testing.T) {
	t.Parallel()
	checkKept(t, goAPI(t, released(t, ".")), goAPI(t, lab.Source()))
}

// goAPI lists a checkout's public constants, variables, functions, types, methods and fields.
func goAPI(t *testing.T, checkout string) (api []string) {
	t.Helper()
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(lab.Output(t, exec.Command("go", "list", "-C", checkout, "-export", "-f", "{{.Export}}", path)))
	})
	for _, name := range []string{"share", "client"} {
		pkg, err := compiled.Import("gpu-shared.io/gpu-shared/limiter/" + name)
		lab.Check(t, err)
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				api = append(api, describe(pkg.Name()+"."+name, object)...)
			}
		}
	}
	return api
}

func describe(name string, object types.Object) (lines []string) {
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprint(name, " ", object.Type(), " = ", object.Val().ExactString())}
	case *types.TypeName:
		for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
			if method.Obj().Exported() {
				lines = append(lines, describe(name+"."+method.Obj().Name(), method.Obj())...)
			}
		}
		fields, ok := object.Type().Underlying().(*types.Struct)
		if !ok {
			return append(lines, fmt.Sprint(name, " ", object.Type().Underlying()))
		}
		for i := range fields.NumFields() {
			if field := fields.Field(i); field.Exported() {
				lines = append(lines, fmt.Sprint(name, ".", field.Name(), " ", field.Type(), " json:", reflect.StructTag(fields.Tag(i)).Get("json")))
			}
		}
		return append(lines, name+" struct")
	case *types.Func:
		// The names of parameters are no part of the API.
		line := name
		for _, tuple := range []*types.Tuple{object.Signature().Params(), object.Signature().Results()} {
			var kinds []types.Type
			for v := range tuple.Variables() {
				kinds = append(kinds, v.Type())
			}
			line += fmt.Sprint(" ", kinds)
		}
		return []string{line}
	default:
		return []string{fmt.Sprint(name, " ", object.Type())}
	}
}

func TestCommandsAndFlagsOfTheReleaseStay(t *testing.T) {
	t.Parallel()
	both := func(bin string) []string {
		return append(usage(t, bin, "gpu-shared"), usage(t, bin, "gpu-shared-kubelet")...)
	}
	checkKept(t, both(released(t, "build/bin")), both(lab.Built(t, "bin")))
}

var (
	flagOrVariable = regexp.MustCompile(`(?m)(?:^ +|, )(--?[a-z][a-z-]*)|(\$[A-Z_]+)`)
	commandList    = regexp.MustCompile(`(?s)\nCOMMANDS:\n(.*?)(\n\n[A-Z]|$)`)
	commandName    = regexp.MustCompile(`(?m)^ +([a-z-]+)  `)
)

// usage lists the flags and variables that --help shows, for a command and for those under it.
func usage(t *testing.T, bin string, command ...string) (names []string) {
	t.Helper()
	help := lab.Output(t, exec.Command(bin+"/"+command[0], slices.Concat(command[1:], []string{"--help"})...))
	if _, options, ok := strings.Cut(help, "OPTIONS:"); ok {
		for _, match := range flagOrVariable.FindAllStringSubmatch(options, -1) {
			names = append(names, strings.Join(command, " ")+" "+match[1]+match[2])
		}
	}
	for _, match := range commandName.FindAllStringSubmatch(commandList.FindString(help), -1) {
		names = append(names, usage(t, bin, slices.Concat(command, match[1:])...)...)
	}
	return names
}

func TestMetricsOfTheReleaseStay(t *testing.T) {
	t.Parallel()
	lab.NeedSandbox(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	lab.Check(t, listener.Close())
	address := listener.Addr().String()
	node, upgradeFiles := releasedNode(t, fmt.Sprintf("[metrics]\naddress = %q", address))
	probe.Start(t, node.Exec(request))
	then := metrics(t, address)
	upgradeFiles()
	restartDaemon(node)
	checkKept(t, then, metrics(t, address))
}

var label = regexp.MustCompile(`[{,](\w+)="`)

// metrics lists each of our metrics with its type, and with each of its labels.
func metrics(t *testing.T, address string) (names []string) {
	t.Helper()
	var text []byte
	lab.Await(t, "the metrics", func() bool {
		response, err := http.Get("http://" + address + "/metrics")
		if err == nil {
			defer response.Body.Close()
			text, err = io.ReadAll(response.Body)
		}
		return err == nil
	})
	for line := range strings.SplitSeq(string(text), "\n") {
		if strings.HasPrefix(line, "# TYPE gpu_shared_") {
			names = append(names, line)
		} else if name, _, _ := strings.Cut(line, "{"); strings.HasPrefix(name, "gpu_shared_") {
			for _, match := range label.FindAllStringSubmatch(line, -1) {
				names = append(names, name+"{"+match[1]+"}")
			}
		}
	}
	return names
}
