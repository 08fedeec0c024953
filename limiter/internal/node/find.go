package node

import (
	"path"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// named is a share or a waiting request, as a user may name it.
type named struct {
	id    share.ID
	owner share.Owner
	user  string
	// own means that the caller may act on it.
	own bool
}

// stoppable gives the shares that have not ended. A user owns those that the user asked for or pays for.
func (n *Node) stoppable(caller Caller) (all []named) {
	for _, t := range n.store.Tenants().All() {
		if t.State != client.StateDraining {
			all = append(all, named{t.Share.ID, t.Share.Owner, t.Share.User, caller.MayStop(t.UID, t.UserID)})
		}
	}
	return all
}

// findOwn is find for a verb that only the owner may use.
func findOwn(all []named, name, verb string) (named, error) {
	found, err := find(all, name, false)
	if err == nil && !found.own {
		err = admit.Refuse(client.CodeForbidden, "%v (%s) is not yours to %s; ask its user, or run this as root", found.owner, found.id, verb)
	}
	return found, err
}

// find gives the one with that id or name, or else with that prefix of an id. With loose,
// a prefix of a name will do too. The caller's own come first, since users choose like names.
func find(all []named, name string, loose bool) (named, error) {
	name = strings.TrimSpace(name)
	exact := func(n named) bool { return string(n.id) == name || n.owner.ID == name || n.owner.Name == name }
	prefix := func(n named) bool {
		return strings.HasPrefix(string(n.id), name) || strings.HasPrefix(n.owner.ID, name) && (loose || !n.owner.Kind.OnHost()) ||
			loose && strings.HasPrefix(n.owner.Name, name)
	}
	for _, matches := range []func(named) bool{exact, prefix} {
		found := slices.DeleteFunc(slices.Clone(all), func(n named) bool { return name == "" || !matches(n) })
		if slices.ContainsFunc(found, func(n named) bool { return n.own }) {
			found = slices.DeleteFunc(found, func(n named) bool { return !n.own })
		}
		if len(found) == 1 {
			return found[0], nil
		}
		if len(found) > 1 {
			return named{}, admit.Refuse(client.CodeInvalid, "%.64q fits %d shares, %s and %s among them; give the share's id from `gpu-shared status`",
				name, len(found), found[0].id, found[1].id)
		}
	}
	return named{}, admit.Refuse(client.CodeNotFound, "no share has the name or id %.64q; `gpu-shared status` lists them", name)
}

// toStop is findOwn for a name that may be a pattern. A pattern passes over the shares of others.
func toStop(all []named, name string) ([]named, error) {
	name = strings.TrimSpace(name)
	flat := strings.NewReplacer("/", "\x00") // so that * matches a slash too
	fits := func(text string) bool { fits, _ := path.Match(flat.Replace(name), flat.Replace(text)); return fits }
	// A share may be called run[1].
	if !strings.ContainsAny(name, "*?[") || !fits(name) && slices.ContainsFunc(all, func(n named) bool { return n.own && n.owner.Name == name }) {
		found, err := findOwn(all, name, "stop")
		return []named{found}, err
	}
	if _, err := path.Match(name, ""); err != nil {
		return nil, admit.Refuse(client.CodeInvalid, "%.64q is not a pattern; write one with *, ? and [a-z], and put \\ before any of those that is part of the name", name)
	}
	found := slices.DeleteFunc(slices.Clone(all), func(n named) bool { return !n.own || !fits(n.owner.Name) })
	if len(found) == 0 {
		return nil, admit.Refuse(client.CodeNotFound, "no share that you may stop has a name like %.64q; `gpu-shared status` lists them", name)
	}
	return found, nil
}
