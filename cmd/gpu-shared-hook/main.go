// gpu-shared-hook is the OCI hook that the daemon adds to a container's spec. It
// can also give a container its share, where the runtime cannot be changed.
package main

import (
	"context"
	"os"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/hook"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/runlog"
)

func main() {
	level, args := runlog.CutFlag(os.Args[1:])
	runlog.Start(layout.HookProgram, nil)
	runlog.SetLevel(level)
	if err := hook.Run(context.Background(), os.Args[0], args, os.Stdin, os.Stdout); err != nil {
		logrus.Fatal(err)
	}
}
