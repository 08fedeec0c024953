package kube

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"time"

	"golang.org/x/net/netutil"
)

// serveHTTP answers kubelet's probes, and passes Prometheus on to the daemon, until ctx ends.
func serveHTTP(ctx context.Context, address, daemon string, ready func() bool) error {
	const maxConnections, ioTimeout = 64, 15 * time.Second
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serving probes and metrics: %w", err)
	}
	routes := http.NewServeMux()
	routes.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	routes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !ready() {
			http.Error(w, "it has not reached the API server, or the runtime's NRI", http.StatusServiceUnavailable)
		}
	})
	// We are root to the daemon, so nothing of the caller's address goes through.
	routes.Handle("GET /metrics", &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL = &url.URL{Scheme: "http", Host: "daemon", Path: "/metrics"} },
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", daemon)
		}},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, fmt.Sprint("the gpu-shared daemon does not answer: ", err), http.StatusBadGateway)
		},
	})
	server := &http.Server{Handler: routes, ReadTimeout: ioTimeout, WriteTimeout: ioTimeout, MaxHeaderBytes: 8 << 10}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxConnections)) }() // the probes find out if it ends
	return nil
}
