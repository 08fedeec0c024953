package unixhttp

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestCallsReachAStandardServer(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	_, _, err := Do(t.Context(), time.Minute, socket, "GET", "/", nil)
	if _, is := errors.AsType[DialError](err); !is || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("with no server the error is %v", err)
	}

	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	hanging, giveUp := context.WithCancel(t.Context())
	mux := http.NewServeMux()
	mux.HandleFunc("POST /echo", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	})
	mux.HandleFunc("/hang", func(_ http.ResponseWriter, r *http.Request) { giveUp(); <-r.Context().Done() })
	mux.HandleFunc("/crash", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	go func() { _ = http.Serve(listener, mux) }()
	defer listener.Close()

	long := strings.Repeat("\r\n\r\n%s", 100_000) // HTTP/1.1 would send this in chunks
	if status, answer, err := Do(t.Context(), time.Minute, socket, "POST", "/echo", []byte(long)); status != OK || string(answer) != long {
		t.Errorf("the echo gave %q, %d bytes, %v", status, len(answer), err)
	}
	if status, _, err := Do(t.Context(), time.Minute, socket, "GET", "/none", nil); status != "404 Not Found" {
		t.Errorf("an unknown route gave %q, %v", status, err)
	}
	if _, _, err := Do(t.Context(), time.Minute, socket, "GET", "/crash", nil); !errors.Is(err, io.EOF) {
		t.Errorf("a server that closes without answering gave %v", err)
	}
	if _, _, err := Do(hanging, time.Minute, socket, "GET", "/hang", nil); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled call gave %v", err)
	}
}
