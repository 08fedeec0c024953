// Package server puts a node on a Unix socket, as limiter/client expects it.
package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	maxBody   = 64 << 10
	eventWait = 30 * time.Second
	// ioTimeout bounds how long a peer that neither writes nor reads holds a connection.
	ioTimeout = 10 * time.Second
)

type callerKey struct{}

// Serve answers on the listener until ctx ends, and then finishes the calls under way.
func Serve(ctx context.Context, listener *net.UnixListener, n *node.Node) error {
	server := &http.Server{
		Handler:           Handler(n),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ConnContext:       func(ctx context.Context, conn net.Conn) context.Context { return WithCaller(ctx, callerOf(conn)) },
		ReadHeaderTimeout: ioTimeout,
		IdleTimeout:       ioTimeout,
		ReadTimeout:       eventWait + ioTimeout,
		WriteTimeout:      eventWait + ioTimeout,
		MaxHeaderBytes:    8 << 10,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(newPeers(listener)) }()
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

// WithCaller says who makes the requests that carry ctx. With none, they may only read.
func WithCaller(ctx context.Context, caller node.Caller) context.Context {
	return context.WithValue(ctx, callerKey{}, caller)
}

// Handler gives the daemon's routes.
func Handler(n *node.Node) http.Handler {
	mux := http.NewServeMux()
	route(mux, "GET /v1/status", func(r *http.Request, _ node.Caller, _ noBody) (any, error) {
		return n.Status(r.Context()), nil
	})
	route(mux, "POST /v1/shares", func(r *http.Request, caller node.Caller, ask client.Ask) (any, error) {
		return n.Grant(r.Context(), caller, ask)
	})
	route(mux, "POST /v1/shares/{id}/bindings", func(r *http.Request, caller node.Caller, binding client.Binding) (any, error) {
		return struct{}{}, n.Bind(caller, share.ID(r.PathValue("id")), binding)
	})
	route(mux, "PATCH /v1/shares/{name}", func(r *http.Request, caller node.Caller, change client.Change) (any, error) {
		return n.Set(caller, r.PathValue("name"), change)
	})
	route(mux, "DELETE /v1/shares/{id}", func(r *http.Request, caller node.Caller, _ noBody) (any, error) {
		return struct{}{}, n.Release(caller, share.ID(r.PathValue("id")))
	})
	route(mux, "PUT /v1/gpus/{name}/mig", func(r *http.Request, caller node.Caller, mode client.MIGMode) (any, error) {
		return n.SetMIGMode(caller, r.PathValue("name"), mode.Enabled)
	})
	route(mux, "GET /v1/events", func(r *http.Request, _ node.Caller, _ noBody) (any, error) {
		query := r.URL.Query()
		after, err := strconv.ParseUint(query.Get("after"), 10, 64)
		if err != nil && query.Has("after") {
			return nil, &client.Error{Code: client.CodeInvalid, Message: "after must be the seq of an event, or 0"}
		}
		var wait time.Duration
		if query.Get("wait") == "true" {
			wait = eventWait
		}
		ctx, cancel := context.WithTimeout(r.Context(), wait)
		defer cancel()
		return n.Events.After(ctx, after), nil
	})
	return mux
}

type noBody struct{}

// route adds a handler that takes and gives JSON.
func route[In any](mux *http.ServeMux, pattern string, handle func(*http.Request, node.Caller, In) (any, error)) {
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		var in In
		if _, none := any(in).(noBody); !none {
			decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBody))
			decoder.DisallowUnknownFields() // a newer client must not be half obeyed
			if err := decoder.Decode(&in); err != nil {
				reply(w, nil, &client.Error{Code: client.CodeInvalid, Message: fmt.Sprintf("reading the request: %.300v", err)})
				return
			}
		}
		caller, _ := r.Context().Value(callerKey{}).(node.Caller)
		out, err := handle(r, caller, in)
		reply(w, out, err)
	})
}

var statusOf = map[client.Code]int{
	client.CodeInvalid:   http.StatusBadRequest,
	client.CodeNoRequest: http.StatusBadRequest,
	client.CodeForbidden: http.StatusForbidden,
	client.CodeNotFound:  http.StatusNotFound,
	client.CodeNoRoom:    http.StatusConflict,
	client.CodeNotReady:  http.StatusServiceUnavailable,
	client.CodeInternal:  http.StatusInternalServerError,
}

func reply(w http.ResponseWriter, out any, err error) {
	w.Header().Set("Content-Type", "application/json")
	if err != nil {
		refusal, ok := errors.AsType[*client.Error](err)
		if !ok {
			refusal = &client.Error{Code: client.CodeInternal, Message: err.Error()}
		}
		w.WriteHeader(statusOf[refusal.Code])
		out = refusal
	}
	_ = json.NewEncoder(w).Encode(out) // fails only if the peer has gone
}
