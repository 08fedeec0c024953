// Package users looks login names up through NSS, which may be a slow directory server.
package users

import (
	"context"
	"errors"
	"fmt"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	// Root pays for the shares that name no user.
	Root = "root"

	freshFor = time.Minute
	timeout  = 10 * time.Second
)

// ErrUnknown means that the node has no such user.
var ErrUnknown = errors.New("this node has no such user")

// User is a login.
type User struct {
	Name string
	UID  int
}

// Directory remembers its answers. An old one is given at once, and renewed in the background.
type Directory struct {
	calls  singleflight.Group
	known  sync.Map // of answer, by uid or by name
	groups sync.Map // of gids, by a user's name
}

type answer struct {
	User
	at time.Time
}

// ByID names a user who has no entry by the number, as ps does.
func (d *Directory) ByID(ctx context.Context, uid int) (User, error) {
	if uid == 0 {
		return User{Root, 0}, nil
	}
	found, err := d.get(ctx, uid, func() (*user.User, error) {
		found, err := user.LookupId(strconv.Itoa(uid))
		if errors.As(err, new(user.UnknownUserIdError)) {
			return &user.User{Username: strconv.Itoa(uid), Uid: strconv.Itoa(uid)}, nil
		}
		return found, err
	})
	if err != nil {
		return User{strconv.Itoa(uid), uid}, err
	}
	return found, nil
}

// ByName also takes a name in the wrong case, and a uid.
func (d *Directory) ByName(ctx context.Context, name string) (User, error) {
	if name == Root {
		return User{Root, 0}, nil
	}
	return d.get(ctx, name, func() (*user.User, error) {
		for _, spelling := range []string{name, strings.ToLower(name)} {
			if found, err := user.Lookup(spelling); !errors.As(err, new(user.UnknownUserError)) {
				return found, err
			}
		}
		if found, err := user.LookupId(name); err == nil {
			return found, nil
		}
		return nil, ErrUnknown
	})
}

func (d *Directory) get(ctx context.Context, key any, lookup func() (*user.User, error)) (User, error) {
	last, known := d.known.Load(key)
	if known && time.Since(last.(answer).at) < freshFor {
		return last.(answer).User, nil
	}
	done := d.calls.DoChan(fmt.Sprintf("%#v", key), func() (any, error) {
		found, err := lookup()
		if errors.Is(err, ErrUnknown) {
			d.known.Delete(key)
		}
		if err != nil {
			return User{}, err
		}
		uid, err := strconv.Atoi(found.Uid)
		d.known.Store(key, answer{User{found.Username, uid}, time.Now()})
		return User{found.Username, uid}, err
	})
	if known {
		return last.(answer).User, nil
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	select {
	case result := <-done:
		return result.Val.(User), result.Err
	case <-ctx.Done():
		return User{}, ctx.Err()
	}
}

// Groups gives the gids of a user as LookUpGroups last found them. It never blocks.
func (d *Directory) Groups(name string) []string {
	last, _ := d.groups.Load(name)
	gids, _ := last.([]string)
	return gids
}

// LookUpGroups asks anew. It fails only if there is no earlier answer to go by.
func (d *Directory) LookUpGroups(ctx context.Context, name string) error {
	done := d.calls.DoChan("groups of "+name, func() (any, error) {
		var gids []string
		found, err := user.Lookup(name)
		if err == nil {
			gids, err = found.GroupIds()
		} else if errors.As(err, new(user.UnknownUserError)) {
			err = nil
		}
		if err == nil {
			d.groups.Store(name, gids)
		}
		return nil, err
	})
	patience := timeout
	if _, known := d.groups.Load(name); known {
		patience = time.Second / 4
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var err error
	select {
	case result := <-done:
		err = result.Err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if _, known := d.groups.Load(name); known {
		return nil
	}
	return err
}
