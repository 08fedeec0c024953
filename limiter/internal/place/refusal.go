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
		reasons[i] = Shortfall(c, Part(c, ask.Request), policy)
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
	wanted := memory.String()
	if ask.Request.Compute != 0 {
		wanted += fmt.Sprintf(" of memory and %v of its time", ask.Request.Compute)
	}
	err.Message = fmt.Sprintf("%s %s free for %v: %s. %s", subject, wanted, ask.Owner, strings.Join(reasons, ", "), fix)
	return err
}

// Shortfall says what a card can offer in place of a part that does not fit.
func Shortfall(c Card, g share.GPU, policy Policy) string {
	switch most := policy.Most(c); {
	case c.Problem != "":
		return fmt.Sprintf("%s takes no shares (%s)", c.Label, c.Problem)
	case g.Cap > most && most < c.Usable:
		return fmt.Sprintf("%s allows %v a share (max.memory in the node's config)", c.Label, most)
	case g.Cap <= c.Free() && g.Compute > 100-c.Compute:
		return fmt.Sprintf("%s has %.4g%% of its time left to guarantee", c.Label, float64(100-c.Compute))
	case c.Others > c.Reserve:
		return fmt.Sprintf("%s has %v of %v (processes with no share hold %v)", c.Label, c.Free(), c.Usable, c.Others)
	default:
		return fmt.Sprintf("%s has %v of %v", c.Label, c.Free(), c.Usable)
	}
}
