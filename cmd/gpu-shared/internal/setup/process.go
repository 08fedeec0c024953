package setup

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

// process is an engine's running daemon.
type process struct {
	pid     int
	program string
	args    []string
	env     []string
	started time.Time
}

// findDaemon gives the file that the node's daemon of that name reads, and its
// process if it runs. With a config, only a daemon that reads that file counts.
func findDaemon(name, config, usual string, flags ...string) (string, *process) {
	all, _ := procfs.AllProcs() // with no /proc, nothing is known to run
	for _, p := range all {
		if comm, _ := p.Comm(); comm != name || !onHost(p) {
			continue
		}
		found := &process{pid: p.PID}
		args, errArgs := p.CmdLine()
		stat, errStat := p.Stat()
		cwd, errCwd := p.Cwd()
		if errArgs != nil || errStat != nil || errCwd != nil || len(args) == 0 {
			continue
		}
		found.args = args[1:]
		found.program, _ = p.Executable()
		found.env, _ = p.Environ()
		seconds, _ := stat.StartTime()
		found.started = time.UnixMilli(int64(seconds * 1000))

		file := usual
		for _, value := range found.values(flags...) {
			if file = filepath.Clean(value); !filepath.IsAbs(value) {
				file = filepath.Join(cwd, value)
			}
		}
		if file == config || config == "" && !generated(file) {
			return file, found
		}
	}
	return cmp.Or(config, usual), nil
}

// onHost leaves out the engines that run inside containers, and users' rootless ones.
func onHost(p procfs.Proc) bool {
	if status, err := p.NewStatus(); err != nil || status.UIDs[0] != 0 {
		return false
	}
	return !slices.ContainsFunc([]string{"root", "ns/pid", "ns/user"}, func(link string) bool {
		theirs, _ := os.Stat(fmt.Sprintf("/proc/%d/%s", p.PID, link))
		ours, _ := os.Stat("/proc/self/" + link)
		return !os.SameFile(theirs, ours)
	})
}

// generated is true of a config that another program, such as dockerd or k3s, writes at each start.
func generated(path string) bool {
	return slices.ContainsFunc([]string{"/run/", "/var/run/", "/var/lib/"}, func(dir string) bool { return strings.HasPrefix(path, dir) })
}

// startedBefore is false of a daemon that is not running.
func (p *process) startedBefore(t time.Time) bool {
	const slack = time.Second // the kernel gives its time of boot in whole seconds
	return p != nil && t.After(p.started.Add(slack))
}

// values gives what the daemon was given for a flag with any of these names.
func (p *process) values(names ...string) []string {
	if p == nil {
		return nil
	}
	var values []string
	for i, arg := range p.args {
		name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		switch {
		case !strings.HasPrefix(arg, "-") || !slices.Contains(names, name):
		case joined:
			values = append(values, value)
		case i+1 < len(p.args):
			values = append(values, p.args[i+1])
		}
	}
	return values
}
