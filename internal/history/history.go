// Package history keeps a record of each share that has ended, a JSON object a line, in
// numbered files. The daemon only appends, so anyone who may can read without asking it.
package history

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// End says how a share ended. Readers must expect values that they don't know.
type End string

// The ways in which a share ends.
const (
	Exited    End = "exited"
	Killed    End = "killed"  // by the watchdog
	Stopped   End = "stopped" // by `gpu-shared stop`
	TimeLimit End = "time-limit"
	Unknown   End = "unknown" // while the daemon was away, or with the machine
)

// Record is one ended share. Name, Command and Image are users' text. A later release may add fields.
// DecodeHead relies on the order of the fields up to Ended for its speed.
type Record struct {
	User string `json:"user"`
	// Seconds is how long the share lasted, and WaitSeconds how long it was in the queue before.
	Seconds     float64 `json:"seconds"`
	WaitSeconds float64 `json:"waitSeconds"`
	// GPUSeconds is the sum over its cards. Cap and Peak are the largest on any of them, at any time.
	GPUSeconds float64     `json:"gpuSeconds"`
	GPUs       int         `json:"gpus"`
	Cap        share.Bytes `json:"cap"`
	Peak       share.Bytes `json:"peak"`
	// ByteSeconds is the sum of each cap times how long it was booked. Read it with Booked.
	ByteSeconds float64 `json:"byteSeconds,omitempty"`
	// Kills is how many of its processes the watchdog killed.
	Kills uint64 `json:"kills,omitempty"`
	End   End    `json:"end"`
	// Model is that of its cards, or Mixed. Older records have neither that nor Cards.
	Model string `json:"model,omitempty"`
	// ExitStatus is known only for an exec.
	ExitStatus *int       `json:"exitStatus,omitempty"`
	Ended      time.Time  `json:"ended"`
	Share      share.ID   `json:"share"`
	Kind       share.Kind `json:"kind"`
	Name       string     `json:"name"`
	Command    string     `json:"command,omitempty"`
	Image      string     `json:"image,omitempty"`
	Cards      []Card     `json:"cards,omitempty"`
	// Limit is its memory-limit, if it had one, and Borrowed the most that it held beyond its cap.
	Limit    share.Bytes `json:"limit,omitempty"`
	Borrowed share.Bytes `json:"borrowed,omitempty"`
	// Of Seconds, it was parked for ParkedSeconds, and its calls waited WakeSeconds for it to be back.
	// HostMemory is the most that it held there.
	Parks         int         `json:"parks,omitempty"`
	ParkedSeconds float64     `json:"parkedSeconds,omitempty"`
	WakeSeconds   float64     `json:"wakeSeconds,omitempty"`
	HostMemory    share.Bytes `json:"hostMemory,omitempty"`
	// Enough is a cap that would have been enough, if the job used far less than it asked for.
	Enough share.Bytes `json:"enough,omitempty"`
}

// Mixed is the Model of a share whose cards are of several.
const Mixed = "mixed"

// Card is what a share had of one GPU. Index is -1 if the node no longer had that when the share ended.
type Card struct {
	Index       int     `json:"index"`
	UUID        string  `json:"uuid"`
	Model       string  `json:"model"`
	GPUSeconds  float64 `json:"gpuSeconds"`
	ByteSeconds float64 `json:"byteSeconds"`
}

// AddCard keeps Model up to date.
func (r *Record) AddCard(c Card) {
	if len(r.Cards) == 0 {
		r.Model = c.Model
	} else if r.Model != c.Model {
		r.Model = Mixed
	}
	r.Cards = append(r.Cards, c)
}

// Booked gives ByteSeconds. In a record that has none, the cap stands for the whole time.
func (r *Record) Booked() float64 {
	return cmp.Or(r.ByteSeconds, r.Seconds*float64(r.GPUs)*float64(r.Cap))
}

// Enough gives Record.Enough for a job that ran well: its peak and a quarter, and room
// for its contexts on another card, if that is at most half of its cap.
func Enough(limit, peak, contexts share.Bytes) share.Bytes {
	const step = 256 * share.MiB
	enough := (peak + peak/4 + contexts + 2*step - 1) / step * step // a step more, for what the library keeps back
	if peak == 0 || enough > limit/2 {
		return 0
	}
	return enough
}

const suffix = ".jsonl"

func pathOf(dir string, number int) string {
	return filepath.Join(dir, fmt.Sprintf("%08d%s", number, suffix))
}

// numbers lists the files, oldest first.
func numbers(dir string) (all []int, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if n, err := strconv.Atoi(strings.TrimSuffix(entry.Name(), suffix)); err == nil && filepath.Base(pathOf(dir, n)) == entry.Name() {
			all = append(all, n)
		}
	}
	return all, err
}

// Read passes each record's line to each, oldest first, and says how many were damaged.
// The line ends with its newline, and is good only until each returns.
func Read(dir string, each func(line []byte)) (damaged int, err error) {
	return readFiles(dir, gjson.ValidBytes, each)
}

// Skim is a faster Read for a caller that prints no line. It finds each line that was cut short, but not all other damage.
func Skim(dir string, each func(line []byte)) (damaged int, err error) {
	return readFiles(dir, func(line []byte) bool {
		count := func(s string) int { return bytes.Count(line, []byte(s)) }
		closed := bytes.HasSuffix(line, []byte("}\n")) && count(`\`) == 0 && count(`"`)%2 == 0 && count("{") == count("}")
		return closed || gjson.ValidBytes(line)
	}, each)
}

func readFiles(dir string, valid func(line []byte) bool, each func(line []byte)) (damaged int, err error) {
	all, err := numbers(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	}
	for i := 0; err == nil && i < len(all); i++ {
		var file *os.File
		if file, err = os.Open(pathOf(dir, all[i])); err == nil {
			var bad int
			bad, err = readLines(file, valid, each)
			damaged, err = damaged+bad, errors.Join(err, file.Close())
		} else if errors.Is(err, fs.ErrNotExist) {
			err = nil // it was the oldest, and has just been dropped
		}
	}
	return damaged, err
}

func readLines(r io.Reader, valid func(line []byte) bool, each func(line []byte)) (damaged int, err error) {
	for lines := bufio.NewReaderSize(r, 256<<10); ; {
		switch line, err := lines.ReadSlice('\n'); {
		case errors.Is(err, io.EOF):
			return damaged, nil // what is left is being written
		case err != nil && !errors.Is(err, bufio.ErrBufferFull):
			return damaged, err
		case err == nil && line[0] == '{' && valid(line):
			each(line)
		case len(line) > 1:
			damaged++
		}
	}
}
