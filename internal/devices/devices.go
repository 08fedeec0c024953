// Package devices matches cards against the lists that share.ParseDevices reads.
package devices

import (
	"slices"
	"strconv"
	"strings"
)

// Matches reports whether name is the card's index, its UUID, or the start of its UUID.
func Matches(name string, index int, uuid string) bool {
	return name == strconv.Itoa(index) || name != "" && strings.HasPrefix(uuid, name)
}

// Explicit reports whether a list names cards. An empty list and "all" do not.
func Explicit(list []string) bool {
	return len(list) > 0 && list[0] != "all"
}

// Allow reports whether a list lets its owner use the card.
func Allow(list []string, index int, uuid string) bool {
	return !Explicit(list) || slices.ContainsFunc(list, func(name string) bool { return Matches(name, index, uuid) })
}

// IsModel reports whether an item of a request's devices is a model. A number like 4090 is one.
func IsModel(name string) bool {
	index, err := strconv.Atoi(name)
	return err == nil && index >= 100 || err != nil && !strings.HasPrefix(name, "GPU")
}

var spacing = strings.NewReplacer(" ", "", "-", "", "_", "")

// IsOf reports whether name is a model, and a part of the name that NVML gives a card.
func IsOf(name, model string) bool {
	return IsModel(name) && strings.Contains(spacing.Replace(strings.ToLower(model)), spacing.Replace(name))
}

// Choose is Allow for a request's devices, which may hold models.
func Choose(list []string, index int, uuid, model string) bool {
	return Allow(list, index, uuid) || slices.ContainsFunc(list, func(name string) bool { return IsOf(name, model) })
}

// Short gives a card's name without its maker's and its brand's.
func Short(model string) string {
	return strings.TrimPrefix(strings.TrimPrefix(model, "NVIDIA "), "GeForce ")
}
