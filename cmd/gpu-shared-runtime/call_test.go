package main

import (
	"strings"
	"testing"
)

func TestOnlyCallsThatCreateAContainerAreEdited(t *testing.T) {
	for line, want := range map[string]call{
		"--root /r --log /l --log-format json create --bundle /b --pid-file /p id": {root: "/r", log: "/l", logFormat: "json", verb: "create", bundle: "/b", id: "id"},
		"--systemd-cgroup --log=/l run -d -b=/b create":                            {log: "/l", verb: "run", bundle: "/b", id: "create"},
		"create id --bundle /b --no-pivot":                                         {verb: "create", bundle: "/b", id: "id"},
		"restore --image-path /i id":                                               {verb: "restore", id: "id"},
		"--root create start create":                                               {root: "create", verb: "start"},
		"exec id create --bundle /b":                                               {verb: "exec"},
		"--cgroup-manager systemd create id":                                       {verb: "create", id: "id"},
		"--new-switch --new-flag 3 --new-switch run id":                            {verb: "run", id: "id"},
		"create -b /b -- -id":                                                      {verb: "create", bundle: "/b", id: "-id"},
		"run -f other.json id":                                                     {verb: "run", config: "other.json", id: "id"},
		"create --help":                                                            {verb: "create"},
		"--version":                                                                {},
	} {
		if got := parseCall(strings.Fields(line)); got != want || got.creates() != (want.id != "") {
			t.Errorf("%q gives %+v, want %+v", line, got, want)
		}
	}
}

func TestLogLevelIsKeptFromRuncAndPassedToCrun(t *testing.T) {
	for _, c := range []struct{ line, level, forRunc string }{
		{"--root /r --log-level debug create id", "debug", "--root /r create id"},
		{"--log-level=error --debug kill id", "error", "--debug kill id"},
		{"--debug start id", "debug", "--debug start id"},
		{"exec id server --log-level debug", "", "exec id server --log-level debug"},
	} {
		args := strings.Fields(c.line)
		call := parseCall(args)
		runc, crun := strings.Join(call.argsFor("runc", args), " "), strings.Join(call.argsFor("crun", args), " ")
		if call.logLevel != c.level || runc != c.forRunc || crun != c.line {
			t.Errorf("%q gives the level %q, %q for runc and %q for crun", c.line, call.logLevel, runc, crun)
		}
	}
}
