package intercept

import (
	"os"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestUnusablePagesFailClosedWithOneLine(t *testing.T) {
	const (
		versionAt, gpuCountAt = 8, 12
		nvmlNoPermission      = probe.Code(4)
	)
	damages := []struct {
		name, phrase string
		do           func(t *testing.T, path string)
	}{
		{"missing", "No such file", func(t *testing.T, path string) { lab.Check(t, os.Remove(path)) }},
		{"empty", "damaged", func(t *testing.T, path string) { lab.Check(t, os.Truncate(path, 0)) }},
		{"short", "damaged", func(t *testing.T, path string) { lab.Check(t, os.Truncate(path, 8192)) }},
		{"foreign", "not one of our pages", func(t *testing.T, path string) { rewrite(t, path, 0, 'x') }},
		{"newer", "newer gpu-shared", func(t *testing.T, path string) { rewrite(t, path, versionAt, pageVersion+1) }},
	}
	check := func(r *rig, phrases ...string) {
		c := r.start()
		c.fails(notPermitted, "cuInit", 0)
		initialise, _ := c.symbol("cuInit", r.path("driver/libcuda.so"))
		c.call(initialise, 0)
		c.fails(notPermitted, "cuDeviceTotalMem_v2", out, 0)
		c.fails(notPermitted, "cuDevicePrimaryCtxRetain", out, 0)
		c.fails(notPermitted, "cuMemCreate", out, 2*MiB, properties(pinned, onDevice, 0), 0)
		c.said(phrases...)

		c = r.start()
		c.fails(nvmlNoPermission, "nvmlDeviceGetMemoryInfo", c.nvmlDevice(0), out)
		c.said(phrases...)
	}
	t.Parallel()
	for _, page := range []string{"limits", "usage"} {
		for _, damage := range damages {
			t.Run(damage.name+" "+page, func(t *testing.T) {
				r := newRig(t, plain, oneCard)
				damage.do(t, r.path(page))
				check(r, r.path(page), damage.phrase)
			})
		}
	}
	t.Run("too many GPUs", func(t *testing.T) {
		r := newRig(t, plain, oneCard)
		rewrite(t, r.path("limits"), gpuCountAt, 17)
		check(r, "damaged")
	})
}

func TestALibraryThatStandsInForItselfFailsClosed(t *testing.T) {
	ours := plain.libraries(t)
	c := callerIn(t, NewShare(t, ours, ours))
	c.fails(probe.Code(801), "cuInit", 0)
	c.said("driver/libcuda.so")
}
