package main

import (
	"slices"
	"strings"
)

// call is what we need of runc's command line. Checking it is left to runc.
type call struct {
	log       string
	logFormat string
	verb      string
	bundle    string
	id        string
}

// valueFlags are the flags that take a value, among runc's global ones and those
// of the verbs that create a container.
var valueFlags = []string{
	"log", "log-format", "root", "criu", "rootless",
	"bundle", "b", "console-socket", "pidfd-socket", "pid-file", "preserve-fds",
	"image-path", "work-path", "manage-cgroups-mode", "empty-ns", "lsm-profile", "lsm-mount-context",
}

func parseCall(args []string) call {
	var c call
	wanted := map[string]*string{"log": &c.log, "log-format": &c.logFormat, "bundle": &c.bundle, "b": &c.bundle}
	for i := 0; i < len(args); i++ {
		if !strings.HasPrefix(args[i], "-") {
			if c.verb != "" {
				c.id = args[i]
			} else if c.verb = args[i]; !c.verbCreates() {
				break
			}
			continue
		}
		name, value, joined := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		if !joined && slices.Contains(valueFlags, name) && i+1 < len(args) {
			i++
			value = args[i]
		}
		if field := wanted[name]; field != nil {
			*field = value
		}
	}
	return c
}

func (c call) verbCreates() bool {
	return c.verb == "create" || c.verb == "run" || c.verb == "restore"
}

func (c call) creates() bool {
	return c.verbCreates() && c.id != ""
}
