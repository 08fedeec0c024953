package server

import (
	"errors"
	"net/http"
	"os/exec"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
)

var reportingVerbs = []string{"status", "doctor", "events", "history", "version"}

// AddCommands serves an unprivileged pod, which can neither load our program nor see the node. self is the program with its global flags.
func AddCommands(mux *http.ServeMux, self ...string) {
	route(mux, "POST /v1/commands", func(r *http.Request, caller node.Caller, args []string) (any, error) {
		if !caller.Admin {
			return nil, admit.Refuse(client.CodeForbidden, "only root may have the daemon run a command")
		}
		if len(args) == 0 || !slices.Contains(reportingVerbs, args[0]) || len(args) > 1 && !slices.Equal(args[1:], []string{"--json"}) {
			return nil, admit.Refuse(client.CodeInvalid, "from here the commands are %s, each with no flag but --json; run any other on the node, or in the chart's host pod",
				strings.Join(reportingVerbs, ", "))
		}
		var stdout, stderr strings.Builder
		cmd := exec.CommandContext(r.Context(), self[0], slices.Concat(self[1:], args)...)
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
			return nil, err
		}
		return client.Output{Stdout: stdout.String(), Stderr: stderr.String(), Status: cmd.ProcessState.ExitCode()}, nil
	})
}
