package node

import (
	"context"
	"path/filepath"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Join gives the folder of the pages that a program on the host is to use, or "" if it is to have the bare driver.
// A program that has no share gets one of its own, once it names the cards that CUDA shows it.
func (n *Node) Join(ctx context.Context, caller Caller, cards []string) (dir string, err error) {
	if caller.Process.PID == 0 {
		return "", admit.Refuse(client.CodeForbidden, "the daemon cannot see this process; run the daemon in the host's pid namespace")
	}
	tenants := n.store.Tenants()
	switch t := tenants.Get(tenants.Of(caller.Process.PID)); {
	case t != nil && (t.NoLibrary || t.Share.Partitioned()):
		return "", nil
	case len(cards) == 0 && (t == nil || t.Share.Owner.Kind == share.KindProcess):
		return "", nil
	case t != nil && !t.Leaving():
		return n.shares.Dir(t.Share.ID), nil
	}
	process, err := caller.Process.Open()
	if err != nil {
		return "", err
	}
	defer process.Close()
	// Or else a container that has the host's network, and no GPU, could book memory.
	if !process.MayHoldDriver() {
		return "", admit.Refuse(client.CodeForbidden, "only a process that has started CUDA gets a share by itself")
	}
	args := proc.CommandLine(process.PID)
	owner := share.Owner{Kind: share.KindProcess, ID: strconv.Itoa(process.PID), Name: shorten(programName(process.Command, args))}
	grant, err := n.answer(ctx, caller, client.Ask{Owner: owner, Visible: cards, Command: text.Command(args)})
	if client.CodeOf(err) == client.CodeNoRequest {
		return "", nil
	}
	return n.shares.Dir(grant.Share.ID), err
}

// programName tells one user's Python programs apart, by their scripts.
func programName(command string, args []string) string {
	if strings.HasPrefix(command, "python") {
		for _, arg := range args {
			if strings.HasSuffix(arg, ".py") {
				return filepath.Base(arg)
			}
		}
	}
	return command
}
