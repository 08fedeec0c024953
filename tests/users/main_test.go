// Package users tests a shared server: real Unix users, their quotas, the queue, and the history.
package users

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB

	group = 4000
)

// All but mallory are in the group gpu-shared.
var uids = map[string]uint32{"alice": 4001, "bob": 4002, "carol": 4003, "mallory": 4004}

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// addUsers writes to the sandbox's own /etc.
var addUsers = sync.OnceValue(func() error {
	script := fmt.Sprintf("sed -i /^gpu-shared:/d /etc/group; echo gpu-shared:x:%d: >>/etc/group", group)
	for name, uid := range uids {
		script += fmt.Sprintf("; sed -i /^%s:/d /etc/passwd; echo %[1]s:x:%d:%[2]d::/:/bin/sh >>/etc/passwd", name, uid)
	}
	return exec.Command("sh", "-ec", script).Run()
})

type server struct {
	*lab.Node
	t lab.TB
}

func startServer(t lab.TB, cards, config string) server {
	t.Helper()
	lab.NeedSandbox(t)
	lab.Check(t, addUsers())
	node := lab.NewNode(t, cards)
	node.Configure(config)
	node.StartDaemon()
	return server{node, t}
}

func as(user string, cmd *exec.Cmd) *exec.Cmd {
	switch user {
	case "root":
		return cmd
	case "mallory":
		return lab.AsUser(cmd, uids[user])
	}
	return lab.AsUser(cmd, uids[user], group)
}

// exec gives a user's `gpu-shared exec`, with keys such as "memory=4Gi wait=1m".
func (s server) exec(user, keys string, program ...string) *exec.Cmd {
	return as(user, s.Exec(lab.Keys(keys), program...))
}

// submit starts a job that runs until it is stopped, and waits until it runs or is in the queue.
func (s server) submit(user, name, keys string) *lab.Process {
	s.t.Helper()
	p := lab.Start(s.t, s.exec(user, keys+" wait=forever name="+name, "sh", "-c", "echo running; exec sleep 1000"))
	lab.Await(s.t, name+" to run or to wait", func() bool { return p.Stdout()+p.Stderr() != "" })
	return p
}

// await waits until the names of the shares, and after a bar those in the queue, are as given.
func (s server) await(want string) client.Status {
	s.t.Helper()
	var status client.Status
	var last string
	defer func() {
		if last != want {
			s.t.Logf("the node has %q", last)
		}
	}()
	lab.Await(s.t, want, func() bool {
		status = s.Status()
		var names []string
		for _, share := range status.Shares {
			names = append(names, share.Owner.Name)
		}
		names = append(names, "|")
		for _, w := range status.Queue {
			names = append(names, w.Owner.Name)
		}
		last = strings.Join(names, " ")
		return last == want
	})
	return status
}

func checkEnds(t *testing.T, p *lab.Process, status int, words ...string) {
	t.Helper()
	if got := p.Wait(); got != status {
		t.Errorf("it ended with status %d, want %d", got, status)
	}
	lab.CheckHas(t, p.Stderr(), words...)
}

func withEnv(cmd *exec.Cmd, dir string) *exec.Cmd {
	cmd.Env = append(cmd.Env, "PATH="+dir+":"+os.Getenv("PATH"))
	return cmd
}
