// Package describe holds the words that status, top and doctor share.
package describe

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// muchUnlisted is the size from which the daemon records an event, too.
const muchUnlisted = share.GiB

// Name gives an owner's name or the start of its id, safe to print and at most so many columns wide.
func Name(owner share.Owner, columns int) string {
	return Text(cmp.Or(owner.Name, fmt.Sprintf("%.12s", owner.ID)), columns)
}

// Text is Name for any of a user's text. It gives "?" for none.
func Text(s string, columns int) string {
	return text.Cut(cmp.Or(text.Plain(s), "?"), columns)
}

// Queue gives the rows of a table of waiting requests, with its heading.
func Queue(queue []client.Waiter, now time.Time, nameColumns int) [][]string {
	rows := [][]string{{"PLACE", "ID", "NAME", "USER", "MEMORY", "WAITED", "WAITS FOR"}}
	timed := slices.ContainsFunc(queue, func(w client.Waiter) bool { return !w.LatestStart.IsZero() })
	if timed {
		rows[0] = append(rows[0], "LATEST START")
	}
	for i, w := range queue {
		memory := w.Request.Memory.String()
		if w.Request.GPUs > 1 {
			memory += fmt.Sprint(" x", w.Request.GPUs)
		}
		rows = append(rows, []string{
			strconv.Itoa(w.Place), string(w.ID), Name(w.Owner, nameColumns), Text(w.User, nameColumns/2+2), memory,
			max(now.Sub(w.Since), 0).Round(time.Second).String(), awaited(w, nameColumns),
		})
		if start := "-"; timed {
			if !w.LatestStart.IsZero() {
				start = "in " + Time(w.LatestStart.Sub(now))
			}
			rows[i+1] = append(rows[i+1], start)
		}
	}
	return rows
}

// Time gives a time that is yet to pass, rounded up to the minute unless it is short.
func Time(d time.Duration) string {
	if d > 10*time.Minute {
		d = (d + time.Minute - 1).Truncate(time.Minute)
	}
	return share.FormatTime(max(d, 0))
}

// Users gives the rows of a table of totals, each against its quota, with its heading. Groups come last, as @NAME.
func Users(status client.Status, nameColumns int) [][]string {
	users := slices.Clone(status.Users)
	for _, group := range status.Groups {
		group.User = "@" + group.User
		users = append(users, group)
	}
	rows := [][]string{{"USER", "MEMORY", "COMPUTE", "SHARES", "WAITING"}}
	for _, u := range users {
		rows = append(rows, []string{
			Text(u.User, nameColumns), against(u.Memory, u.MemoryQuota), against(share.Percent(math.Round(float64(u.Compute))), u.ComputeQuota),
			against(u.Shares, u.SharesQuota), strconv.Itoa(u.Waiting),
		})
	}
	return rows
}

func against[T any](total T, quota *T) string {
	if quota == nil {
		return fmt.Sprint(total)
	}
	return fmt.Sprintf("%v / %v", total, *quota)
}

// Cap gives a share's cap on its i-th card.
func Cap(s client.ShareStatus, i int) string {
	if s.Auto {
		return fmt.Sprintf("%v (auto)", s.GPUs[i].Cap)
	}
	return s.GPUs[i].Cap.String()
}

// IsUnused reports whether a table may leave out a share's i-th card. An auto share has every card, and most use one.
func IsUnused(s client.ShareStatus, i int) bool {
	used := func(g share.GPU) bool { return g.Cap > 0 }
	return s.Auto && !used(s.GPUs[i]) && s.Use[i].Memory == 0 && (i > 0 || slices.ContainsFunc(s.GPUs, used))
}

// State gives "" for a share that is simply running.
func State(s client.ShareStatus) string {
	switch {
	case s.State == client.StateBooked:
		return "not started"
	case s.State == client.StateRunning:
		return ""
	case s.State == client.StateParked && s.Parking != nil && !s.Parking.WaitingSince.IsZero():
		return "parked, waits for " + text.Plain(string(cmp.Or(s.Parking.Reason, client.WaitRoom)))
	default:
		return string(s.State)
	}
}

func awaited(w client.Waiter, nameColumns int) string {
	if w.Reason == client.WaitService {
		return "service " + Name(w.Behind, nameColumns)
	}
	return text.Plain(string(w.Reason))
}

// Closed gives a word or two for a card that has a Problem.
func Closed(g client.GPUStatus) string {
	switch {
	case !g.Healthy:
		return "unhealthy"
	case g.Cordoned:
		return "cordoned"
	}
	return "closed"
}

// A Warning is something wrong with a card that may still take shares.
type Warning struct {
	Cause, Fix string
}

// Warnings gives a card's, each with a cause that reads on from "GPU 0: ".
func Warnings(g client.GPUStatus) (all []Warning) {
	if g.Unwatched != "" {
		all = append(all, Warning{
			fmt.Sprintf("the watchdog gets no samples (%s), so it cannot stop a process that goes around the library", text.Line(g.Unwatched)),
			"check that `nvidia-smi --query-compute-apps=pid,used_memory --format=csv` shows each process's memory; " +
				"if it does not, upgrade the driver, and if it does, run the daemon in the host's pid namespace",
		})
	}
	if g.Exclusive {
		all = append(all, Warning{
			"its compute mode is EXCLUSIVE_PROCESS, so only one process can use it at a time",
			fmt.Sprintf("run `nvidia-smi -i %d -c DEFAULT` as root", g.Index),
		})
	}
	if g.Unlisted >= muchUnlisted {
		all = append(all, Warning{
			fmt.Sprintf("%v is in use that NVML lists under no process, and cannot be booked", g.Unlisted),
			"run `fuser -v /dev/nvidia*` as root on the host, and stop what should not be there, such as the workers of a program that has died",
		})
	}
	return all
}

// Error adds what to expect, if the daemon is still waiting for the driver.
func Error(err error) error {
	if client.CodeOf(err) == client.CodeNotReady {
		return fmt.Errorf("%w. The daemon is running, and serves as soon as NVIDIA's driver is loaded; `gpu-shared doctor` checks the driver", err)
	}
	return err
}
