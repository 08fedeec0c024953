package schedulers

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	volcanoAllocated = "VOLCANO_GPU_ALLOCATED"
	volcanoIndex     = "volcano.sh/gpu-index"
	hamiMemory       = "CUDA_DEVICE_MEMORY_LIMIT"
	hamiCompute      = "CUDA_DEVICE_SM_LIMIT"
	hamiSwitch       = "GPU_CORE_UTILIZATION_POLICY"
	kaiPortion       = "GPU_PORTION"
	kaiMemory        = "gpu-memory"
	kaiFraction      = "gpu-fraction"
	kaiCount         = kaiFraction + "-num-devices"
	kaiContainer     = kaiFraction + "-container-name"
	kaiPrefix        = "nvidia.com/container."
	alibabaContainer = "ALIYUN_COM_GPU_MEM_CONTAINER"
	alibabaCard      = "ALIYUN_COM_GPU_MEM_DEV"
	alibabaIndex     = "ALIYUN_COM_GPU_MEM_IDX"
	clearMLFractions = "CLEARML_AGENT_GPU_FRACTIONS"
	nvidiaLimit      = "NVIDIA_GPU_MEMORY_LIMIT"
)

var (
	wholeCard = share.Memory{Percent: 100}
	bare      = regexp.MustCompile(`^\d+$`)
	noLimit   = regexp.MustCompile(`(?i)^(0+[kmg]?)?$`)
)

func readVolcano(c Container) (r share.Request, err error) {
	if r.Memory, err = mebibytes(volcanoAllocated, c.variable(volcanoAllocated)); err != nil {
		return r, err
	}
	// For volcano.sh/gpu-number the variable counts whole cards. Memory is
	// handed out on one card only, and no CUDA context fits in so little.
	if c.Cards > 1 || r.Memory.Bytes < 128*share.MiB {
		r.Memory = wholeCard
	}
	err = set(&r, "devices", volcanoIndex, c.Annotations[volcanoIndex])
	r.GPUs = len(r.Devices)
	return r, err
}

// readHAMi gives each card the least of the limits, as a request has one cap for all.
func readHAMi(c Container) (r share.Request, err error) {
	for i := range max(c.Cards, 1) {
		name := fmt.Sprint(hamiMemory, "_", i)
		if noLimit.MatchString(c.variable(name)) {
			name = hamiMemory
		}
		value := c.variable(name)
		if noLimit.MatchString(value) {
			continue
		}
		if bare.MatchString(value) {
			value += "B"
		}
		limit, err := share.ParseMemory(value)
		if err != nil || limit.Bytes == 0 {
			return r, fmt.Errorf("%s is %.64q, and not a size like 3000m", name, c.variable(name))
		}
		r.Memory.Bytes = min(cmp.Or(r.Memory.Bytes, limit.Bytes), limit.Bytes)
	}
	r.Memory = cmp.Or(r.Memory, wholeCard)
	if percent := c.variable(hamiCompute); !noLimit.MatchString(percent) && percent != "100" && !strings.EqualFold(c.variable(hamiSwitch), "disable") {
		err = set(&r, "compute-limit", hamiCompute, percent+"%")
	}
	return r, err
}

// givenByKAI picks the one container of a pod that its annotations are for. A
// runtime cannot tell which is the first, but KAI gives only that one a card.
func givenByKAI(c Container) bool {
	if c.variable(kaiPortion) != "" || c.Annotations[kaiKey(c, "request")]+c.Annotations[kaiKey(c, "limit")] != "" {
		return true
	}
	if c.Annotations[kaiMemory] == "" && c.Annotations[kaiFraction] == "" {
		return false
	}
	if name := strings.TrimSpace(c.Annotations[kaiContainer]); name != "" {
		return name == c.Name
	}
	return c.Cards > 0
}

func kaiKey(c Container, which string) string {
	return kaiPrefix + c.Name + ".gpu-memory." + which
}

