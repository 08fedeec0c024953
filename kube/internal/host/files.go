package host

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// copyTree copies the image's programs and libraries under prefix.
func copyTree(image fs.FS, prefix string) error {
	return fs.WalkDir(image, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		data, err := fs.ReadFile(image, path)
		if err != nil {
			return err
		}
		return put(filepath.Join(prefix, path), data, info.Mode().Perm())
	})
}

// put renames a file into place, so that one which a tenant has mapped never changes.
func put(path string, data []byte, mode fs.FileMode) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, mode, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
}
