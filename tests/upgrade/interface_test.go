package upgrade

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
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

func TestCommandsAndFlagsOfTheReleaseStay(t *testing.T) {
	t.Parallel()
	both := func(bin string) []string {
		return append(usage(t, bin, "gpu-shared"), usage(t, bin, "gpu-shared-kubelet")...)
	}
	// The release listed this flag, but refused every use of it.
	then := slices.DeleteFunc(both(released(t, "build/bin")), func(name string) bool { return name == "gpu-shared exec --containers" })
	checkKept(t, then, both(lab.Built(t, "bin")))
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
