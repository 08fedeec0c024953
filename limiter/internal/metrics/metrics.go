// Package metrics gives a node's status to Prometheus.
package metrics

import (
	"bufio"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	gauge   = "gauge"
	counter = "counter"
)

// A series is one figure of every T. Dashboards hold these names and labels, so none may change.
type series[T any] struct {
	name  string
	kind  string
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
	{"parking_host_memory_bytes", gauge, "Host memory that parked tenants have booked.", func(s client.Status) float64 { return float64(s.Parking.Used) }},
	{"parking_host_memory_limit_bytes", gauge, "The most that they may book.", func(s client.Status) float64 { return float64(s.Parking.Limit) }},
	{"queue_length", gauge, "Requests that wait for room.", func(s client.Status) float64 { return float64(len(s.Queue)) }},
	{"queue_longest_wait_seconds", gauge, "How long the oldest request in the queue has waited.", func(s client.Status) (longest float64) {
		for _, w := range s.Queue {
			longest = max(longest, time.Since(w.Since).Seconds())
		}
		return longest
	}},
}

var userSeries = []series[client.UserStatus]{
	{"user_memory_booked_bytes", gauge, "The sum of the user's caps.", func(u client.UserStatus) float64 { return float64(u.Memory) }},
	{"user_memory_quota_bytes", gauge, "The user's quota of memory.", func(u client.UserStatus) float64 {
		if u.MemoryQuota == nil {
			return math.Inf(1)
		}
		return float64(*u.MemoryQuota)
	}},
	{"user_compute_booked_ratio", gauge, "The sum of the user's guarantees, in GPUs.", func(u client.UserStatus) float64 { return ratio(u.Compute) }},
	{"user_shares", gauge, "The user's shares.", func(u client.UserStatus) float64 { return float64(u.Shares) }},
	{"user_waiting", gauge, "The user's requests in the queue.", func(u client.UserStatus) float64 { return float64(u.Waiting) }},
}

var utilisationSeries = []series[client.GPUStatus]{
	{"card_utilisation_ratio", gauge, "The part of the last 15 seconds in which the card ran a kernel.", func(g client.GPUStatus) (mean float64) {
		recent := g.Utilisation[max(len(g.Utilisation)-15, 0):]
		for _, busy := range recent {
			mean += ratio(busy)
		}
		return mean / float64(len(recent))
	}},
}

var cardSeries = []series[client.GPUStatus]{
	{"card_healthy", gauge, "1 if NVML answers for the card, and it needs no reset.", func(g client.GPUStatus) float64 { return truth(g.Healthy) }},
	{"card_cordoned", gauge, "1 while a cordon keeps new shares off the card.", func(g client.GPUStatus) float64 { return truth(g.Cordoned) }},
	{"card_unwatched", gauge, "1 if the watchdog gets no samples of the card's processes.", func(g client.GPUStatus) float64 { return truth(g.Unwatched != "") }},
	{"card_memory_total_bytes", gauge, "The card's memory.", func(g client.GPUStatus) float64 { return float64(g.Total) }},
	{"card_memory_usable_bytes", gauge, "The total less the driver's own memory and the reserve.", func(g client.GPUStatus) float64 { return float64(g.Usable) }},
	{"card_memory_booked_bytes", gauge, "The sum of the caps on the card.", func(g client.GPUStatus) float64 { return float64(g.Booked) }},
	{"card_memory_others_bytes", gauge, "Memory in use outside any share.", func(g client.GPUStatus) float64 { return float64(g.Others) }},
	{"card_memory_unlisted_bytes", gauge, "Memory in use that NVML lists under no process.", func(g client.GPUStatus) float64 { return float64(g.Unlisted) }},
	{"card_memory_free_bytes", gauge, "Memory that can still be booked.", func(g client.GPUStatus) float64 { return float64(g.Free) }},
	{"card_compute_booked_ratio", gauge, "The sum of the guarantees of GPU time on the card.", func(g client.GPUStatus) float64 { return ratio(g.Compute) }},
	{"card_outsiders", gauge, "Processes that use the card with no share.", func(g client.GPUStatus) float64 { return float64(len(g.Outsiders)) }},
	{"card_kills_total", counter, "Kills by the watchdog on the card.", func(g client.GPUStatus) float64 { return float64(g.Kills) }},
}

