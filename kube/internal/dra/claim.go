package dra

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// askOf gives the share that the scheduler has booked for an allocated claim.
func askOf(claim *resourceapi.ResourceClaim, status client.Status, settings config.Config) (client.Ask, error) {
	ask := client.Ask{Owner: share.Owner{Kind: share.KindClaim, ID: string(claim.UID), Name: claim.Namespace + "/" + claim.Name}, Namespace: claim.Namespace}
	var err error
	if ask.Request, err = parametersOf(claim.Status.Allocation.Devices.Config); err != nil {
		return ask, err
	}
	cards, results := offeredCards(status, settings), resultsOf(claim)
	for i, result := range results {
		part, err := partOf(result, cards, settings)
		if err == nil {
			err = checkAmounts(amountsOf(claim, result.Request))
		}
		if err == nil && slices.ContainsFunc(results[:i], func(r resourceapi.DeviceRequestAllocationResult) bool {
			return r.Request == result.Request && r.Device == result.Device
		}) {
			err = errors.New("the scheduler gave it one card twice; add `constraints: [{distinctAttribute: gpu-shared.io/uuid}]` " +
				"to the claim, and for more than two GPUs write a request for each")
		}
		if err == nil && part.Partition.Profile != "" && len(results) > 1 {
			err = errors.New("it was given a MIG partition, which must be a claim's only device; " +
				"for several GPUs use the DeviceClass soft.gpu-shared.io")
		}
		if err != nil {
			return ask, fmt.Errorf("request %q: %w", result.Request, err)
		}
		// Separate requests may well meet on a card, and the scheduler has booked their sum.
		if j := slices.IndexFunc(ask.Exact, func(g share.GPU) bool { return g.UUID == part.UUID }); j >= 0 {
			ask.Exact[j].Cap += part.Cap
			ask.Exact[j].Compute += part.Compute
		} else {
			ask.Exact = append(ask.Exact, part)
		}
	}
	if most := settings.Max.GPUs; most != 0 && len(ask.Exact) > most {
		return ask, fmt.Errorf("it has %d GPUs, and this node allows %d (max.gpus in its config); ask for fewer", len(ask.Exact), most)
	}
	if len(ask.Exact) == 0 {
		return ask, errors.New("it has no device of " + driverName)
	}
	return ask, nil
}

// narrow applies a pod's annotations to its claim. They can ask for less, but are never guaranteed more: the notes say where they tried.
func narrow(ask *client.Ask, asked share.Request, cards []client.GPUStatus) (notes []string) {
	ceiling := min(cmp.Or(asked.ComputeLimit, ask.Request.ComputeLimit), cmp.Or(ask.Request.ComputeLimit, asked.ComputeLimit))
	ask.Request = asked.Only(share.InClaim).Or(ask.Request)
	ask.Request.ComputeLimit, ask.Request.Name = ceiling, asked.Name
	for i, g := range ask.Exact {
		card := slices.IndexFunc(cards, func(c client.GPUStatus) bool { return c.UUID == g.UUID })
		memory := asked.Memory.Of(cards[card].Usable)
		if g.Partition.Profile != "" && (memory > 0 || asked.Compute > 0) {
			notes = append(notes, "the pod's claim is a MIG partition, so its annotations for memory and compute do not apply")
			continue
		}
		if memory > g.Cap || asked.Memory.Auto || asked.Compute > g.Compute {
			notes = append(notes, fmt.Sprintf("the pod's annotations ask for more than its claim, which has %v of memory and %v of compute", g.Cap, g.Compute))
		}
		ask.Exact[i].Cap = min(cmp.Or(memory, g.Cap), g.Cap)
		ask.Exact[i].Compute = min(cmp.Or(asked.Compute, g.Compute), cmp.Or(asked.ComputeLimit, g.Compute), g.Compute)
	}
	asked.Memory, asked.Compute, asked.Name = share.Memory{}, 0, ""
	if rest := asked.Without(share.InClaim).Given(); len(rest) > 0 {
		notes = append(notes, "these annotations do not apply to a claim, which chooses its own cards and containers: "+strings.Join(rest, ", "))
	}
	return slices.Compact(notes)
}

// resultsOf gives the devices of ours that a claim has been allocated.
func resultsOf(claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	if claim.Status.Allocation == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(claim.Status.Allocation.Devices.Results),
		func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Driver != driverName })
}

