// gpu-shared-hook is the OCI hook that the daemon's edits name. It also gives a
// container its share where no wrapper does.
package main

import (
	"context"
	"fmt"
	"os"

	"gpu-shared.io/gpu-shared/hook"
)

func main() {
	if err := hook.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "gpu-shared:", err)
		os.Exit(1)
	}
}
