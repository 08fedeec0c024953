package setup

import (
	"cmp"
	"fmt"
	"os"
	"slices"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// tolerateAnnotation is on the chart's pods, which must be able to start before the plugin has.
const tolerateAnnotation = "gpu-shared-optional.noderesource.dev"

// distributionConfigs are those that k3s, RKE2 and MicroK8s write for the containerd that they bring.
var distributionConfigs = []string{
	"/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
	"/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
	"/var/snap/microk8s/current/args/containerd.toml",
}

// CheckPluginRequired gives a Problem unless the node's runtime refuses containers while our NRI plugin is away.
func CheckPluginRequired() error {
	if crio := newCRIO(new(Engine), ""); crio.process != nil {
		settings, _, err := crio.settings()
		return checkValidator("CRI-O", "[crio.nri.default_validator]", key{"crio", "nri", "default_validator"}.in(settings), err,
			"nri_enable_default_validator", "nri_validator_required_plugins", "nri_validator_tolerate_missing_plugins_annotation")
	}
	var config string
	if i := slices.IndexFunc(distributionConfigs, func(path string) bool { _, err := os.Stat(path); return err == nil }); i >= 0 {
		config = distributionConfigs[i]
	}
	cri, err := newContainerd(new(Engine), config).cri()
	return checkValidator("containerd", "["+nriValidator.String()+"]", cri.validator, err, "enable", "required_plugins", "tolerate_missing_plugins_annotation")
}

func checkValidator(engine, header string, settings any, unread error, enable, required, tolerate string) error {
	fix := fmt.Sprintf("under %s in its config, set %s = true, %s = [%q] and %s = %q, and restart it", header, enable, required, layout.NRIPlugin, tolerate, tolerateAnnotation)
	if plugins, _ := (key{required}).in(settings).([]any); (key{enable}).in(settings) == true && slices.Contains(plugins, any(layout.NRIPlugin)) {
		return nil
	}
	return &Problem{cmp.Or(unread, fmt.Errorf("%s does not require the plugin", engine)), fix}
}
