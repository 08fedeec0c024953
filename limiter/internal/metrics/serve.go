package metrics

import (
	"bufio"
	"compress/gzip"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/common/expfmt"
	"github.com/sirupsen/logrus"
	"golang.org/x/net/netutil"

	"gpu-shared.io/gpu-shared/internal/retry"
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
func Serve(ctx context.Context, address string, routes http.Handler, log logrus.FieldLogger) {
	logged := ""
	retry.Until(ctx, retryAfter, func() bool {
		err := serve(ctx, address, routes, log)
		if ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			log.WithError(err).Error("cannot serve metrics; free that address, or change metrics.address in the config")
		}
		return false
	})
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

// Handler serves /metrics. It fails while status does.
func Handler(status func(context.Context) (client.Status, error), log logrus.FieldLogger) http.Handler {
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	scrapes := make(chan struct{}, maxScrapes)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		select {
		case scrapes <- struct{}{}:
			defer func() { <-scrapes }()
		default:
			http.Error(w, "too many scrapes at once; try again", http.StatusServiceUnavailable)
			return
		}
		now, err := status(r.Context()) // one status, so that the figures agree with each other
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", string(expfmt.NewFormat(expfmt.TypeTextPlain)))
		var body io.Writer = w
		if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			zipped, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
			defer zipped.Close()
			body = zipped
		}
		out := bufio.NewWriter(body)
		write(out, now)
		families, err := process.Gather()
		if err != nil {
			log.WithError(err).Error("reading the daemon's own metrics")
		}
		for _, family := range families {
			_, _ = expfmt.MetricFamilyToText(out, family)
		}
		_ = out.Flush() // fails only if the scraper has gone
	})
	return mux
}
