package mig

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestOneDockerRunGetsAPartitionWhereItCanAndASoftShareElsewhere(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	type got struct {
		as    string
		total uint64
	}
	partition := got{"0 1g.10gb", 9856 * MiB}
	for models, wants := range map[string][]got{
		"a100+mig":           {partition},
		"rtx2080ti":          {{"0 soft", 8 * GiB}},
		"a100+mig,rtx2080ti": {partition, partition, partition, partition, {"1 soft", 8 * GiB}},
	} {
		t.Run(models, func(t *testing.T) {
			node := lab.StartNode(t, models)
			docker := node.Docker("26")
			var probes []*probe.Probe
			for i, want := range wants {
				name := fmt.Sprint("job", i)
				p := run(t, docker, name, memory("8Gi"))
				equal(t, name, got{heldAs(t, node, name), p.MemInfo().Total}, want)
				p.Alloc(7 * GiB)
				p.Refused(3 * GiB)
				probes = append(probes, p)
			}
			for _, p := range probes {
				p.Close()
			}
			node.AwaitEmpty()
			awaitLayout(t, node, "")
		})
	}
}

func TestSevenSmallContainersFillAnA100AndThenAFullOneFits(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	runc := node.Runc()
	var small []*probe.Probe
	for i := range 7 {
		small = append(small, run(t, runc, fmt.Sprint("small", i), memory("2Gi")))
		small[i].Fill()
	}
	refused(t, runc, memory("2Gi"), "A100", "room for no more partitions", "gpu-shared status")
	lab.CheckHas(t, lab.Output(t, node.CLI("mig", "list")), "MIG on", strings.Repeat("| 1g.5gb ", 7)+"|   .    |", `container "small6"`)

	for _, p := range small {
		p.Close()
	}
	equal(t, "the total", run(t, runc, "full", memory("100%")).MemInfo().Total, 40192*MiB)
	equal(t, "the layout", layout(node), "7g.40gb@0")
}

func TestRequestGetsTheSmallestProfileThatCoversIt(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a30+mig,a100+mig,h100+mig")
	runc := node.Runc()
	for i, c := range []struct {
		request lab.Request
		want    string
	}{
		{lab.Request{"devices": "0", "memory": "6Gi"}, "0 2g.12gb"}, // a 1g.6gb has less than its name says
		{lab.Request{"devices": "0", "memory": "25%"}, "0 1g.6gb"},
		{lab.Request{"devices": "1", "memory": "4Gi", "compute": "30%"}, "1 3g.20gb"},
		{lab.Request{"devices": "1", "compute": "50%"}, "1 4g.20gb"},
		{lab.Request{"devices": "2", "memory": "12Gi"}, "2 1g.20gb"},
		{lab.Request{"devices": "2", "memory": "1Gi", "compute": "25"}, "2 2g.20gb"},
		{lab.Request{"memory": "4Gi"}, "1 1g.5gb"},
	} {
		p := run(t, runc, fmt.Sprint("job", i), c.request)
		equal(t, fmt.Sprint("the share for ", c.request), heldAs(t, node, fmt.Sprint("job", i)), c.want)
		p.Close()
	}
}

func TestWhatNoPartitionCanServeGoesSoftUnlessItInsists(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig,t4,t4")
	runc := node.Runc()
	for key, value := range map[string]string{"compute-limit": "50", "gpus": "2", "isolation": "soft"} {
		p := run(t, runc, key, lab.Request{"memory": "1Gi", key: value})
		lab.CheckHas(t, heldAs(t, node, key), "soft")
		p.Close()
	}
	refused(t, runc, lab.Request{"memory": "1Gi", "isolation": "mig", "compute-limit": "50"}, "compute-limit")
	refused(t, runc, lab.Request{"memory": "1Gi", "isolation": "soft", "devices": "0"}, "MIG mode", "isolation=auto")

	run(t, runc, "half", lab.Request{"compute": "50", "isolation": "mig"})
	refused(t, runc, lab.Request{"memory": "30Gi", "isolation": "mig"}, "room for a 3g.20gb partition at most", "GPU 1 (Tesla T4) is not in MIG mode")
	lab.Fails(t, node.CLI("set", "half", "--memory", "1Gi"), "cannot be resized")
}

func TestContainerOpensItsOwnPartitionsNodesAndNoOthers(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,a100+mig")
	runc := node.Runc()
	tenant := run(t, runc, "tenant", memory("4Gi"))
	run(t, runc, "neighbour", memory("4Gi"))
	nodes := func(container string) []string {
		return strings.Fields(lab.Output(t, runc.Exec(container, "sh", "-c", "echo /dev/nvidia[0-9]* /dev/nvidia-caps/*")))
	}
	own, others := nodes("tenant"), nodes("neighbour")
	if len(own) != 3 || own[0] != fmt.Sprint("/dev/nvidia", node.Sim.Cards()[1].Minor) {
		t.Fatalf("its nodes are %v", own)
	}
	for _, path := range others[1:] {
		var device unix.Stat_t
		lab.Check(t, unix.Stat(node.Sim.Root()+path, &device))
		lab.Output(t, runc.Exec("tenant", "mknod", path, "c", fmt.Sprint(unix.Major(device.Rdev)), fmt.Sprint(unix.Minor(device.Rdev))))
		if _, err := tenant.Do("open %s", path); !errors.Is(err, probe.Code(syscall.EPERM)) {
			t.Errorf("opening the neighbour's %s gave %v", path, err)
		}
	}

	user := probe.Start(t, runc.Command("exec", "--user=1000", "tenant", lab.ProbePath))
	equal(t, "the devices that a user sees", len(user.UUIDs()), 1)
	equal(t, "their total", user.Total(0), 4864*MiB)
}

func TestExecGetsAPartitionThroughTheDaemonAndNeverWithout(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "a100+mig")
	lab.Fails(t, node.Exec(memory("4Gi")), "MIG mode", "daemon")
	equal(t, "the layout", layout(node), "")

	node.StartDaemon()
	other := probe.Start(t, node.Exec(memory("4Gi"))).Context(0)
	p := probe.Start(t, node.Exec(memory("15Gi"))).Context(0)
	equal(t, "the total", p.MemInfo().Total, 19968*MiB)
	p.Close()
	other.Close()
	awaitLayout(t, node, "")
}
