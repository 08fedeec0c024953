package kube_test

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"syscall"
	"testing"
	"time"

	admission "k8s.io/api/admission/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// A report that kubelet wrote before the plugin stopped still has the whole offer in it.
func TestLateReportOfKubeletFailsNoPodWhenThePluginStops(t *testing.T) {
	t.Parallel()
	s := withStockKubelet(t)
	underWay := s.delayNextReport(2 * time.Second)
	// kubelet reports only when it has something to put right.
	lab.Await(t, "kubelet to send a report", func() bool {
		_, err := s.api.Nodes().Patch(context.Background(), s.Name, types.MergePatchType,
			fmt.Appendf(nil, `{"status": {"allocatable": {%q: "29"}}}`, memoryGiB), meta.PatchOptions{}, "status")
		lab.Check(t, err)
		return underWay.Err() != nil
	})

	s.plugin.Signal(syscall.SIGTERM)
	s.awaitAllocatable(memoryGiB, 0)
	s.create(newPod("late", container("main", reportGPUs).limit(memoryGiB, 4)))
	if status := s.plugin.Wait(); status != 0 {
		t.Errorf("the plugin ended with status %d", status)
	}
	lab.Await(t, "kubelet to take or reject the pod", func() bool { return s.pod("late").Status.StartTime != nil })
	s.startPlugin()
	s.expect("late", "main=4096")
}

const reportWebhook = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: %[1]s}
webhooks:
- name: delay.gpu-shared.io
  clientConfig: {url: %[2]q, caBundle: %[3]s}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}]
  matchConditions:
  - name: whole-offer
    expression: object.metadata.name == %[1]q && object.status.allocatable[%[4]q] == "30"
  admissionReviewVersions: [v1]
  sideEffects: None
`

// delayNextReport holds up, inside the API server, the next report that offers 30 GiB.
func (s *site) delayNextReport(delay time.Duration) (underWay context.Context) {
	s.t.Helper()
	underWay, begin := context.WithCancel(s.t.Context())
	hold := sync.OnceFunc(func() { begin(); time.Sleep(delay) })
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admission.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		hold()
		review.Response = &admission.AdmissionResponse{UID: review.Request.UID, Allowed: true}
		_ = json.NewEncoder(w).Encode(review)
	}))
	s.t.Cleanup(server.Close)
	authority, err := json.Marshal(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	lab.Check(s.t, err)
	s.cluster.Apply(fmt.Sprintf(reportWebhook, s.Name, server.URL, authority, memoryGiB))
	s.t.Cleanup(func() { lab.Output(s.t, s.cluster.Kubectl("delete", "validatingwebhookconfiguration", s.Name)) })
	return underWay
}
