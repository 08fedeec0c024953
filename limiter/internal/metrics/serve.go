package metrics

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/sirupsen/logrus"
	"golang.org/x/net/netutil"

	"gpu-shared.io/gpu-shared/limiter/client"
)

const (
	// Anyone on the network may connect, and must not use up the daemon's descriptors or time.
	maxConnections = 64
	maxScrapes     = 4
	ioTimeout      = 10 * time.Second

	retryAfter = time.Second
)

// Serve answers scrapes until ctx ends. An address that cannot be had is tried
// again and again: at boot it may come later, and the watchdog must not wait for it.
func Serve(ctx context.Context, address string, status func() client.Status, log logrus.FieldLogger) {
	routes := handler(status, log)
	for logged := ""; ; {
		err := serve(ctx, address, routes, log)
		if ctx.Err() != nil {
			return
		}
		if err.Error() != logged {
			logged = err.Error()
			log.WithError(err).Error("serving no metrics; free that address, or change metrics.address in the config")
		}
		time.Sleep(retryAfter)
	}
}

func serve(ctx context.Context, address string, routes http.Handler, log logrus.FieldLogger) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	log.WithField("address", listener.Addr()).Info("serving metrics")
	server := &http.Server{Handler: routes, ReadTimeout: ioTimeout, WriteTimeout: ioTimeout, MaxHeaderBytes: 8 << 10}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.Serve(netutil.LimitListener(listener, maxConnections))
}

func handler(status func() client.Status, log logrus.FieldLogger) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(status), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog: log, ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	}))
	return mux
}
