package main

import (
	"cmp"
	"slices"
	"strings"
)

// call is what we need of runc's command line. Checking it is left to runc.
type call struct {
	root      string
	log       string
	logFormat string
	logLevel  string
	// levelAt and levelEnd are where --log-level and its value stand in the command line.
	levelAt, levelEnd int
	verb              string
	bundle            string
	config            string // crun's, for a spec that is not the bundle's config.json
	id                string
}

// switches are the global flags of runc and crun that take no value. Any other is taken to have
// one, since a value that passed for the verb would let a container start with no share.
var switches = []string{"debug", "systemd-cgroup", "help", "h", "usage", "version", "v", "V"}

// valueFlags are the flags that take a value, among those of the verbs that create a container.
var valueFlags = []string{
	"bundle", "b", "config", "f", "console-socket", "pidfd-socket", "pid-file", "preserve-fds",
	"image-path", "work-path", "manage-cgroups-mode", "empty-ns", "lsm-profile", "lsm-mount-context", "network-lock",
}

func parseCall(args []string) call {
	var c call
	wanted := map[string]*string{
		"root": &c.root, "log": &c.log, "log-format": &c.logFormat, "bundle": &c.bundle, "b": &c.bundle, "config": &c.config, "f": &c.config,
	}
	flagsEnded := false
	for i := 0; i < len(args); i++ {
		if args[i] == "--" {
			flagsEnded = c.verb != ""
			continue
		}
		if flagsEnded || !strings.HasPrefix(args[i], "-") {
			if c.verb != "" {
				c.id = args[i]
			} else if c.verb = args[i]; !verbCreates(c.verb) {
				break
			}
			continue
		}
		name, value, joined := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		at := i
		if !joined && i+1 < len(args) && c.takesValue(name, args[i+1]) {
			i++
			value = args[i]
		}
		if field := wanted[name]; field != nil {
			*field = value
		}
		switch {
		case c.verb != "":
		case name == "log-level":
			c.logLevel, c.levelAt, c.levelEnd = value, at, i+1
		case name == "debug" && value != "false": // containerd gives it when it logs at that level itself
			c.logLevel = cmp.Or(c.logLevel, "debug")
		}
	}
	return c
}

// takesValue reports whether next is the value of the flag before it.
func (c call) takesValue(flag, next string) bool {
	switch {
	case c.verb != "":
		return slices.Contains(valueFlags, flag)
	case flag == "root" || flag == "log":
		return true
	default:
		return !slices.Contains(switches, flag) && !verbCreates(next) && !strings.HasPrefix(next, "-")
	}
}

// argsFor gives the command line for a runtime. Only crun has a --log-level of its own.
func (c call) argsFor(runtime string, args []string) []string {
	if runtime == "crun" {
		return args
	}
	return slices.Concat(args[:c.levelAt], args[c.levelEnd:])
}

func verbCreates(verb string) bool {
	return verb == "create" || verb == "run" || verb == "restore"
}

func (c call) creates() bool {
	return verbCreates(c.verb) && c.id != ""
}
