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