func readKAI(c Container) (r share.Request, err error) {
	switch a, request, limit := c.Annotations, kaiKey(c, "request"), kaiKey(c, "limit"); {
	case a[request] != "":
		r.Memory, err = quantity(request, a[request])
		if err == nil && a[limit] != "" {
			r.MemoryLimit, err = quantity(limit, a[limit])
		}
	case a[limit] != "": // as for Kubernetes' own resources
		r.Memory, err = quantity(limit, a[limit])
	case a[kaiMemory] != "":
		r.Memory, err = mebibytes(kaiMemory, a[kaiMemory])
	case a[kaiFraction] != "":
		r.Memory, err = fraction(kaiFraction, a[kaiFraction])
	default:
		r.Memory, err = fraction(kaiPortion, c.variable(kaiPortion))
	}
	if err != nil {
		return r, err
	}
	return r, set(&r, "gpus", kaiCount, c.Annotations[kaiCount])
}

// readAlibaba takes a ratio, since nothing says whether the unit is GiB or MiB.
func readAlibaba(c Container) (r share.Request, err error) {
	part, errPart := strconv.ParseUint(c.variable(alibabaContainer), 10, 32)
	whole, errWhole := strconv.ParseUint(c.variable(alibabaCard), 10, 32)
	if errPart != nil || errWhole != nil || whole == 0 || part > whole || part*100 < whole {
		return r, fmt.Errorf("%s (%.64q) must be from 1%% to all of %s (%.64q)",
			alibabaContainer, c.variable(alibabaContainer), alibabaCard, c.variable(alibabaCard))
	}
	r.Memory.Percent = share.Percent(100 * float64(part) / float64(whole))
	return r, set(&r, "devices", alibabaIndex, c.variable(alibabaIndex))
}

func readClearML(c Container) (r share.Request, err error) {
	list := c.variable(clearMLFractions)
	if list == "0" || strings.HasPrefix(list, "nvidia.com/mig-") { // no GPU, or partitions that are NVIDIA's to give
		return r, nil
	}
	r.Memory = wholeCard
	for item := range strings.SplitSeq(list, ",") {
		part, err := fraction(clearMLFractions, item)
		if err != nil {
			return r, err
		}
		r.Memory.Percent = min(r.Memory.Percent, part.Percent)
	}
	if count := strings.Count(list, ",") + 1; count > 1 {
		err = set(&r, "gpus", clearMLFractions, strconv.Itoa(count))
	}
	return r, err
}

func readNVIDIA(c Container) (r share.Request, err error) {
	r.Memory, err = mebibytes(nvidiaLimit, c.variable(nvidiaLimit))
	return r, err
}

// set gives a key of the request the value that name holds, if it holds any.
func set(r *share.Request, key, name, value string) error {
	if value == "" {
		return nil
	}
	err := r.Set(key, value)
	if key == "devices" { // which other schedulers never name by model
		_, err = share.ParseDevices(value)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func mebibytes(name, value string) (share.Memory, error) {
	value = strings.TrimSpace(value)
	m, err := share.ParseMemory(value + "Mi")
	if err != nil || !bare.MatchString(value) {
		return m, fmt.Errorf("%s is %.64q, and not a number of MiB like 4096", name, value)
	}
	return m, nil
}

// quantity reads a size as Kubernetes does, where G is a power of ten and a bare number is bytes.
func quantity(name, value string) (share.Memory, error) {
	size := strings.TrimSpace(value)
	if number, err := strconv.ParseFloat(strings.NewReplacer("k", "e3", "M", "e6", "G", "e9", "T", "e12").Replace(size), 64); err == nil {
		size = fmt.Sprintf("%.0fB", number)
	}
	m, err := share.ParseMemory(size)
	if err != nil || m.Bytes == 0 {
		return m, fmt.Errorf("%s is %.64q, and not a size like 4Gi", name, value)
	}
	return m, nil
}

func fraction(name, value string) (share.Memory, error) {
	part, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
	if inRange := part >= 0.01 && part <= 1; err != nil || !inRange {
		return share.Memory{}, fmt.Errorf("%s has %.64q, and not a fraction from 0.01 to 1", name, value)
	}
	return share.Memory{Percent: share.Percent(math.Round(part*1e8) / 1e6)}, nil
}