var shareSeries = []series[client.ShareStatus]{
	{"share_priority", gauge, "-1, 0 or 1 for low, normal or high.", func(s client.ShareStatus) float64 { return float64(s.Priority.Rank()) }},
	{"share_refusals_total", counter, "Allocations that the library refused, as the tenant itself reports.", func(s client.ShareStatus) float64 { return float64(s.Refusals) }},
}

var parkingSeries = []series[client.ShareStatus]{
	{"share_parked", gauge, "1 while the tenant is in host memory, and books nothing on its cards.", func(s client.ShareStatus) float64 { return truth(s.State == client.StateParked) }},
	{"share_host_memory_bytes", gauge, "Host memory that the share has booked for parking.", func(s client.ShareStatus) float64 { return float64(s.Parking.HostMemory) }},
	{"share_parks_total", counter, "Times that the tenant was parked.", func(s client.ShareStatus) float64 { return float64(s.Parking.Parks) }},
	{"share_wakes_total", counter, "Times that it was woken.", func(s client.ShareStatus) float64 { return float64(s.Parking.Wakes) }},
	{"share_wake_seconds_total", counter, "Time that its wakes took, with the waits for room.", func(s client.ShareStatus) float64 { return s.Parking.WakeSeconds }},
}

var partSeries = []series[part]{
	{"share_memory_cap_bytes", gauge, "The share's cap on the card.", func(p part) float64 { return float64(p.Cap) }},
	{"share_memory_limit_bytes", gauge, "The most that the tenant may hold on the card, with what it may borrow.", func(p part) float64 { return float64(max(p.Cap, p.Limit)) }},
	{"share_memory_borrowed_bytes", gauge, "The memory that the tenant has borrowed on the card.", func(p part) float64 { return float64(p.Borrowed) }},
	{"share_memory_used_bytes", gauge, "The memory that the tenant holds on the card.", func(p part) float64 { return float64(p.Memory) }},
	{"share_memory_peak_bytes", gauge, "The most memory that the tenant was seen to hold on the card.", func(p part) float64 { return float64(p.Peak) }},
	{"share_processes", gauge, "The tenant's processes on the card.", func(p part) float64 { return float64(p.Processes) }},
	{"share_compute_guarantee_ratio", gauge, "GPU time that the tenant is guaranteed.", func(p part) float64 { return ratio(p.Compute) }},
	{"share_compute_limit_ratio", gauge, "GPU time that the tenant may never exceed.", func(p part) float64 { return ratio(cmp.Or(p.limit, 100)) }},
	{"share_gpu_seconds_total", counter, "GPU time that the tenant got.", func(p part) float64 { return p.GPUSeconds }},
	{"share_held_seconds_total", counter, "Time for which the tenant had work and was throttled.", func(p part) float64 { return p.HeldSeconds }},
	{"share_kills_total", counter, "Kills by the watchdog in the share.", func(p part) float64 { return float64(p.Kills) }},
}

var layers = []client.Layer{client.LayerMIG, client.LayerDriver, client.LayerLibrary, client.LayerWatchdog}

