package admit

import (
	"fmt"
	"slices"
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
		var mayFit bool
		reasons[i], mayFit = obstacle(ask, count, c, policy)
		if mayFit {
			possible++
		}
	}

	subject, wanted := "no GPU has", r.Memory.String()
	if count > 1 {
		subject = fmt.Sprintf("fewer than %d GPUs have", count)
	}
	if wantsOneModel(ask, count) && len(byModel(candidates)) > 1 {
		subject = fmt.Sprintf("fewer than %d GPUs of one model have", count)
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

// obstacle says what a card offers a request that it does not take, and whether it might take it later.
func obstacle(ask client.Ask, count int, c Card, policy Policy) (reason string, mayFit bool) {
	part := Part(c, ask.Request)
	mayFit = part.Cap <= policy.Most(c) && c.Usable > 0
	switch ruledOut := notForPartition(ask, count); {
	case c.Problem != "":
		return noShares(c), mayFit || c.Usable == 0
	case c.MIG != nil && ruledOut != "":
		return fmt.Sprintf("%s is in MIG mode, which rules out %s", c.Label, ruledOut), false
	case c.MIG == nil && ask.Request.Isolation == share.IsolationMIG:
		return partitionOffer(c), false
	case c.MIG != nil && (mayFit || policy.Most(c) == c.Usable):
		return partitionOffer(c), mayFit
	default:
		return shortfall(c, part, policy), mayFit
	}
}

// Explain says of each card why Place chose it for a request, or passed it over.
func Explain(ask client.Ask, cards []Card, policy Policy, chosen []share.GPU) []string {
	policy = policy.forAsk(ask)
	candidates, count, _ := narrow(ask, cards)
	reasons := make([]string, len(cards))
	for i, c := range cards {
		reason, _ := obstacle(ask, count, c, policy)
		switch {
		case slices.ContainsFunc(chosen, func(g share.GPU) bool { return g.UUID == c.UUID }):
			reasons[i] = "chosen: " + reason
		case len(ask.Exact) > 0 || !slices.ContainsFunc(candidates, func(other Card) bool { return other.Index == c.Index }):
			reasons[i] = "not chosen: " + c.Label + " is not among the devices that the owner may use"
		case len(chosen) == 0 || c.MIG == nil && !policy.Fits(c, Part(c, ask.Request)):
			reasons[i] = "not chosen: " + reason
		case chosen[0].Partition.Profile != "":
			reasons[i] = "not chosen, as another card has a better partition: " + reason
		default:
			reasons[i] = fmt.Sprintf("not chosen, as other cards suit better (pack is %v): %s", policy.packs(ask), reason)
		}
	}
	return reasons
}

// shortfall says what a card can offer in place of a soft share that does not fit.
func shortfall(c Card, g share.GPU, policy Policy) string {
	switch most := policy.Most(c); {
	case c.Problem != "":
		return noShares(c)
	case g.Cap > most && most < c.Usable:
		return fmt.Sprintf("%s allows %v a share (max.memory in the node's config)", c.Label, most)
	case c.MIG != nil:
		return c.Label + " is in MIG mode"
	case g.Cap <= max(c.Free(), 0) && !c.Guarantees(g.Compute):
		return fmt.Sprintf("%s has %.4g%% of its time left to guarantee", c.Label, float64(max(100-c.Compute-c.WakingCompute, 0)))
	case c.Waking > 0:
		return fmt.Sprintf("%s has %v free of %v (parked tenants wait for %v)", c.Label, max(c.Free(), 0), c.Usable, c.Waking)
	case c.Others > c.Reserve:
		return fmt.Sprintf("%s has %v free of %v (processes with no share hold %v)", c.Label, max(c.Free(), 0), c.Usable, c.Others)
	default:
		return fmt.Sprintf("%s has %v free of %v", c.Label, max(c.Free(), 0), c.Usable)
	}
}

func noShares(c Card) string {
	return fmt.Sprintf("%s takes no shares (%s)", c.Label, c.Problem)
}
