package intercept

import (
	"debug/elf"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// exports returns a library's public functions: true for those with code, and false for those that
// only a linker sees.
func exports(t *testing.T, dir, library string) map[string]bool {
	t.Helper()
	file, err := elf.Open(filepath.Join(dir, library))
	lab.Check(t, err)
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	lab.Check(t, err)
	names := map[string]bool{}
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF && publicName.MatchString(symbol.Name) {
			names[symbol.Name] = symbol.Value != 0
		}
	}
	return names
}

var (
	publicName = regexp.MustCompile(`^(cu|nvml)[A-Z]`)
	variant    = regexp.MustCompile(`(_v\d)?(_pt[sd][sz])?$`)
)

func eachRealDriver(t *testing.T, test func(t *testing.T, dir string, share *Share)) {
	t.Helper()
	t.Parallel()
	for _, version := range lab.Drivers {
		t.Run(version, func(t *testing.T) {
			dir := lab.RealDriver(t, version)
			test(t, dir, NewShare(t, plain.libraries(t), dir))
		})
	}
}

func callerIn(t *testing.T, share *Share) *caller {
	t.Helper()
	return startCaller(t, share.Command(lab.Built(t, "test/intercept/plain/caller")))
}

func TestEveryExportIsHookedOrListedAsHarmless(t *testing.T) {
	const lastGroup = "# The rest."
	suspect := regexp.MustCompile(`Alloc|Create|Launch|Load|Import|Open|Map([^a-z]|$)|Reserve|Instantiate|Upload|Prefetch|Register|Limit|Retain|Pool`)
	_, rest, found := strings.Cut(lab.ReadFile(t, lab.Source("cuda-intercept/cuda/unhooked.txt")), lastGroup)
	equal(t, "the presence of "+lastGroup, found, true)
	for name := range strings.FieldsSeq(rest) {
		if suspect.MatchString(name) {
			t.Errorf("%s may allocate or launch: hook it, or list it under the reason why not", name)
		}
	}

	ours := exports(t, plain.libraries(t), "libcuda.so.1")
	hooked := map[string]bool{}
	for name, hook := range ours {
		hooked[variant.ReplaceAllString(name, "")] = hooked[variant.ReplaceAllString(name, "")] || hook
	}
	eachRealDriver(t, func(t *testing.T, dir string, _ *Share) {
		for name := range exports(t, dir, "libcuda.so.1") {
			if hook, known := ours[name]; !known {
				t.Errorf("%s is new: hook it, or add it to cuda-intercept/cuda/unhooked.txt", name)
			} else if !hook && hooked[variant.ReplaceAllString(name, "")] {
				t.Errorf("%s is a variant of a hooked call, and is not hooked", name)
			}
		}
	})
}

// checkResolution checks that each name leads to our hook or to the driver, and that a name which
// the driver lacks leads nowhere.
func checkResolution(t *testing.T, share *Share, dir, library string) {
	t.Helper()
	c := callerIn(t, share)
	ours, theirs := exports(t, share.Dir, library), exports(t, dir, library)
	if len(theirs) < 50 {
		t.Fatalf("%s has only %d exports", dir, len(theirs))
	}
	names := maps.Clone(ours)
	maps.Copy(names, theirs)
	for name := range names {
		want := "-"
		if theirs[name] && ours[name] {
			want = share.path(library)
		} else if theirs[name] {
			want = share.path("driver", strings.TrimSuffix(library, ".1"))
		}
		if _, file := c.symbol(name); file != want {
			t.Errorf("%s is found in %s, want %s", name, file, want)
		}
	}
}

func TestEveryExportOfARealDriverResolvesAndNoOther(t *testing.T) {
	eachRealDriver(t, func(t *testing.T, dir string, share *Share) {
		checkResolution(t, share, dir, "libcuda.so.1")
	})
}

// Its entries are what wakes a parked tenant, so no name and no look-up may lead past them.
func TestTheBuildForParkingStandsBeforeEveryExportOfARealDriver(t *testing.T) {
	eachRealDriver(t, func(t *testing.T, dir string, share *Share) {
		lab.Check(t, os.Remove(share.path("libcuda.so.1")))
		lab.Check(t, os.Symlink(lab.Built(t, "libexec/gpu-shared/host-parking/libcuda.so.1"), share.path("libcuda.so.1")))
		checkResolution(t, share, dir, "libcuda.so.1")
		c, private, entryAt := callerIn(t, share), share.path("driver/libcuda.so"), map[string]string{"0": "0"}
		names := exports(t, dir, "libcuda.so.1")
		for name := range names {
			entry, file := c.symbol(name) // first, or the driver's soname would answer to libcuda.so.1
			address, _ := c.symbol(name, private)
			equal(t, "the file of "+name, file, share.path("libcuda.so.1"))
			entryAt[address] = entry
		}
		theirs, _ := c.symbol("cuGetProcAddress_v2", private)
		for name := range names {
			name = variant.ReplaceAllString(name, "")
			answer, _ := c.try(theirs, name, out, 12020, 2, out)
			got, _ := c.try("cuGetProcAddress_v2", name, out, 12020, 2, out)
			equal(t, name, fmt.Sprint(append(got, 0)[0]), entryAt[fmt.Sprint(append(answer, 0)[0])])
		}
		runtime := compile(t, source("runtime.c"), lab.StaticRuntime(t, "12"), "-ldl", "-pthread", "-lrt")
		bare := exec.Command(runtime)
		bare.Env = []string{"LD_LIBRARY_PATH=" + dir}
		equal(t, "the runtime's result", lab.Output(t, share.Command(runtime)), lab.Output(t, bare))
	})
}

