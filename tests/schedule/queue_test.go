package schedule

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestRequestForTwoCardsKeepsNoRoomWhileOneNeedsAReset(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	holder := start(t, node, "memory=10Gi devices=1")
	both := enqueue(t, node, "both", "memory=10Gi gpus=2")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[1].NeedsReset = true })
	lab.Await(t, "the card to be withheld", func() bool { return node.Status().GPUs[1].Problem != "" })
	holder.Close()
	lab.Output(t, node.Exec(lab.Keys("memory=10Gi"), "true"))
	node.AwaitQueued("both", client.WaitCard)

	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[1].NeedsReset = false })
	both.Must("pid")
}

// grantService books a share as for a container with a restart policy.
func grantService(t *testing.T, node *lab.Node, keys string) share.Share {
	t.Helper()
	ask := client.Ask{Owner: share.Owner{Kind: share.KindContainer, ID: "0123abcd", Name: "chatbot"}, Restarts: true}
	for key, value := range lab.Keys(keys) {
		lab.Check(t, ask.Request.Set(key, value))
	}
	grant, err := client.New(node.StateDir()).Grant(t.Context(), ask)
	lab.Check(t, err)
	return grant.Share
}

func TestSmallServiceLeavesTheLargeCardToLargeRequests(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100,rtx6000,t4,rtx2080ti")
	if got := grantService(t, node, "memory=6Gi").GPUs[0].UUID; got != node.Sim.Cards()[3].UUID {
		t.Fatalf("the service is on %s, and not on the smallest card", got)
	}
	first := start(t, node, "memory=36Gi")
	second := enqueue(t, node, "second", "memory=24Gi")
	first.Close()
	second.Must("pid")
}

func TestRequestBehindAServiceNamesItAndLeavesTheCardToOthers(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100,rtx6000,t4,rtx2080ti")
	service := grantService(t, node, "memory=6Gi devices=0")
	large := enqueue(t, node, "large", "memory=36Gi")
	lab.Output(t, node.Exec(lab.Keys("memory=24Gi"), "true"))
	if behind := node.AwaitQueued("large", client.WaitService).Behind; behind != service.Owner {
		t.Errorf("it waits behind %v, want %v", behind, service.Owner)
	}
	if text := lab.Output(t, node.CLI("status")); !regexp.MustCompile(`large.*chatbot`).MatchString(text) {
		t.Errorf("the waiter's line does not name the service:\n%s", text)
	}
	lab.Check(t, client.New(node.StateDir()).Release(t.Context(), service.ID))
	large.Must("pid")
}

func TestRequestsGoOnWaitingWhileTheStateFolderIsFull(t *testing.T) {
	t.Parallel()
	lab.NeedSandbox(t)
	node := lab.NewNode(t, "t4")
	lab.Check(t, os.MkdirAll(node.StateDir(), 0o755))
	lab.Check(t, unix.Mount("small", node.StateDir(), "tmpfs", 0, "size=1m,mode=755"))
	node.StartDaemon()
	// An outsider's end, unlike a share's, frees nothing in the folder.
	outsider := probe.Start(t, node.Command(lab.Built(t, "test/probe"))).Hold(12 * GiB)
	early := enqueue(t, node, "early", "memory=6Gi")
	filler := filepath.Join(node.StateDir(), "filler")
	if err := os.WriteFile(filler, make([]byte, MiB), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the folder gave %v", err)
	}
	outsider.Close()
	late := probe.Launch(t, node.Exec(lab.Keys("memory=6Gi wait=forever")))
	lab.Start(t, node.Exec(lab.Keys("memory=1Gi wait=2s"), "true")).Wait() // by its end, the others have had their turn

	lab.Check(t, os.Remove(filler))
	early.Hold(GiB)
	late.Hold(GiB)
}

func TestRequestHasOneIDFromTheQueueToTheHistory(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	holder := start(t, node, "memory=12Gi")
	job := enqueue(t, node, "job", "memory=12Gi")
	id := node.AwaitQueued("job").ID
	holder.Close()
	job.Must("pid")
	lab.Output(t, node.CLI("stop", string(id)))
	job.Wait()
	lab.Await(t, "its record", func() bool { return len(node.History()) == 2 })
	for _, r := range node.History() {
		if r.Name == "job" && (r.Share != id || r.End != history.Stopped) {
			t.Errorf("its record is %+v, want that of %s, stopped", r, id)
		}
	}
}
