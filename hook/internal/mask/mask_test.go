package mask

import (
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"
)

func TestOnlyPlainFilesOfTheContainersOwnAreMasked(t *testing.T) {
	overlay := &mountinfo.Info{FSType: "overlay"}
	for _, c := range []struct {
		place
		refusal string
	}{
		{place{"/opt/libcuda.so.1", 0, overlay}, ""},
		{place{"/devel/libcuda.so.1", 0, overlay}, ""},
		{place{"/data/libcuda.so.1", 0, &mountinfo.Info{FSType: "xfs", Optional: "master:3"}}, ""},
		{place{"/data/libcuda.so.1", 0, &mountinfo.Info{FSType: "xfs", Optional: "shared:3"}}, "spread to the host"},
		{place{"/dev/shm/libcuda.so.1", 0, &mountinfo.Info{FSType: "tmpfs"}}, "nothing may be mounted"},
		{place{"/host/cgroup.procs", 0, &mountinfo.Info{FSType: "cgroup2"}}, "nothing may be mounted"},
		{place{"/opt/libcuda.so.1", fs.ModeDevice, overlay}, "not a plain file"},
		{place{"/.gpu-shared/driver/libcuda.so", 0, overlay}, "off the loader's path"},
	} {
		if err := c.maskable(); (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s on %s gave %v, want %q", c.path, c.mount.FSType, err, c.refusal)
		}
	}
}

func TestMountIsTracedToTheHostsPath(t *testing.T) {
	table := []*mountinfo.Info{
		{Major: 8, Minor: 1, Root: "/@", Mountpoint: "/"},
		{Minor: 50, Root: "/", Mountpoint: "/run/shares/a"},
		{Minor: 51, Root: "/", Mountpoint: "/run/shares/ab"},
	}
	for _, c := range []struct {
		mount  mountinfo.Info
		source string
		want   bool
	}{
		{mountinfo.Info{Major: 8, Minor: 1, Root: "/@/usr/libcuda.so.1"}, "/usr/libcuda.so.1", true},
		{mountinfo.Info{Major: 8, Minor: 1, Root: "/@/usr/libcuda.so.1//deleted"}, "/usr/libcuda.so.1", true},
		{mountinfo.Info{Major: 8, Minor: 1, Root: "/@/volume/usr/libcuda.so.1"}, "/usr/libcuda.so.1", false},
		{mountinfo.Info{Major: 8, Minor: 2, Root: "/@/usr/libcuda.so.1"}, "/usr/libcuda.so.1", false},
		{mountinfo.Info{Minor: 50, Root: "/limits"}, "/run/shares/a/limits", true},
		{mountinfo.Info{Minor: 50, Root: "/usage"}, "/run/shares/a/limits", false},
		{mountinfo.Info{Minor: 50, Root: "/b/limits"}, "/run/shares/ab/limits", false},
		{mountinfo.Info{Minor: 51, Root: "/limits"}, "/run/shares/a/limits", false},
	} {
		if got := isMountOf(&c.mount, c.source, table); got != c.want {
			t.Errorf("%d:%d %s is a mount of %s: %v", c.mount.Major, c.mount.Minor, c.mount.Root, c.source, got)
		}
	}
}

func TestCandidatesAreWhereTheLoaderLooks(t *testing.T) {
	process := &specs.Process{Cwd: "/app", Env: []string{
		"LD_LIBRARY_PATH=/opt;lib:", "LD_PRELOAD=/p/libjemalloc.so libcuda.so.1:/p/libcuda.so.5", "LD_LIBRARY_PATH_OLD=/old",
	}}
	cache := []string{"libcuda.so.1", "/usr/lib/libcuda.so.1", "/usr/lib/libcudart.so", "/stubs/libcuda.so"}
	var got []string
	for _, c := range candidates("libcuda.so", cache, searchPath(process), process) {
		got = append(got, c.path)
	}
	want := strings.Fields(`/usr/lib/libcuda.so.1 /stubs/libcuda.so /opt/libcuda.so /opt/libcuda.so.1
		/app/lib/libcuda.so /app/lib/libcuda.so.1 /app//libcuda.so /app//libcuda.so.1 /p/libcuda.so.5`)
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