func TestEveryExportOfTheRealNVMLResolvesAndLinks(t *testing.T) {
	dir := lab.RealDriver(t, "535")
	share := NewShare(t, plain.libraries(t), dir)
	checkResolution(t, share, dir, "libnvidia-ml.so.1")
	ours := exports(t, share.Dir, "libnvidia-ml.so.1")
	for name := range exports(t, dir, "libnvidia-ml.so.1") {
		if _, known := ours[name]; !known {
			t.Errorf("%s cannot be linked: add it to cuda-intercept/nvml/unhooked.txt", name)
		}
	}
}

func TestLookUpsGiveTheDriversVariantOrItsHook(t *testing.T) {
	eachRealDriver(t, func(t *testing.T, dir string, share *Share) {
		c := callerIn(t, share)
		private := share.path("driver/libcuda.so")
		ours := exports(t, share.Dir, "libcuda.so.1")
		hookAt := map[string]string{}
		asked := map[string]bool{"cuMemcpyHtoD": true, "cuDeviceGet": true, "cuNoSuchCall": true}
		for name := range exports(t, dir, "libcuda.so.1") {
			if ours[name] {
				hook, file := c.symbol(name) // first, or the driver's soname would answer to libcuda.so.1
				equal(t, "the file of "+name, file, share.path("libcuda.so.1"))
				address, _ := c.symbol(name, private)
				hookAt[address] = hook
				asked[variant.ReplaceAllString(name, "")] = true
			}
		}
		theirs, _ := c.symbol("cuGetProcAddress_v2", private)
		lookUps := []string{
			"cuGetProcAddress", "cuGetProcAddress_v2",
			fmt.Sprint(c.call("cuGetProcAddress_v2", "cuGetProcAddress", out, 12000, 0, out)),
			fmt.Sprint(c.call("cuGetProcAddress", "cuGetProcAddress", out, 11030, 0)),
		}
		reached := map[string]bool{}
		for name := range asked {
			for i, version := range []int{2000, 3020, 11030, 11040, 11080, 12000, 12020, 12050, 12090, 13000, 13020} {
				for flags := range 3 {
					answer, _ := c.try(theirs, name, out, version, flags, out)
					want := fmt.Sprint(append(answer, 0)[0])
					if hook, hooked := hookAt[want]; hooked {
						want, reached[hook] = hook, true
					}
					got, _ := c.try(lookUps[(i+flags)%len(lookUps)], name, out, version, flags, out)
					equal(t, fmt.Sprint(name, " at ", version, " with flags ", flags), fmt.Sprint(append(got, 0)[0]), want)
				}
			}
		}
		if len(reached) < 60 {
			t.Errorf("the look-ups reached only %d hooks", len(reached))
		}
	})
}

func TestRealRuntimesReceiveOurHooks(t *testing.T) {
	hooks := []string{"cuMemAlloc_v2", "cuMemFree_v2", "cuMemGetInfo_v2", "cuMemAllocAsync_ptsz", "cuDevicePrimaryCtxRetain", "cuLaunchKernel"}
	programs := map[string]string{}
	for _, version := range lab.Runtimes {
		shared := lab.SharedRuntime(t, version)
		programs[version+"-shared"] = compile(t, source("runtime.c"), shared, "-Wl,-rpath,"+filepath.Dir(shared), "-ldl")
		programs[version+"-static"] = compile(t, source("runtime.c"), lab.StaticRuntime(t, version), "-ldl", "-pthread", "-lrt")
	}
	eachRealDriver(t, func(t *testing.T, dir string, share *Share) {
		for _, name := range slices.Sorted(maps.Keys(programs)) {
			bare := exec.Command(programs[name])
			bare.Env = []string{"LD_LIBRARY_PATH=" + dir}
			want := lab.Output(t, bare)
			lines := strings.Split(lab.Output(t, share.Command(programs[name], append([]string{share.path("driver/libcuda.so")}, hooks...)...)), "\n")
			equal(t, "the result of runtime "+name, lines[0], want)
			t.Logf("runtime %s ends with %s", name, want)

			const driverTooOld = "35"
			if want == driverTooOld && strings.HasPrefix(name, "13") && dir != lab.RealDriver(t, "595") {
				continue
			}
			for i, hook := range hooks {
				if counts := strings.Fields(lines[1+i]); counts[0] == "0" || counts[1] != "0" {
					t.Errorf("runtime %s holds our %s %s times, and the driver's %s times", name, hook, counts[0], counts[1])
				}
			}
		}
	})
}
