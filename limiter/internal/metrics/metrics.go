// Package metrics gives a node's status to Prometheus.
package metrics

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	gauge   = prometheus.GaugeValue
	counter = prometheus.CounterValue
)

// A series is one figure of every T. Dashboards hold these names and labels, so none may change.
type series[T any] struct {
	name  string
	kind  prometheus.ValueType
	help  string
	value func(T) float64
}

// part is a share on one of its cards.
type part struct {
	share.GPU
	client.Use
	limit share.Percent
}

var nodeSeries = []series[client.Status]{
	{"largest_fit_bytes", gauge, "The most memory that a request for one GPU can get now.", func(s client.Status) float64 { return float64(s.LargestFit) }},
	{"shares", gauge, "Shares on the node.", func(s client.Status) float64 { return float64(len(s.Shares)) }},
}

var cardSeries = []series[client.GPUStatus]{
	{"card_healthy", gauge, "1 if NVML answers for the card.", func(g client.GPUStatus) float64 { return truth(g.Healthy) }},
	{"card_memory_total_bytes", gauge, "The card's memory.", func(g client.GPUStatus) float64 { return float64(g.Total) }},
	{"card_memory_usable_bytes", gauge, "The total less the driver's own memory and the reserve.", func(g client.GPUStatus) float64 { return float64(g.Usable) }},
	{"card_memory_booked_bytes", gauge, "The sum of the caps on the card.", func(g client.GPUStatus) float64 { return float64(g.Booked) }},
	{"card_memory_others_bytes", gauge, "Memory held by processes that have no share.", func(g client.GPUStatus) float64 { return float64(g.Others) }},
	{"card_memory_free_bytes", gauge, "Memory that can still be booked.", func(g client.GPUStatus) float64 { return float64(g.Free) }},
	{"card_compute_booked_ratio", gauge, "The sum of the guarantees of GPU time on the card.", func(g client.GPUStatus) float64 { return ratio(g.Compute) }},
	{"card_kills_total", counter, "Kills by the watchdog on the card.", func(g client.GPUStatus) float64 { return float64(g.Kills) }},
}

var shareSeries = []series[client.ShareStatus]{
	{"share_refusals_total", counter, "Allocations that the library refused, on the tenant's word.", func(s client.ShareStatus) float64 { return float64(s.Refusals) }},
}

var partSeries = []series[part]{
	{"share_memory_cap_bytes", gauge, "The share's cap on the card.", func(p part) float64 { return float64(p.Cap) }},
	{"share_memory_used_bytes", gauge, "The memory that the tenant holds on the card.", func(p part) float64 { return float64(p.Memory) }},
	{"share_memory_peak_bytes", gauge, "The most memory that the tenant was seen to hold on the card.", func(p part) float64 { return float64(p.Peak) }},
	{"share_processes", gauge, "The tenant's processes on the card.", func(p part) float64 { return float64(p.Processes) }},
	{"share_compute_guarantee_ratio", gauge, "GPU time that the tenant is guaranteed.", func(p part) float64 { return ratio(p.Compute) }},
	{"share_compute_limit_ratio", gauge, "GPU time that the tenant never passes.", func(p part) float64 { return ratio(cmp.Or(p.limit, 100)) }},
	{"share_gpu_seconds_total", counter, "GPU time that the tenant got.", func(p part) float64 { return p.GPUSeconds }},
	{"share_held_seconds_total", counter, "Time for which the tenant had work and was held back.", func(p part) float64 { return p.HeldSeconds }},
	{"share_kills_total", counter, "Kills by the watchdog in the share.", func(p part) float64 { return float64(p.Kills) }},
}

var layers = []client.Layer{client.LayerMIG, client.LayerDriver, client.LayerLibrary, client.LayerWatchdog}

// collector takes one status for each scrape, so that its figures agree with each other.
type collector func() client.Status

// Describe sends nothing, or registering would sample the cards.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	status := c()
	send(out, "info", gauge, "The versions of the daemon and the driver.", 1, "version", status.Version, "driver", status.Driver)
	sendAll(out, nodeSeries, status)
	index := map[string]string{}
	for _, g := range status.GPUs {
		index[g.UUID] = strconv.Itoa(g.Index)
		sendAll(out, cardSeries, g, "gpu", strconv.Itoa(g.Index), "uuid", g.UUID, "model", g.Name)
	}
	for _, s := range status.Shares {
		owner := []string{"share", string(s.ID), "kind", string(s.Owner.Kind), "name", text.Plain(cmp.Or(s.Owner.Name, s.Owner.ID))}
		sendAll(out, shareSeries, s, owner...)
		for _, layer := range layers {
			send(out, "share_layer", gauge, "1 if that layer holds the share to its cap.",
				truth(slices.Contains(s.Layers, layer)), slices.Concat(owner, []string{"layer", string(layer)})...)
		}
		for i, g := range s.GPUs {
			sendAll(out, partSeries, part{g, s.Use[i], s.ComputeLimit}, slices.Concat(owner, []string{"gpu", index[g.UUID], "uuid", g.UUID})...)
		}
	}
}

func sendAll[T any](out chan<- prometheus.Metric, all []series[T], of T, labels ...string) {
	for _, s := range all {
		send(out, s.name, s.kind, s.help, s.value(of), labels...)
	}
}

// send takes its labels as names and values in turn.
func send(out chan<- prometheus.Metric, name string, kind prometheus.ValueType, help string, value float64, labels ...string) {
	set := prometheus.Labels{}
	for pair := range slices.Chunk(labels, 2) {
		set[pair[0]] = pair[1]
	}
	desc := prometheus.NewDesc("gpu_shared_"+name, help, nil, set)
	metric, err := prometheus.NewConstMetric(desc, kind, value)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}
	out <- metric
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

func ratio(p share.Percent) float64 {
	return float64(p) / 100
}
