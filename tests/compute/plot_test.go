package compute

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
)

var plotFile = flag.String("plot", "", "the SVG file that BenchmarkPlot writes")

// A plotted part is the mean of this many steps.
const smoothing = 10

type note struct {
	sample int
	text   string
}

// BenchmarkPlot draws three tenants' work while they come and go, and their terms change.
func BenchmarkPlot(b *testing.B) {
	if *plotFile == "" {
		b.Skip("needs -plot")
	}
	node := newBench(b)
	names := []string{"A: compute 20%, 20 µs kernels", "B: compute 30%, 5 ms kernels", "C: compute 50%, graphs"}
	loads := []*load{
		start(b, node, spec{20, 0, 20 * us, ""}),
		start(b, node, spec{30, 0, 5 * ms, ""}),
		start(b, node, spec{50, 0, 200 * us, "--route cuGraphLaunch"}),
	}
	last := string(node.Status().Shares[2].ID)
	var samples []sample
	var notes []note
	for _, act := range []struct {
		text string
		do   func()
	}{
		{"A alone", func() { loads[0].do("run") }},
		{"B starts", func() { loads[1].do("run") }},
		{"C starts", func() { loads[2].do("run") }},
		{"C limited to 10%", func() { lab.Output(b, node.CLI("set", last, "--compute", "10%", "--compute-limit", "10%")) }},
		{"A rests", func() { loads[0].do("rest") }},
	} {
		notes = append(notes, note{len(samples), act.text})
		act.do()
		samples = append(samples, watch(node, 4*time.Second, loads...)...)
	}
	lab.WriteFile(b, *plotFile, draw(samples, notes, names), 0o644)
}

func draw(samples []sample, notes []note, names []string) string {
	const left, top, width, height = 50, 30, 680, 240
	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	end := samples[len(samples)-1].at.Sub(samples[0].at)
	x := func(at time.Duration) float64 { return left + width*float64(at)/float64(end) }
	y := func(percent float64) float64 { return top + height*(1-percent/100) }

	add(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 750 330" font-family="sans-serif" font-size="12">`)
	add(`<rect width="750" height="330" fill="white"/>`)
	for percent := 0.0; percent <= 100; percent += 10 {
		add(`<path d="M%d %.1fh%d" stroke="#e4e4e4"/>`, left, y(percent), width)
		add(`<text x="%d" y="%.1f" text-anchor="end">%.0f%%</text>`, left-6, y(percent)+4, percent)
	}
	for _, n := range notes {
		at := samples[n.sample].at.Sub(samples[0].at)
		add(`<path d="M%.1f %dv%d" stroke="#999" stroke-dasharray="3"/>`, x(at), top-20, height+20)
		add(`<text x="%.1f" y="%d">%s</text>`, x(at)+5, top-10, n.text)
		add(`<text x="%.1f" y="%d" text-anchor="middle">%.0f s</text>`, x(at), top+height+16, at.Seconds())
	}
	for i, name := range names {
		colour := []string{"#0072b2", "#d55e00", "#009e73"}[i]
		var points []string
		for j := smoothing; j < len(samples); j++ {
			each, _ := samples[j].since(samples[j-smoothing])
			points = append(points, fmt.Sprintf("%.1f,%.1f", x(samples[j].at.Sub(samples[0].at)), y(each[i])))
		}
		add(`<polyline fill="none" stroke="%s" stroke-width="2" points="%s"/>`, colour, strings.Join(points, " "))
		add(`<text x="%d" y="%d" fill="%s">%s</text>`, left+235*i, top+height+44, colour, name)
	}
	add(`</svg>`)
	return svg.String()
}
