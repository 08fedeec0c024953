package users

import (
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestScreensFitATerminalOf80By24(t *testing.T) {
	t.Parallel()
	s := startServer(t, "a100,t4,t4,rtx2080ti", "[quota.group.vision]\nmemory = \"200Gi\"\n")
	users := []string{"alice", "bob", "carol"}
	for i := range 16 {
		s.submit(users[i%3], fmt.Sprint("resnet-sweep-with-a-long-name-", i), fmt.Sprintf("memory=2500Mi devices=%d compute=10 time-limit=36h", i%4))
	}
	for i := range 7 {
		s.submit(users[i%3], fmt.Sprint("waiting-with-a-long-name-", i), "memory=15Gi gpus=2")
	}
	lab.Output(t, s.CLI("cordon", "3", "--reason", strings.Repeat("the fan rattles, ", 8)))
	onScreen := func(args ...string) *lab.Terminal {
		cmd := s.CLI(args...)
		cmd.Args, cmd.Env = append([]string{"sh", "-c", `exec "$@" >&2`, "sh"}, cmd.Args...), append(cmd.Env, "TERM=xterm", "NO_COLOR=1")
		cmd.Path, _ = exec.LookPath("sh")
		return lab.OnTerminal(t, lab.As("alice", cmd))
	}
	check := func(screen string, patterns ...string) {
		t.Helper()
		t.Log("\n" + screen)
		for line := range strings.Lines(screen) {
			if text.Width(line) > 80 {
				t.Errorf("this is too wide: %q", line)
			}
		}
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)" + pattern).MatchString(screen) {
				t.Errorf("nothing matches %s", pattern)
			}
		}
	}

	status := onScreen("status")
	lab.AwaitHas(t, status.Screen, "--wide")
	check(status.Screen(), `cordoned$`, `-15 +alice +3 +2\.44Gi .* 1d12h$`, `15Gi x2 .* room +in 1d12h`)
	if strings.Contains(status.Screen(), "BORROWED") {
		t.Error("a column of dashes is shown")
	}
	lab.AwaitHas(t, onScreen("status", "--wide").Screen, "BORROWED", "THROTTLED", "resnet-sweep-with-a-long-name-15")

	top := onScreen("top")
	lab.AwaitHas(t, top.Screen, "q quits")
	first, _, _ := strings.Cut(regexp.MustCompile(`\x1b\[[0-9?]*[a-zA-Z]`).ReplaceAllString(top.Screen(), ""), "q quits")
	check(first, `0 A100.* free`, `1 Tesla T4`, `2 Tesla T4`, `3 RTX 2080 Ti .* cordoned`, `the first 5 of 7`, `WAITS FOR +LATEST START$`, `15Gi x2 .* room +in 1d12h`)
	if lines := strings.Count(first, "\n") + 1; lines > 24 {
		t.Errorf("top has %d lines", lines)
	}
	top.Press("q")
	top.Wait()
}
