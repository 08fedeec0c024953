package e2e

import (
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestFieldsFromANewerSpecSurvive(t *testing.T) {
	t.Parallel()
	bundle := lab.StartNode(t, "t4").Runc().Bundle(lab.Container{Request: memory("2Gi")})
	// A float64 cannot hold this number.
	fields := map[string]string{
		`{"ociVersion"`:          `"atTop":{"big":18446744073709551615}`,
		`{"destination":"/proc"`: `"inMount":[1,null]`,
		`{"allow":false`:         `"inDeviceRule":true`,
		`{"resources"`:           `"inLinux":"x"`,
		`{"user"`:                `"inProcess":{}`,
	}
	spec := lab.ReadFile(t, bundle.Config())
	for object, field := range fields {
		spec = strings.Replace(spec, object, "{"+field+","+object[1:], 1)
	}
	lab.WriteFile(t, bundle.Config(), spec, 0o644)

	checkContainerCap(t, probe.Start(t, bundle.Run()), 2*GiB)
	edited := strings.Join(strings.Fields(lab.ReadFile(t, bundle.Config())), "")
	for _, field := range fields {
		if !strings.Contains(edited, field) {
			t.Errorf("the spec has lost %s", field)
		}
	}
}

func TestContainerThatAsksForNothingIsLeftAlone(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	runc := node.Runc()
	for _, daemon := range []string{"down", "up"} {
		if daemon == "up" {
			node.StartDaemon()
		}
		// Kubernetes injects such variables for a service named gpu-shared-metrics.
		bundle := runc.Bundle(lab.Container{Env: []string{"GPU_SHARED_METRICS_PORT=tcp://10.0.0.1:9400"}, Args: []string{"true"}})
		before := lab.ReadFile(t, bundle.Config())
		lab.Output(t, bundle.Run())
		if after := lab.ReadFile(t, bundle.Config()); after != before {
			t.Errorf("with the daemon %s, the spec became\n%s", daemon, after)
		}
	}
}

func TestAnnotationBeatsVariable(t *testing.T) {
	t.Parallel()
	run := lab.StartNode(t, "t4").Runc().Run(lab.Container{Request: memory("2Gi"), Env: memory("8Gi").Variables()})
	checkContainerCap(t, probe.Start(t, run), 2*GiB)
}

func TestValuesAreReadAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	runc := lab.StartNode(t, "a100").Runc()
	for _, size := range []string{"1.5Gi", "1.5 GB", "1536m", " 1536MiB\r", `"1.5g"`} {
		p := probe.Start(t, runc.Run(lab.Container{Env: memory(size).Variables()}))
		if total := p.Total(0); total != 1536*MiB {
			t.Errorf("%q gave a cap of %d bytes", size, total)
		}
	}
}

func TestHooksDoNotInheritTheContainersVariables(t *testing.T) {
	t.Parallel()
	// With this variable, a dynamically linked hook would list its libraries and do nothing else.
	image := lab.NewImage(t)
	image.Env = append(image.Env, "LD_TRACE_LOADED_OBJECTS=1")
	node := lab.StartNode(t, "t4")
	p := probe.Start(t, node.Runc().Run(lab.Container{
		Request: memory("2Gi"), Image: image, Args: []string{"env", "-u", "LD_TRACE_LOADED_OBJECTS", lab.ProbePath},
	}))
	checkContainerCap(t, p, 2*GiB)
	if !node.AwaitShares(1).Shares[0].Bound {
		t.Error("the share is not bound")
	}
}
