// Package runlog sets up logrus for the programs that a container engine runs.
// An engine drops most of what they write, so they also write to the journal.
package runlog

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/coreos/go-systemd/v22/journal"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/text"
)

// CutFlag takes --log-level and its value off the front of a command line.
func CutFlag(args []string) (level string, rest []string) {
	if len(args) >= 2 && args[0] == "--log-level" {
		return args[1], args[2:]
	}
	if len(args) >= 1 {
		if level, ok := strings.CutPrefix(args[0], "--log-level="); ok {
			return level, args[1:]
		}
	}
	return "", args
}

// SetLevel takes the level from a flag's value, or else from the environment. A wrong one
// is only a warning: it must not keep an engine from stopping its containers.
func SetLevel(flag string) {
	written := strings.TrimSpace(cmp.Or(flag, os.Getenv(layout.LogLevelVariable)))
	if level, err := logrus.ParseLevel(written); err == nil {
		logrus.SetLevel(max(level, logrus.ErrorLevel))
	} else if written != "" {
		logrus.Warnf("the log level %.64q is ignored; write debug, info, warn or error", written)
	}
}

// Start sends the log to the journal and to stderr. With a file, the log goes there too,
// and stderr gets only warnings and errors, because it is then the container's own.
func Start(program string, file io.Writer) {
	s := sink{program: program, stderr: logrus.WarnLevel}
	if file == nil {
		file, s.stderr = io.Discard, logrus.TraceLevel
	}
	logrus.SetOutput(file)
	logrus.AddHook(s)
}

type sink struct {
	program string
	stderr  logrus.Level // the least severe that is written there
}

func (sink) Levels() []logrus.Level { return logrus.AllLevels }

func (s sink) Fire(entry *logrus.Entry) error {
	message, priority := text.Line(entry.Message), journal.PriErr
	if entry.Level > logrus.ErrorLevel {
		message, priority = entry.Level.String()+": "+message, journal.PriDebug
	}
	if entry.Level == logrus.WarnLevel {
		priority = journal.PriWarning
	}
	if entry.Level <= s.stderr {
		fmt.Fprintln(os.Stderr, "gpu-shared:", message)
	}
	_ = journal.Send(message, priority, map[string]string{"SYSLOG_IDENTIFIER": s.program}) // a node may have none
	// An engine shows the file's last error to its user, with no word of who wrote it.
	entry.Message = "gpu-shared: " + entry.Message
	return nil
}
