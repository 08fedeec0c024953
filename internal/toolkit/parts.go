package toolkit

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// parts are the driver's libraries that distributions package apart from the rest,
// by the value of NVIDIA_DRIVER_CAPABILITIES that asks for them.
var parts = []struct{ capability, library, use, packages string }{
	{"video", "libnvcuvid.so", "decode video", "libnvidia-decode-VERSION on Ubuntu, libnvcuvid1 on Debian"},
	{"video", "libnvidia-encode.so", "encode video", "libnvidia-encode-VERSION on Ubuntu, libnvidia-encode1 on Debian"},
	{"graphics", "libEGL_nvidia.so", "use OpenGL", "libnvidia-gl-VERSION on Ubuntu, libegl-nvidia0 on Debian"},
}

// MissingParts gives a sentence for each part of the driver that a list such as
// "compute,video" asks for, and that is not among the driver's files.
func MissingParts(capabilities string, files []string) []string {
	asked := strings.FieldsFunc(strings.ToLower(capabilities), func(r rune) bool { return r < 'a' || r > 'z' })
	var missing []string
	for _, p := range parts {
		has := slices.ContainsFunc(files, func(file string) bool { return strings.HasPrefix(filepath.Base(file), p.library) })
		if !has && (slices.Contains(asked, p.capability) || slices.Contains(asked, "all")) {
			missing = append(missing, fmt.Sprintf("the host's driver has no %s, which containers need to %s; install that part of the driver (%s)",
				p.library, p.use, p.packages))
		}
	}
	return missing
}
