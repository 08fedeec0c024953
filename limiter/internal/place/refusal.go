package place

import (
	"fmt"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// refusal says, card by card, why a request does not fit. Only one that may fit
// later is refused for want of room.
func refusal(ask client.Ask, count int, candidates []Card, policy Policy) error {
	memory := ask.Request.Memory
	reasons := make([]string, len(candidates))
	possible := 0
	for i, c := range candidates {
		reasons[i] = Shortfall(c, memory.Of(c.Usable), policy)
		if c.Problem != "" || memory.Of(c.Usable) <= policy.Most(c) {
			possible++
		}
	}
	subject := "no GPU has"
	if count > 1 {
		subject = fmt.Sprintf("fewer than %d GPUs have", count)
	}
	err := &client.Error{Code: client.CodeInvalid}
	fix := "Ask for less."
	if possible >= count {
		err.Code, fix = client.CodeNoRoom, "Ask for less, or see who holds them with `gpu-shared status`."
	}
	err.Message = fmt.Sprintf("%s %v free for %v: %s. %s", subject, memory, ask.Owner, strings.Join(reasons, ", "), fix)
	return err
}

// Shortfall says what a card can offer to a request for that cap.
func Shortfall(c Card, limit share.Bytes, policy Policy) string {
	switch most := policy.Most(c); {
	case c.Problem != "":
		return fmt.Sprintf("%s takes no shares (%s)", c.Label, c.Problem)
	case limit > most && most < c.Usable:
		return fmt.Sprintf("%s allows %v a share (max.memory in the node's config)", c.Label, most)
	case c.Others > c.Reserve:
		return fmt.Sprintf("%s has %v of %v (processes with no share hold %v)", c.Label, c.Free(), c.Usable, c.Others)
	default:
		return fmt.Sprintf("%s has %v of %v", c.Label, c.Free(), c.Usable)
	}
}
