package main

import (
	"strings"
	"testing"
)

func TestOnlyCallsThatCreateAContainerAreEdited(t *testing.T) {
	for line, want := range map[string]call{
		"--root /r --log /l --log-format json create --bundle /b --pid-file /p id": {log: "/l", logFormat: "json", verb: "create", bundle: "/b", id: "id"},
		"--systemd-cgroup --log=/l run -d -b=/b create":                            {log: "/l", verb: "run", bundle: "/b", id: "create"},
		"create id --bundle /b --no-pivot":                                         {verb: "create", bundle: "/b", id: "id"},
		"restore --image-path /i id":                                               {verb: "restore", id: "id"},
		"--root create start create":                                               {verb: "start"},
		"exec id create --bundle /b":                                               {verb: "exec"},
		"--cgroup-manager systemd --log-level error create id":                     {verb: "create", id: "id"},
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