// write gives a status in Prometheus' text format. It holds one line at a time, where
// the client library would hold them all: over 150,000 on a full node.
func write(w *bufio.Writer, status client.Status) {
	writeAll(w, []series[int]{{"info", gauge, "The versions of the daemon and the driver.", func(int) float64 { return 1 }}},
		func(yield func(int, []string)) {
			yield(0, []string{label("driver", status.Driver), label("version", status.Version)})
		})
	writeAll(w, nodeSeries, func(yield func(client.Status, []string)) { yield(status, nil) })

	index, uuid := map[string]string{}, map[string]string{} // as labels
	writeAll(w, cardSeries, func(yield func(client.GPUStatus, []string)) {
		for _, g := range status.GPUs {
			index[g.UUID], uuid[g.UUID] = label("gpu", strconv.Itoa(g.Index)), label("uuid", g.UUID)
			yield(g, []string{index[g.UUID], label("model", g.Name), uuid[g.UUID]})
		}
	})
	writeAll(w, utilisationSeries, func(yield func(client.GPUStatus, []string)) {
		for _, g := range status.GPUs {
			if len(g.Utilisation) > 0 {
				yield(g, []string{index[g.UUID], label("model", g.Name), uuid[g.UUID]})
			}
		}
	})
	writeAll(w, userSeries, func(yield func(client.UserStatus, []string)) {
		for _, u := range status.Users {
			yield(u, []string{label("user", text.Plain(u.User))})
		}
	})
	if len(status.Shares) == 0 {
		return
	}
	kinds, names := make([]string, len(status.Shares)), make([]string, len(status.Shares))
	for i, s := range status.Shares {
		kinds[i] = label("kind", string(s.Owner.Kind))
		names[i] = label("name", text.Plain(cmp.Or(s.Owner.Name, s.Owner.ID))) + "," + label("share", string(s.ID))
		if s.User != "" {
			names[i] += "," + label("user", text.Plain(s.User))
		}
		for _, l := range [][2]string{{"namespace", s.Pod.Namespace}, {"pod", s.Pod.Name}, {"container", s.Pod.Container}} {
			if l[1] != "" {
				names[i] += "," + label(l[0], text.Plain(l[1]))
			}
		}
	}
	writeAll(w, shareSeries, func(yield func(client.ShareStatus, []string)) {
		for i, s := range status.Shares {
			yield(s, []string{kinds[i], names[i]})
		}
	})
	writeAll(w, parkingSeries, func(yield func(client.ShareStatus, []string)) {
		for i, s := range status.Shares {
			if s.Parking != nil {
				yield(s, []string{kinds[i], names[i]})
			}
		}
	})
	writeAll(w, []series[bool]{{"share_layer", gauge, "1 if that layer enforces the share's cap.", truth}}, func(yield func(bool, []string)) {
		for i, s := range status.Shares {
			for _, layer := range layers {
				yield(slices.Contains(s.Layers, layer), []string{kinds[i], label("layer", string(layer)), names[i]})
			}
		}
	})
	writeAll(w, partSeries, func(yield func(part, []string)) {
		var labels []string
		for i, s := range status.Shares {
			for j, g := range s.GPUs {
				if uuid[g.UUID] == "" { // a card that the node has lost
					index[g.UUID], uuid[g.UUID] = label("gpu", ""), label("uuid", g.UUID)
				}
				labels = append(labels[:0], index[g.UUID], kinds[i], names[i], uuid[g.UUID])
				yield(part{g, s.Use[j], s.ComputeLimit}, labels)
			}
		}
	})
}

// writeAll writes each series for each T with its labels. w keeps the first error for Flush.
func writeAll[T any](w *bufio.Writer, all []series[T], each func(yield func(T, []string))) {
	var line []byte
	for _, s := range all {
		name := "gpu_shared_" + s.name
		fmt.Fprintf(w, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, s.help, s.kind)
		each(func(of T, labels []string) {
			line = append(line[:0], name...)
			separator := byte('{')
			for _, l := range labels {
				line, separator = append(append(line, separator), l...), ','
			}
			if len(labels) > 0 {
				line = append(line, '}')
			}
			line = append(strconv.AppendFloat(append(line, ' '), s.value(of), 'g', -1, 64), '\n')
			_, _ = w.Write(line)
		})
	}
}

var labelEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func label(name, value string) string {
	return name + `="` + labelEscapes.Replace(strings.ToValidUTF8(value, "?")) + `"`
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
