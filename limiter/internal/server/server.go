// Package server puts a node on a Unix socket, as limiter/client expects it.
package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os/user"
	"strconv"
	"time"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	maxBody   = 64 << 10
	eventWait = 30 * time.Second
	// ioTimeout bounds how long a peer that neither writes nor reads holds a connection.
	ioTimeout = 10 * time.Second
)

type (
	// callerKey holds the function that learns who makes a request. With none, it may only read.
	callerKey  struct{}
	servingKey struct{}
)

// Backend gives the node, or the reason why there is none yet.
type Backend func() (*node.Node, error)

// Serve answers on the listener until ctx ends, and then finishes the calls under way.
func Serve(ctx context.Context, listener *net.UnixListener, routes http.Handler, journal *events.Journal) error {
	// A call under way gets a moment to finish. Only waiting for events or in the queue ends at once.
	calls, stop := context.WithCancel(context.WithValue(context.WithoutCancel(ctx), servingKey{}, ctx))
	defer stop()
	server := &http.Server{
		Handler:     routes,
		BaseContext: func(net.Listener) context.Context { return calls },
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, callerKey{}, conn.(*peer).identify)
		},
		ReadHeaderTimeout: ioTimeout,
		IdleTimeout:       ioTimeout,
		ReadTimeout:       eventWait + ioTimeout,
		WriteTimeout:      eventWait + ioTimeout,
		MaxHeaderBytes:    8 << 10,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(newPeers(listener, journal, user.LookupGroup)) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	if server.Shutdown(grace) != nil {
		return server.Close()
	}
	return nil
}

// Handler gives the daemon's routes.
func Handler(backend Backend, journal *events.Journal) *http.ServeMux {
	mux := http.NewServeMux()
	nodeRoute(mux, backend, "GET /v1/status", func(n *node.Node, r *http.Request, _ node.Caller, _ noBody) (any, error) {
		return n.Status(r.Context()), nil
	})
	nodeRoute(mux, backend, "POST /v1/shares", func(n *node.Node, r *http.Request, caller node.Caller, ask client.Ask) (any, error) {
		return n.Grant(r.Context(), caller, ask)
	})
	nodeRoute(mux, backend, "POST /v1/shares/{id}/bindings", func(n *node.Node, r *http.Request, caller node.Caller, binding client.Binding) (any, error) {
		return struct{}{}, n.Bind(r.Context(), caller, share.ID(r.PathValue("id")), binding)
	})
	nodeRoute(mux, backend, "POST /v1/adoptions", func(n *node.Node, r *http.Request, caller node.Caller, adoption client.Adoption) (any, error) {
		return n.Adopt(r.Context(), caller, adoption)
	})
	nodeRoute(mux, backend, "PATCH /v1/shares/{name}", func(n *node.Node, r *http.Request, caller node.Caller, change client.Change) (any, error) {
		return n.Set(r.Context(), caller, r.PathValue("name"), change)
	})
	nodeRoute(mux, backend, "DELETE /v1/shares/{id}", func(n *node.Node, r *http.Request, caller node.Caller, _ noBody) (any, error) {
		var exitStatus *int
		if query := r.URL.Query(); query.Has("status") {
			status, err := strconv.ParseUint(query.Get("status"), 10, 8)
			if err != nil {
				return nil, admit.Refuse(client.CodeInvalid, "status must be an exit status, from 0 to 255")
			}
			exitStatus = new(int(status))
		}
		return struct{}{}, n.Release(r.Context(), caller, share.ID(r.PathValue("id")), exitStatus)
	})
	nodeRoute(mux, backend, "POST /v1/shares/{name}/stop", func(n *node.Node, r *http.Request, caller node.Caller, _ noBody) (any, error) {
		return n.Stop(r.Context(), caller, r.PathValue("name"))
	})
	nodeRoute(mux, backend, "POST /v1/stops", func(n *node.Node, r *http.Request, caller node.Caller, which client.Selection) (any, error) {
		return n.StopAll(r.Context(), caller, which)
	})
	nodeRoute(mux, backend, "PUT /v1/gpus/{name}/cordon", func(n *node.Node, r *http.Request, caller node.Caller, cordon client.Cordon) (any, error) {
		return n.Cordon(r.Context(), caller, r.PathValue("name"), &cordon)
	})
	nodeRoute(mux, backend, "DELETE /v1/gpus/{name}/cordon", func(n *node.Node, r *http.Request, caller node.Caller, _ noBody) (any, error) {
		return n.Cordon(r.Context(), caller, r.PathValue("name"), nil)
	})
	nodeRoute(mux, backend, "POST /v1/shares/{name}/park", func(n *node.Node, r *http.Request, caller node.Caller, _ noBody) (any, error) {
		return n.Park(r.Context(), caller, r.PathValue("name"))
	})
	nodeRoute(mux, backend, "POST /v1/shares/{name}/resume", func(n *node.Node, r *http.Request, caller node.Caller, _ noBody) (any, error) {
		return n.Resume(r.Context(), caller, r.PathValue("name"))
	})
	nodeRoute(mux, backend, "PUT /v1/gpus/{name}/mig", func(n *node.Node, r *http.Request, caller node.Caller, mode client.MIGMode) (any, error) {
		return n.SetMIGMode(r.Context(), caller, r.PathValue("name"), mode.Enabled)
	})
	route(mux, "POST /v1/events", func(_ *http.Request, caller node.Caller, notice client.Notice) (any, error) {
		if err := caller.MayActFor(notice.Owner); err != nil {
			return nil, err
		}
		if notice.Kind != client.EventRefused && notice.Kind != client.EventWarning {
			return nil, admit.Refuse(client.CodeInvalid, "a notice's kind must be refused or warning")
		}
		if !caller.Admin && !caller.Member {
			return nil, admit.Refuse(client.CodeForbidden, "only root and the group gpu-shared may record events")
		}
		journal.AddAbout(notice.Kind, notice.Owner, "", text.Plain(fmt.Sprintf("%.2000s", notice.Message)))
		return struct{}{}, nil
	})
	route(mux, "GET /v1/events", func(r *http.Request, _ node.Caller, _ noBody) (any, error) {
		query := r.URL.Query()
		after, err := strconv.ParseUint(query.Get("after"), 10, 64)
		if err != nil && query.Has("after") {
			return nil, admit.Refuse(client.CodeInvalid, "after must be the seq of an event, or 0")
		}
		var wait time.Duration
		if query.Get("wait") == "true" {
			wait = eventWait
		}
		ctx, cancel := context.WithTimeout(r.Context(), wait)
		defer cancel()
		if serving, ok := ctx.Value(servingKey{}).(context.Context); ok {
			defer context.AfterFunc(serving, cancel)()
		}
		return journal.After(ctx, after), nil
	})
	return mux
}