func partOf(result resourceapi.DeviceRequestAllocationResult, cards []client.GPUStatus, settings config.Config) (share.GPU, error) {
	if result.AdminAccess != nil && *result.AdminAccess {
		return share.GPU{}, errors.New("adminAccess is not supported, because the scheduler reserves no memory for it; leave it out")
	}
	for _, g := range cards {
		if !inMIGMode(g) {
			if cardName(g) == result.Device {
				return cardPart(result, g, settings), nil
			}
			continue
		}
		for _, profile := range g.MIG.Profiles {
			for _, start := range profile.Starts {
				if partitionName(g, profile.Name, start) == result.Device {
					return share.GPU{UUID: g.UUID, Partition: share.Partition{Profile: profile.Name, Start: start}}, nil
				}
			}
		}
	}
	return share.GPU{}, fmt.Errorf("this node does not offer %q as a GPU; if its cards have changed, delete and create the pod and its claim, "+
		"and in a DeviceClass of your own select only the types gpu and mig", result.Device)
}

func cardPart(result resourceapi.DeviceRequestAllocationResult, g client.GPUStatus, settings config.Config) share.GPU {
	bytes, shared := result.ConsumedCapacity[memory]
	if !shared { // a scheduler without DRAConsumableCapacity books the whole card
		return share.GPU{UUID: g.UUID, Cap: mostOf(g, settings)}
	}
	time := result.ConsumedCapacity[compute]
	return share.GPU{UUID: g.UUID, Cap: share.Bytes(bytes.Value()), Compute: share.Percent(time.MilliValue()) / 1000}
}

// amountsOf gives the capacity that a request, or "request/subrequest", names.
func amountsOf(claim *resourceapi.ResourceClaim, name string) map[resourceapi.QualifiedName]resource.Quantity {
	name, subName, _ := strings.Cut(name, "/")
	for _, request := range claim.Spec.Devices.Requests {
		if request.Name != name {
			continue
		}
		if request.Exactly != nil && request.Exactly.Capacity != nil {
			return request.Exactly.Capacity.Requests
		}
		for _, sub := range request.FirstAvailable {
			if sub.Name == subName && sub.Capacity != nil {
				return sub.Capacity.Requests
			}
		}
	}
	return nil
}

// checkAmounts refuses the mistakes that the scheduler would round into something else.
func checkAmounts(amounts map[resourceapi.QualifiedName]resource.Quantity) error {
	if bytes, ok := amounts[memory]; ok && bytes.Cmp(size(share.MiB)) < 0 {
		return fmt.Errorf("memory %s is less than 1Mi, as Kubernetes reads a bare number as bytes and m as thousandths; "+
			"write it like 512Mi or 4Gi", &bytes)
	}
	if time := amounts[compute]; !time.IsZero() && time.Cmp(percent(1)) < 0 {
		return fmt.Errorf("compute %s is less than 1; it is a percentage, so write 30 for 30%%", &time)
	}
	return nil
}

// parametersOf reads the opaque parameters. A claim's beat those of its classes.
func parametersOf(configs []resourceapi.DeviceAllocationConfiguration) (share.Request, error) {
	bySource := map[resourceapi.AllocationConfigSource]share.Request{}
	for _, c := range configs {
		if c.Opaque == nil || c.Opaque.Driver != driverName {
			continue
		}
		r, err := parseParameters(c.Opaque.Parameters.Raw)
		if err != nil {
			return r, err
		}
		earlier := bySource[c.Source]
		merged := r.Or(earlier)
		if !reflect.DeepEqual(merged, earlier.Or(r)) {
			return r, errors.New("two sets of parameters disagree, but all of a claim's requests form one share; give each parameter one value")
		}
		bySource[c.Source] = merged
	}
	return bySource[resourceapi.AllocationConfigSourceClaim].Or(bySource[resourceapi.AllocationConfigSourceClass]), nil
}

func parseParameters(raw []byte) (r share.Request, err error) {
	var values map[string]any
	if err := json.Unmarshal(raw, &values); err != nil {
		return r, fmt.Errorf("reading its parameters: %w", err)
	}
	known := share.Names(share.InClaim)
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if !slices.Contains(known, key) {
			return r, fmt.Errorf("no parameter is named %.64q; there are %s, and memory and compute go under capacity.requests",
				key, strings.Join(known, ", "))
		}
		value := ""
		if values[key] != nil {
			value = fmt.Sprint(values[key])
		}
		if err := r.Set(key, value); err != nil {
			return r, fmt.Errorf("parameter %s: %w", key, err)
		}
	}
	return r, nil
}
