package node

import (
	"os/exec"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestDaemonsRefusalsAreEvents(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	run(t, runc, "first", memory("12Gi"))
	lab.Fails(t, runc.Run(lab.Container{Name: "late", Request: memory("8Gi")}))
	lab.Fails(t, node.Exec(lab.Request{"memory": "1Gi", "devices": "7"}, "true"))
	events := node.Events(client.EventRefused)
	if len(events) != 2 || events[0].Owner.ID != "late" {
		t.Fatalf("the events are %+v", events)
	}
	lab.CheckHas(t, events[0].Message, `container "late"`, "8Gi", "free of")
	lab.CheckHas(t, events[1].Message, `exec "true"`, `no GPU "7"`)
}

func TestDebugLogGivesEachCardsReason(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "p4,t4,rtx6000,a100")
	lab.Fails(t, node.CLI("--log-level", "loud", "daemon"), "not a log level", "debug")
	node.StartDaemon("--log-level", " DEBUG")
	run(t, node.Runc(), "tenant", lab.Request{"memory": "10Gi", "devices": "0,1,2"}).Close()
	node.AwaitEmpty()
	lab.AwaitHas(t, node.Daemon.Stderr,
		"not chosen: GPU 0 (Tesla P4) has 7.92Gi free",
		"other cards suit better (pack is false): GPU 2",
		`"chosen: GPU 1`,
		"GPU 3 (A100-SXM4-40GB) is not among the devices",
		"draining: ")
}

// connect has a user hold connections to the daemon until the test ends.
func connect(t *testing.T, node *lab.Node, uid uint32, count string) {
	t.Helper()
	const script = `use IO::Socket::UNIX; $| = 1;
		my @held = map { IO::Socket::UNIX->new($ARGV[0]) or die $! } 1..$ARGV[1];
		print $_ "GET /v1/events?after=1000000&wait=true HTTP/1.0\r\n\r\n" for @held;
		print "held"; sleep`
	p := lab.Start(t, lab.AsUser(exec.Command("perl", "-e", `$SIG{PIPE} = "IGNORE";`+script, node.StateDir()+"/daemon.sock", count), uid))
	lab.Await(t, "the connections", func() bool { return p.Stdout() != "" || p.Exited() })
}

func TestConnectionLimitsAreNamedAndSpareThoseWhoMayBook(t *testing.T) {
	t.Parallel()
	const gid, member, stranger = 4242, 1000, 2000
	node := lab.StartNode(t, "t4")
	lab.Output(t, node.Command("groupadd", "--force", "--gid", "4242", "gpu-shared"))
	connect(t, node, stranger, "320")
	lab.Fails(t, lab.AsUser(node.CLI("status"), stranger), "uid 2000 has 320 connections")
	lab.Await(t, "the log", func() bool { return strings.Contains(node.Daemon.Stderr(), "uid 2000 has 320 connections") })

	for other := range uint32(6) {
		connect(t, node, stranger+1+other, "300")
	}
	lab.Fails(t, lab.AsUser(node.CLI("status"), stranger+10), "limit of 2048")
	lab.Output(t, lab.AsUser(node.Exec(memory("1Gi"), "true"), member, gid))
	lab.AwaitHas(t, node.Daemon.Stderr, "granted 1Gi")
}
