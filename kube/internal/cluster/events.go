package cluster

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
)

// Warning is an event that `kubectl describe` shows.
type Warning struct {
	Reason  string
	Message string
	// Time is when it happened, if that was not just now.
	Time time.Time
}

// Recorder records events in gpu-shared's name. Host is empty off a node.
type Recorder struct {
	API  typed.CoreV1Interface
	Host string
	Log  logrus.FieldLogger
}

// WarnPod records a warning on a pod. The same one is recorded once, also across restarts.
func (r Recorder) WarnPod(ctx context.Context, pod *core.Pod, w Warning) error {
	return r.warn(ctx, pod.Namespace, core.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}, w)
}

// WarnNode is WarnPod for the node.
func (n *Node) WarnNode(ctx context.Context, w Warning) error {
	// kubelet, and so kubectl, take a node's name for its UID.
	return n.warn(ctx, meta.NamespaceDefault, core.ObjectReference{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: types.UID(n.Name)}, w)
}

func (r Recorder) warn(ctx context.Context, namespace string, about core.ObjectReference, w Warning) error {
	digest := sha256.Sum256(fmt.Appendf(nil, "%s %s %d %s", about.UID, w.Reason, w.Time.UnixMicro(), w.Message))
	when := meta.NewTime(w.Time)
	if w.Time.IsZero() {
		when = meta.Now()
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := r.API.Events(namespace).Create(ctx, &core.Event{
		ObjectMeta:     meta.ObjectMeta{Name: fmt.Sprintf("%s.%x", component, digest[:12])},
		InvolvedObject: about,
		Type:           core.EventTypeWarning,
		Reason:         w.Reason,
		Message:        w.Message,
		Source:         core.EventSource{Component: component, Host: r.Host},
		FirstTimestamp: when, LastTimestamp: when, Count: 1,
	}, meta.CreateOptions{})
	if errors.IsAlreadyExists(err) {
		return nil
	}
	log := r.Log.WithFields(logrus.Fields{"about": about.Kind + " " + about.Name, "reason": w.Reason})
	if err != nil {
		log = log.WithField("unrecorded", err)
	}
	log.Warn(w.Message)
	return err
}
