// Package report tells the cluster what the daemon knows: the node's cards, and what happened to its tenants.
package report

import (
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	presentLabel = "gpu-shared.io/present"
	countLabel   = "gpu-shared.io/count"
	modelLabel   = "gpu-shared.io/model"
	memoryLabel  = "gpu-shared.io/card-memory-gib"
	migLabel     = "gpu-shared.io/mig"
	deployLabel  = "gpu-shared.io/deploy" // the operator's
	// flyteLabel is where Flyte looks for a task's accelerator, on any cloud.
	flyteLabel = "k8s.amazonaws.com/accelerator"

	mixedModels = "mixed"
)

var (
	notInLabel = regexp.MustCompile(`[^a-z0-9]+`)
	// Flyte names these by their chip alone, whatever the board and its memory.
	dataCentreModel = regexp.MustCompile(`^nvidia-(tesla-[a-z]\d+|a100|[hb]\d00)-.*`)
)

// modelOf turns NVML's name, such as "Tesla T4", into a label's value, such as "nvidia-tesla-t4".
func modelOf(name string) string {
	const most = 63
	model := "nvidia-" + strings.TrimPrefix(notInLabel.ReplaceAllString(strings.ToLower(name), "-"), "nvidia-")
	return strings.TrimRight(model[:min(len(model), most)], "-")
}

// acceleratorOf gives the name that flytekit has for a model.
func acceleratorOf(model string) string {
	chip := dataCentreModel.ReplaceAllString(model, "nvidia-$1")
	switch {
	case chip != "nvidia-a100":
		return chip
	case strings.Contains(model, "80gb"):
		return "nvidia-a100-80gb"
	default:
		return "nvidia-tesla-a100"
	}
}

// labelsOf describes the cards that a pod can be given.
func labelsOf(settings config.Config, cards []client.GPUStatus) map[string]string {
	cards = slices.DeleteFunc(slices.Clone(cards), func(card client.GPUStatus) bool {
		// A card that was lost before the daemon started has no name.
		return card.Usable == 0 || settings.KubeletAllocates() && settings.OfferOf(card.Index, card.UUID) == config.OfferNone
	})
	labels := map[string]string{presentLabel: "true", countLabel: strconv.Itoa(len(cards))}
	if len(cards) == 0 {
		return labels
	}
	model, largest, mig := modelOf(cards[0].Name), share.Bytes(0), "unsupported"
	for _, card := range cards {
		if modelOf(card.Name) != model {
			model = mixedModels
		}
		largest = max(largest, card.Usable)
		if card.MIG != nil && card.MIG.Enabled {
			mig = "enabled"
		} else if card.MIG != nil && mig != "enabled" {
			mig = "disabled"
		}
	}
	labels[modelLabel], labels[memoryLabel], labels[migLabel] = model, strconv.Itoa(int(largest/share.GiB)), mig
	if model != mixedModels {
		labels[flyteLabel] = acceleratorOf(model)
	}
	return labels
}

// changes gives the patch from a node's labels to those wanted. A nil value removes one.
func changes(have, want map[string]string) map[string]*string {
	patch := map[string]*string{}
	for _, name := range []string{presentLabel, countLabel, modelLabel, memoryLabel, migLabel, flyteLabel} {
		// The cloud or the operator may have set Flyte's.
		if name == flyteLabel && have[name] != "" && have[name] != acceleratorOf(have[modelLabel]) {
			continue
		}
		if value := want[name]; value != have[name] {
			if patch[name] = &value; value == "" {
				patch[name] = nil
			}
		}
	}
	return patch
}

// Labels keeps the node's labels true to its cards, until ctx ends.
func Labels(ctx context.Context, settings config.Config, node *cluster.Node, daemon *client.Client, log logrus.FieldLogger) {
	const soon, later = time.Second, 30 * time.Second
	retry.Until(ctx, later, func() bool {
		logged := false
		retry.Until(ctx, soon, func() bool {
			err := label(ctx, settings, node, daemon)
			if err != nil && !logged && ctx.Err() == nil {
				logged = true
				log.WithError(err).Warn("could not update the node's labels; will try again")
			}
			return err == nil
		})
		return false
	})
}

func label(ctx context.Context, settings config.Config, node *cluster.Node, daemon *client.Client) error {
	status, err := daemon.Status(ctx)
	if err != nil {
		return err
	}
	current, err := node.Get(ctx)
	if err != nil {
		return err
	}
	patch := changes(current.Labels, labelsOf(settings, status.GPUs))
	if len(patch) == 0 {
		return nil
	}
	return node.Patch(ctx, object{"metadata": object{"labels": patch}})
}

// Unlabel takes our labels off every node.
func Unlabel(ctx context.Context, nodes typed.NodeInterface) error {
	list, err := nodes.List(ctx, meta.ListOptions{LabelSelector: presentLabel})
	if err != nil {
		return err
	}
	for _, node := range list.Items {
		patch, _ := json.Marshal(erasure(node.Labels)) // it is only strings
		if _, failed := nodes.Patch(ctx, node.Name, types.MergePatchType, patch, meta.PatchOptions{}); !apierrors.IsNotFound(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// Leave takes our labels off a node that has been labelled to run us no more.
func Leave(ctx context.Context, node *cluster.Node) error {
	current, err := node.Get(ctx)
	if err != nil || current.Labels[deployLabel] != "false" {
		return err
	}
	return node.Patch(ctx, erasure(current.Labels))
}

type object = map[string]any

func erasure(labels map[string]string) object {
	return object{"metadata": object{"labels": changes(labels, nil), "annotations": object{offer.NodeAnnotation: nil}}}
}
