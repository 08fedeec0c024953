// Package client speaks to the gpu-shared daemon: HTTP and JSON on a Unix socket.
package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"time"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/internal/unixhttp"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// timeout is longer than the daemon holds any call, waiting for events included. In the queue, each place adds up to a second.
const timeout = time.Minute

// ErrDown means that no daemon listens on the socket.
var ErrDown = errors.New("the gpu-shared daemon is not running")

// Client calls one daemon. A refusal comes back as an *Error.
type Client struct {
	socket string
	// OnWait, if set, is given a line for the user when Grant joins the queue, and when its place or its reason changes.
	OnWait func(message string)
	// OnQueue, if set, is given the request's id each time that Grant hears of its place in the queue.
	OnQueue func(share.ID)
}

// New gives a client of the daemon that uses stateDir. It connects at each call.
func New(stateDir string) *Client {
	return &Client{socket: layout.Socket(stateDir)}
}

// Status gives the node's cards and shares.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, "GET", "/v1/status", nil)
}

// Grant books a share. If the request is put in the queue, Grant waits there, also through a restart of the daemon.
func (c *Client) Grant(ctx context.Context, ask Ask) (Grant, error) {
	var queued *Waiter
	tell := func(message string) {
		if c.OnWait != nil {
			c.OnWait(message)
		}
	}
	for away := false; ; {
		grant, err := callWithin[Grant](ctx, c, timeout+time.Duration(cmp.Or(queued, &Waiter{}).Place)*time.Second, "POST", "/v1/shares", ask)
		refusal, answered := errors.AsType[*Error](err)
		switch {
		case answered && refusal.Waiter != nil:
			if w := refusal.Waiter; queued == nil || away || w.Place != queued.Place || w.Reason != queued.Reason {
				tell(refusal.Message)
			}
			if queued, away = refusal.Waiter, false; c.OnQueue != nil {
				c.OnQueue(queued.ID)
			}
			continue
		// Once in the queue, there is no room only for this connection.
		case err == nil || queued == nil || answered && refusal.Code != CodeNotReady && refusal.Code != CodeNoRoom:
			return grant, err
		case !queued.Until.IsZero() && time.Now().After(queued.Until):
			return grant, &Error{Code: CodeTimedOut, Message: fmt.Sprintf("the wait of %v is over: %v", ask.Owner, err)}
		case !away && ctx.Err() == nil:
			away = true
			tell(fmt.Sprintf("%v keeps its place in the queue until the daemon answers again: %v", ask.Owner, err))
		}
		if !retry.Sleep(ctx, time.Second/4) {
			return grant, ctx.Err()
		}
	}
}

// Bind ties a share to a container that has been created but not started.
func (c *Client) Bind(ctx context.Context, id share.ID, binding Binding) error {
	_, err := call[struct{}](ctx, c, "POST", "/v1/shares/"+url.PathEscape(string(id))+"/bindings", binding)
	return err
}

// Adopt has a running container held to its cap, or else killed.
func (c *Client) Adopt(ctx context.Context, adoption Adoption) (Adopted, error) {
	return call[Adopted](ctx, c, "POST", "/v1/adoptions", adoption)
}

// Command has the daemon run one of gpu-shared's commands that only report, such as doctor, on its node.
func (c *Client) Command(ctx context.Context, args []string) (Output, error) {
	return call[Output](ctx, c, "POST", "/v1/commands", &args)
}

// Set changes the share, or the waiting request, that has this id or name, or a unique prefix of its id
// or of its owner's.
func (c *Client) Set(ctx context.Context, name string, change Change) (Changed, error) {
	return call[Changed](ctx, c, "PATCH", sharePath(name), change)
}

// Release ends a share if its tenant has gone. The daemon keeps a share that is
// in use. It ends an unused one by itself, unless an allotment or a claim owns it.
func (c *Client) Release(ctx context.Context, id share.ID) error {
	_, err := call[struct{}](ctx, c, "DELETE", "/v1/shares/"+url.PathEscape(string(id)), nil)
	return err
}

// Finish is Release for an exec, which knows its command's exit status.
func (c *Client) Finish(ctx context.Context, id share.ID, status int) error {
	_, err := call[struct{}](ctx, c, "DELETE", fmt.Sprintf("/v1/shares/%s?status=%d", id, status), nil)
	return err
}

// Stop ends a share's processes with SIGTERM, and after 10 s with SIGKILL, or takes a request
// out of the queue. name is its name, or a unique prefix of its id or of its container's.
func (c *Client) Stop(ctx context.Context, name string) (Stopped, error) {
	return call[Stopped](ctx, c, "POST", sharePath(name)+"/stop", nil)
}

