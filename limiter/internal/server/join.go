package server

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// cuda-intercept/common/join.h defines this exchange. A process says only which cards it sees; who it is comes from the kernel.
const (
	uuidSize                                      = 16
	answerShare, answerNone, answerWait, answerNo = "S", "N", "W", "R"
)

// ServeJoins tells the libraries of `setup host` which share their process is in, until ctx ends.
func ServeJoins(ctx context.Context, listener *net.UnixListener, backend Backend, journal *events.Journal) {
	serveJoins(ctx, listener, backend, journal, func() bool { return true })
}

// ServeAbstractJoins is ServeJoins for programs that cannot see the host's files. It answers only after `setup host`.
func ServeAbstractJoins(ctx context.Context, stateDir string, backend Backend, journal *events.Journal) {
	retry.Until(ctx, time.Second, func() bool {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: layout.AbstractSocket, Net: "unix"})
		if err == nil {
			serveJoins(ctx, listener, backend, journal, func() bool { return layout.ServesHost(stateDir) })
		} else if layout.ServesHost(stateDir) {
			journal.AddSeldom("abstract", client.Event{
				Kind: client.EventWarning, Message: fmt.Sprintf("programs in Apptainer get no share: %v; end the process that `ss -xlp` shows there", err),
			})
		}
		return err == nil
	})
}

func serveJoins(ctx context.Context, listener *net.UnixListener, backend Backend, journal *events.Journal, wanted func() bool) {
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	peers := newPeers(listener, journal, user.LookupGroup)
	for ctx.Err() == nil {
		if conn, err := peers.Accept(); err != nil {
			retry.Sleep(ctx, time.Second/10) // it may be out of descriptors
		} else if wanted() {
			go conn.(*peer).join(ctx, backend)
		} else {
			_ = conn.Close()
		}
	}
}

func (p *peer) join(ctx context.Context, backend Backend) {
	defer p.Close()
	_ = p.SetDeadline(time.Now().Add(ioTimeout)) // it fails only once closed
	question, err := io.ReadAll(io.LimitReader(p, share.MaxGPUs*uuidSize))
	if err != nil || len(question)%uuidSize != 0 || !p.admitted() {
		return
	}
	var cards []string
	for uuid := range slices.Chunk(question, uuidSize) {
		cards = append(cards, gpu.SpellUUID(uuid))
	}
	n, err := backend()
	if err != nil {
		p.answer(answerWait)
		return
	}
	switch dir, err := n.Join(ctx, p.caller, cards); {
	case ctx.Err() != nil:
		p.answer(answerWait)
	case err != nil:
		p.answer(answerNo + err.Error())
	case dir == "":
		p.answer(answerNone)
	default:
		p.answerWithPages(dir)
	}
}

// answerWithPages sends handles that give no access by themselves: the process opens each anew, with its own rights.
func (p *peer) answerWithPages(dir string) {
	var fds []int
	for _, name := range []string{pages.LimitsFile, pages.UsageFile} {
		page, err := os.OpenFile(filepath.Join(dir, name), unix.O_PATH|unix.O_NOFOLLOW, 0)
		if err != nil {
			p.answer(fmt.Sprintf("%sthe share's pages are lost (%v); start the program again", answerNo, err))
			return
		}
		defer page.Close()
		fds = append(fds, int(page.Fd()))
	}
	p.answer(answerShare+dir, fds...)
}

func (p *peer) answer(text string, fds ...int) {
	var rights []byte
	if fds != nil {
		rights = unix.UnixRights(fds...)
	}
	_, _, _ = p.WriteMsgUnix([]byte(text), rights, nil) // it fails only if the peer has gone
}
