package config

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/internal/text"
)

// Groups gives the gid of each group that has a table, by the table's name. It asks NSS, which may be slow.
func (c Config) Groups() (map[string]string, error) {
	gids := map[string]string{}
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(c.GroupQuotas)), slices.Sorted(maps.Keys(c.GroupMax))) {
		group, err := user.LookupGroup(name)
		if errors.As(err, new(user.UnknownGroupError)) {
			group, err = user.LookupGroup(strings.ToLower(strings.TrimSpace(name)))
		}
		if errors.As(err, new(user.UnknownGroupError)) {
			return nil, fmt.Errorf("%s has a table for the group %.64q, which this node lacks; it has %s. Correct the name, or make the group", c.Path, name, someGroups())
		} else if err != nil {
			return nil, fmt.Errorf("looking up the group %.64q of %s: %w; check `getent group`", name, c.Path, err)
		}
		gids[name] = group.Gid
	}
	return gids, nil
}

// someGroups lists the first of those that are for people.
func someGroups() string {
	const firstGID, lastGID, most = 1000, 60000, 40
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	out, _ := exec.CommandContext(ctx, "getent", "group").Output() // the list is only a help
	var names []string
	for line := range strings.Lines(string(out)) {
		if fields := strings.Split(line, ":"); len(fields) > 2 && len(names) < most {
			if gid, _ := strconv.Atoi(fields[2]); gid >= firstGID && gid <= lastGID {
				names = append(names, text.Plain(fields[0]))
			}
		}
	}
	if names == nil {
		return "those that `getent group` lists"
	}
	return strings.Join(names, ", ") + " and the others that `getent group` lists"
}