// StopAll is Stop for a selection. None of its requests starts in the room that the others free.
func (c *Client) StopAll(ctx context.Context, which Selection) ([]Stopped, error) {
	return call[[]Stopped](ctx, c, "POST", "/v1/stops", which)
}

// Cordon keeps new shares off the card that has this index or UUID, until Uncordon.
func (c *Client) Cordon(ctx context.Context, gpu string, cordon Cordon) (GPUStatus, error) {
	return call[GPUStatus](ctx, c, "PUT", "/v1/gpus/%20"+url.PathEscape(gpu)+"/cordon", cordon)
}

// Uncordon lets a card take new shares again.
func (c *Client) Uncordon(ctx context.Context, gpu string) (GPUStatus, error) {
	return call[GPUStatus](ctx, c, "DELETE", "/v1/gpus/%20"+url.PathEscape(gpu)+"/cordon", nil)
}

// Park moves a tenant that has park-after to host memory, whether or not it is idle. name is as for Stop.
// It gives the share once that is done, or after 30 s in the state that it has reached.
func (c *Client) Park(ctx context.Context, name string) (ShareStatus, error) {
	return call[ShareStatus](ctx, c, "POST", sharePath(name)+"/park", nil)
}

// Resume brings a parked tenant back as its next CUDA call would. It returns like Park.
func (c *Client) Resume(ctx context.Context, name string) (ShareStatus, error) {
	return call[ShareStatus](ctx, c, "POST", sharePath(name)+"/resume", nil)
}

// SetMIGMode turns MIG on or off on the card that has this index or UUID, and
// gives the card's state. It never resets a card.
func (c *Client) SetMIGMode(ctx context.Context, gpu string, enabled bool) (GPUStatus, error) {
	return call[GPUStatus](ctx, c, "PUT", "/v1/gpus/"+url.PathEscape(gpu)+"/mig", MIGMode{Enabled: enabled})
}

// Events gives the kept events whose Seq is above after, oldest first.
func (c *Client) Events(ctx context.Context, after uint64) ([]Event, error) {
	return call[[]Event](ctx, c, "GET", fmt.Sprintf("/v1/events?after=%d", after), nil)
}

// Notify records a notice as an event. The daemon records its own refusals itself.
func (c *Client) Notify(ctx context.Context, notice Notice) error {
	_, err := call[struct{}](ctx, c, "POST", "/v1/events", notice)
	return err
}

// Follow passes each event whose Seq is above after to handle, until ctx ends.
// It waits out a daemon that is down.
func (c *Client) Follow(ctx context.Context, after uint64, handle func(Event)) {
	for ctx.Err() == nil {
		retry.Until(ctx, time.Second, func() bool {
			events, err := call[[]Event](ctx, c, "GET", fmt.Sprintf("/v1/events?after=%d&wait=true", after), nil)
			for _, event := range events {
				handle(event)
				after = event.Seq
			}
			return err == nil
		})
	}
}

func sharePath(name string) string {
	// A server would take a name of dots for a step in the path, and an empty one for none. It drops spaces.
	return "/v1/shares/%20" + url.PathEscape(name)
}

func call[T any](ctx context.Context, c *Client, method, path string, in any) (T, error) {
	return callWithin[T](ctx, c, timeout, method, path, in)
}

func callWithin[T any](ctx context.Context, c *Client, timeout time.Duration, method, path string, in any) (out T, err error) {
	var body []byte
	if in != nil {
		if body, err = json.Marshal(in); err != nil {
			return out, err
		}
	}
	status, answer, err := unixhttp.Do(ctx, timeout, c.socket, method, path, body)
	if _, down := errors.AsType[unixhttp.DialError](err); down {
		return out, fmt.Errorf("%w (%w); start it with `systemctl start gpu-shared` or `gpu-shared daemon`", ErrDown, err)
	}
	if err != nil {
		return out, fmt.Errorf("the gpu-shared daemon did not answer (%w); see its log", err)
	}
	if status != unixhttp.OK {
		refusal := new(Error)
		if json.Unmarshal(answer, refusal) != nil || refusal.Message == "" {
			return out, fmt.Errorf("the gpu-shared daemon answered %q; if it is older than this program, restart it", status)
		}
		return out, refusal
	}
	if err := json.Unmarshal(answer, &out); err != nil {
		return out, fmt.Errorf("reading the gpu-shared daemon's answer: %w", err)
	}
	return out, nil
}

// CodeOf gives the class of a refusal, or "" for any other error.
func CodeOf(err error) Code {
	if refusal, ok := errors.AsType[*Error](err); ok {
		return refusal.Code
	}
	return ""
}
