// Package unixhttp makes one HTTP call on a Unix socket.
//
// It speaks HTTP/1.0, in which an answer is a head and then plain bytes until the
// server closes. So it needs no net/http, whose initialisation each container's
// start would pay for four times: twice in the wrapper, and twice in the hook.
package unixhttp

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"time"
)

// OK is the status of a call that succeeded.
const OK = "200 OK"

// DialError means that nothing could be reached at the socket.
type DialError struct{ error }

func (e DialError) Unwrap() error { return e.error }

// Do sends a request, and gives the answer's status and body. The path must be escaped.
func Do(ctx context.Context, timeout time.Duration, socket, method, path string, body []byte) (status string, answer []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return "", nil, cmp.Or[error](ctx.Err(), DialError{err})
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	// A server that turns us away may answer and close without reading, so only the answer counts.
	_, _ = fmt.Fprintf(conn, "%s %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s", method, path, len(body), body)
	all, err := io.ReadAll(conn)
	head, answer, whole := bytes.Cut(all, []byte("\r\n\r\n"))
	if !whole || err != nil && ctx.Err() != nil {
		return "", nil, cmp.Or(ctx.Err(), err, io.EOF)
	}
	line, _, _ := strings.Cut(string(head), "\r\n")
	_, status, _ = strings.Cut(line, " ")
	return status, answer, nil
}
