// Package users tests a shared server: real Unix users, their quotas, the queue, and the history.
package users

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

type server struct {
	*lab.Node
	t lab.TB
}

func startServer(t lab.TB, cards, config string) server {
	t.Helper()
	lab.AddUsers(t)
	node := lab.NewNode(t, cards)
	node.Configure(config)
	node.StartDaemon()
	return server{node, t}
}

// exec gives a user's `gpu-shared exec`, with keys such as "memory=4Gi wait=1m".
func (s server) exec(user, keys string, program ...string) *exec.Cmd {
	return lab.As(user, s.Exec(lab.Keys(keys), program...))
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
