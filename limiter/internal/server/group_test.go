package server

import (
	"context"
	"errors"
	"net"
	"os/user"
	"path/filepath"
	"testing"

	"gpu-shared.io/gpu-shared/internal/layout"
)

func TestSlowGroupLookUpStallsNeitherAcceptNorReading(t *testing.T) {
	socket := &net.UnixAddr{Name: filepath.Join(t.TempDir(), "s"), Net: "unix"}
	listener, err := net.ListenUnix("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	asked := make(chan struct{})
	peers := newPeers(listener, nil, func(string) (*user.Group, error) {
		close(asked)
		<-t.Context().Done()
		return nil, t.Context().Err()
	})
	accept := func() *peer {
		client, err := net.DialUnix("unix", nil, socket)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = client.Close() })
		_, _ = client.Write([]byte("G"))
		conn, err := peers.Accept()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		p := conn.(*peer)
		p.caller.Admin = false // the test's own user is one
		return p
	}

	ctx, giveUp := context.WithCancel(t.Context())
	first, answer := accept(), make(chan error)
	go func() {
		_, err := first.identify(ctx)
		answer <- err
	}()
	<-asked
	if n, err := accept().Read(make([]byte, 1)); n != 1 {
		t.Errorf("reading the next connection gave %v", err)
	}
	giveUp()
	if err := <-answer; err == nil {
		t.Error("a caller whose groups are unknown was identified")
	}
}

func TestGroupFollowsNSSAndOutlastsItsFailures(t *testing.T) {
	g := new(group)
	for i, step := range []struct {
		found  *user.Group
		err    error
		member bool
	}{
		{err: user.UnknownGroupError(layout.Group)},
		{found: &user.Group{Gid: "7"}, member: true},
		{err: errors.New("the directory is down"), member: true},
		{found: &user.Group{Gid: "8"}},
	} {
		g.lookup = func(string) (*user.Group, error) { return step.found, step.err }
		_, _ = g.refresh() // has would not wait long for it
		if member, err := g.has(t.Context(), []uint32{1, 7}); err != nil || member != step.member {
			t.Errorf("step %d gives %v, %v", i, member, err)
		}
	}
}
