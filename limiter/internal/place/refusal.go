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
	r := ask.Request
	reasons := make([]string, len(candidates))
	possible := 0
	for i, c := range candidates {
		part := Part(c, r)
		mayFit := part.Cap <= policy.Most(c)
		switch obstacle := notForPartition(ask, count); {
		case c.Problem != "":
			reasons[i], mayFit = noShares(c), true
		case c.MIG != nil && obstacle != "":
			reasons[i], mayFit = fmt.Sprintf("%s is in MIG mode, which rules out %s", c.Label, obstacle), false
		case c.MIG == nil && r.Isolation == share.IsolationMIG:
			reasons[i], mayFit = partitionOffer(c), false
		case c.MIG != nil && (mayFit || policy.Most(c) == c.Usable):
			reasons[i] = partitionOffer(c)
		default:
			reasons[i] = Shortfall(c, part, policy)
		}
		if mayFit {
			possible++
		}
	}

	subject, wanted := "no GPU has", r.Memory.String()
	if count > 1 {
		subject = fmt.Sprintf("fewer than %d GPUs have", count)
	}
	if r.Compute != 0 {
		wanted += fmt.Sprintf(" of memory and %v of its time", r.Compute)
	}
	err, fix := &client.Error{Code: client.CodeInvalid}, "Ask for less"
	if r.Isolation == share.IsolationMIG || r.Isolation == share.IsolationSoft {
		fix += ", or with isolation=auto"
	}
	if possible >= count {
		err.Code, fix = client.CodeNoRoom, fix+", or see who holds them with `gpu-shared status`"
	}
	err.Message = fmt.Sprintf("%s %s free for %v: %s. %s.", subject, wanted, ask.Owner, strings.Join(reasons, ", "), fix)
	return err
}

// Shortfall says what a card can offer in place of a soft share that does not fit.
func Shortfall(c Card, g share.GPU, policy Policy) string {
	switch most := policy.Most(c); {
	case c.Problem != "":
		return noShares(c)
	case g.Cap > most && most < c.Usable:
		return fmt.Sprintf("%s allows %v a share (max.memory in the node's config)", c.Label, most)
	case c.MIG != nil:
		return c.Label + " is in MIG mode"
	case g.Cap <= c.Free() && !c.Guarantees(g.Compute):
		return fmt.Sprintf("%s has %.4g%% of its time left to guarantee", c.Label, float64(100-c.Compute))
	case c.Others > c.Reserve:
		return fmt.Sprintf("%s has %v of %v (processes with no share hold %v)", c.Label, c.Free(), c.Usable, c.Others)
	default:
		return fmt.Sprintf("%s has %v of %v", c.Label, c.Free(), c.Usable)
	}
}

func noShares(c Card) string {
	return fmt.Sprintf("%s takes no shares (%s)", c.Label, c.Problem)
}
