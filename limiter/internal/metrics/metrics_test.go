package metrics

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// nodeOf has that many shares, each on every card.
func nodeOf(shares, cards int, name string) (status client.Status) {
	var parts []share.GPU
	for i := range cards {
		uuid := fmt.Sprintf("GPU-%036d", i)
		status.GPUs = append(status.GPUs, client.GPUStatus{Index: i, UUID: uuid, Name: "Tesla T4"})
		parts = append(parts, share.GPU{UUID: uuid, Cap: share.GiB})
	}
	for i := range shares {
		status.Shares = append(status.Shares, client.ShareStatus{
			Share:  share.Share{ID: share.ID(fmt.Sprint(i)), Owner: share.Owner{Kind: share.KindContainer, Name: name}, GPUs: parts},
			Layers: []client.Layer{client.LayerLibrary}, Use: make([]client.Use, cards),
		})
	}
	return status
}

func serving(t testing.TB, status func() client.Status) (scrape func(io.Writer) int) {
	server := httptest.NewServer(Handler(func(context.Context) (client.Status, error) { return status(), nil }, logrus.New()))
	t.Cleanup(server.Close)
	return func(w io.Writer) int {
		response, err := http.Get(server.URL + "/metrics") // with gzip, as Prometheus asks
		if err != nil {
			t.Error(err)
			return 0
		}
		defer response.Body.Close()
		if _, err := io.Copy(w, response.Body); err != nil {
			t.Error(err)
		}
		return response.StatusCode
	}
}

func TestScrapeParsesAndKeepsItsLabels(t *testing.T) {
	status := nodeOf(2, 2, "a\"b\n")
	status.GPUs[1].Unwatched, status.GPUs[1].Unlisted = "no figures", 3
	var body strings.Builder
	serving(t, func() client.Status { return status })(&body)
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(body.String()))
	if err != nil || len(families["gpu_shared_share_processes"].GetMetric()) != 4 || families["process_open_fds"] == nil {
		t.Fatalf("%v in\n%s", err, &body)
	}
	const name = `name="\"a\\\"b\\n\""`
	uuid := fmt.Sprintf("uuid=%q", status.GPUs[1].UUID)
	for _, line := range []string{
		`shares 2`,
		`card_unwatched{gpu="1",model="Tesla T4",` + uuid + `} 1`,
		`card_memory_unlisted_bytes{gpu="1",model="Tesla T4",` + uuid + `} 3`,
		`share_refusals_total{kind="container",` + name + `,share="1"} 0`,
		`share_layer{kind="container",layer="library",` + name + `,share="0"} 1`,
		`share_memory_cap_bytes{gpu="1",kind="container",` + name + `,share="0",` + uuid + `} 1.073741824e+09`,
	} {
		if !strings.Contains(body.String(), "\ngpu_shared_"+line+"\n") {
			t.Errorf("no line is %s in\n%s", line, &body)
		}
	}
}

func TestScrapesPastTheLimitAreTurnedAway(t *testing.T) {
	entered, leave := make(chan struct{}), make(chan struct{})
	scrape := serving(t, func() client.Status { entered <- struct{}{}; <-leave; return client.Status{} })
	var scrapes sync.WaitGroup
	for range maxScrapes {
		scrapes.Go(func() { scrape(io.Discard) })
		<-entered
	}
	if code := scrape(io.Discard); code != http.StatusServiceUnavailable {
		t.Errorf("one more scrape got status %d", code)
	}
	close(leave)
	scrapes.Wait()
}

// BenchmarkTwoScrapesOfAFullNode counts all that is allocated, the scrapers' part too, which bounds what is held.
func BenchmarkTwoScrapesOfAFullNode(b *testing.B) {
	status := nodeOf(1024, share.MaxGPUs, "namespace/pod-5d8f7c9b4-x2x7q/main")
	scrape := serving(b, func() client.Status { return status })
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for b.Loop() {
		var scrapes sync.WaitGroup
		for range 2 {
			scrapes.Go(func() { scrape(io.Discard) })
		}
		scrapes.Wait()
	}
	runtime.ReadMemStats(&after)
	allocated := float64(after.TotalAlloc-before.TotalAlloc) / float64(b.N) / float64(share.MiB)
	b.ReportMetric(allocated, "MiB-allocated")
	b.ReportMetric(float64(after.HeapSys)/float64(share.MiB), "MiB-heap")
	if allocated > 16 {
		b.Errorf("two scrapes allocate %.0f MiB, and the target is 16", allocated)
	}
}
