// gpu-shared-hook is the OCI hook that the daemon's edits name. It also gives a
// container its share where no wrapper does.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/coreos/go-systemd/v22/journal"

	"gpu-shared.io/gpu-shared/hook"
)

func main() {
	if err := hook.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "gpu-shared:", err)
		// crun throws a hook's stderr away. With no journal, there is nowhere else to say it.
		_ = journal.Send(err.Error(), journal.PriErr, map[string]string{"SYSLOG_IDENTIFIER": "gpu-shared-hook"})
		os.Exit(1)
	}
}