type noBody struct{}

// nodeRoute adds a route that needs the node.
func nodeRoute[In any](mux *http.ServeMux, backend Backend, pattern string, handle func(*node.Node, *http.Request, node.Caller, In) (any, error)) {
	route(mux, pattern, func(r *http.Request, caller node.Caller, in In) (any, error) {
		n, err := backend()
		if err != nil {
			return nil, admit.Refuse(client.CodeNotReady, "the daemon is waiting, because %v", err)
		}
		return handle(n, r, caller, in)
	})
}

// route adds a handler that takes and gives JSON.
func route[In any](mux *http.ServeMux, pattern string, handle func(*http.Request, node.Caller, In) (any, error)) {
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		var in In
		if _, none := any(in).(noBody); !none {
			decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBody))
			decoder.DisallowUnknownFields() // a newer client must not be half obeyed
			if err := decoder.Decode(&in); err != nil {
				reply(w, nil, admit.Refuse(client.CodeInvalid, "reading the request: %.300v", err))
				return
			}
		}
		var caller node.Caller
		// Anyone may read, so a reader need not wait for a look-up of its groups.
		if identify, ok := r.Context().Value(callerKey{}).(func(context.Context) (node.Caller, error)); ok && r.Method != http.MethodGet {
			var err error
			if caller, err = identify(r.Context()); err != nil {
				reply(w, nil, err)
				return
			}
		}
		out, err := handle(r, caller, in)
		// A call far back in the queue is held for minutes. This fails only if the peer has gone.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(ioTimeout))
		reply(w, out, err)
	})
}

var statusOf = map[client.Code]int{
	client.CodeInvalid:   http.StatusBadRequest,
	client.CodeNoRequest: http.StatusBadRequest,
	client.CodeForbidden: http.StatusForbidden,
	client.CodeNotFound:  http.StatusNotFound,
	client.CodeNoRoom:    http.StatusConflict,
	client.CodeTimedOut:  http.StatusConflict,
	client.CodeQueued:    http.StatusAccepted,
	client.CodeNotReady:  http.StatusServiceUnavailable,
	client.CodeInternal:  http.StatusInternalServerError,
}

func reply(w http.ResponseWriter, out any, err error) {
	w.Header().Set("Content-Type", "application/json")
	if err != nil {
		if errors.Is(err, context.Canceled) {
			panic(http.ErrAbortHandler) // the caller has gone, or must try again after the restart
		}
		refusal := admit.AsError(err)
		w.WriteHeader(statusOf[refusal.Code])
		out = refusal
	}
	_ = json.NewEncoder(w).Encode(out) // fails only if the peer has gone
}
