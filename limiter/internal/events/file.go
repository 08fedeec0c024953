package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"slices"

	"github.com/google/renameio/v2"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// reserved is the room that the file keeps for the time when its disk is full: about 150 events.
const reserved = 64 << 10

// write logs and saves each event after seq, until ctx ends.
func (j *Journal) write(ctx context.Context, seq uint64, path string, log logrus.FieldLogger) {
	room := 0 // the first write replaces the file, and any torn line with it
	for {
		batch := j.After(ctx, seq)
		if len(batch) == 0 {
			return
		}
		seq = batch[len(batch)-1].Seq
		var err error
		if room -= len(batch); room >= 0 {
			err = appendTo(path, encode(batch))
		}
		if room < 0 || err != nil {
			kept := slices.DeleteFunc(j.After(ctx, 0), func(e client.Event) bool { return e.Seq > seq })
			room, err = Kept, replace(path, encode(kept))
		}
		if err != nil {
			room = 0
			log.WithError(err).Error("events may not survive a restart")
		}
		for _, event := range batch {
			level := logrus.WarnLevel
			if event.Kind == client.EventPark || event.Kind == client.EventWake {
				level = logrus.InfoLevel
			}
			log.WithField("event", event.Kind).Log(level, event.Message)
		}
	}
}

func encode(events []client.Event) []byte {
	var lines bytes.Buffer
	for _, event := range events {
		_ = json.NewEncoder(&lines).Encode(event) // plain data always encodes
	}
	return lines.Bytes()
}

func appendTo(path string, data []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}

// reserve sets room aside for the file, where the file system can.
func reserve(path string) {
	if f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
		_ = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, reserved)
		_ = f.Close()
	}
}

// replace writes the file anew. On a full disk it writes the newest lines that fit over
// the old ones. A crash in that loses little, since Open passes over a line that is out of order.
func replace(path string, lines []byte) error {
	if renameio.WriteFile(path, lines, 0o600) == nil {
		reserve(path)
		return nil
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	size := int(info.Size())
	for len(lines) > max(size, reserved) {
		_, lines, _ = bytes.Cut(lines, []byte("\n"))
	}
	// Padded, because cutting the file would give its room away.
	_, err = f.Write(append(lines, bytes.Repeat([]byte("\n"), max(size-len(lines), 0))...))
	return err
}
