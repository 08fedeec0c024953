package client

import "context"

// ShowWaitingPods does nothing.
func (c *Client) ShowWaitingPods(context.Context, []Waiter) error { return nil }
