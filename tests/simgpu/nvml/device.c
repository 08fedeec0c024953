/* What a card or a MIG device says about itself. */
#include <stdio.h>

#include "nvml.h"

enum { PCI_VENDOR = 0x10de };

struct pci_info {
	char short_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32]; /* only in the third version */
};

#define GETTER(name, value)                                                                        \
	API name(handle_t handle, unsigned *out)                                                   \
	{                                                                                          \
		OPEN_CARD(out);                                                                    \
		*out = (value);                                                                    \
		return NVML_SUCCESS;                                                               \
	}

GETTER(nvmlDeviceGetMinorNumber, LOAD(card->minor))
GETTER(nvmlDeviceGetArchitecture, card->architecture)
GETTER(nvmlDeviceGetBrand, card->brand)
GETTER(nvmlDeviceGetComputeMode, LOAD(card->compute_mode))
GETTER(nvmlDeviceGetPersistenceMode, 1)
GETTER(nvmlDeviceGetDisplayMode, 0)
GETTER(nvmlDeviceGetDisplayActive, 0)
GETTER(nvmlDeviceGetVirtualizationMode, 0)
GETTER(nvmlDeviceGetMultiGpuBoard, 0)

API nvmlDeviceGetIndex(handle_t handle, unsigned *index)
{
	struct target other;

	OPEN(HANDLE_DEVICE, index);
	if (target.instance == NO_INSTANCE) {
		*index = card_index(card);
		return NVML_SUCCESS;
	}
	for (*index = 0; partition_at(card, *index, &other); ++*index)
		if (other.instance == target.instance && other.part == target.part)
			return NVML_SUCCESS;
	return NVML_ERROR_NO_PERMISSION;
}

API nvmlDeviceGetName(handle_t handle, char *out, unsigned size)
{
	char name[96];

	OPEN(HANDLE_DEVICE, out);
	if (target.instance == NO_INSTANCE)
		return put_text(out, size, card->name);
	(void)snprintf(name, sizeof(name), "%s MIG %s", card->name, profile_of(&target)->name);
	return put_text(out, size, name);
}

API nvmlDeviceGetUUID(handle_t handle, char *out, unsigned size)
{
	OPEN(HANDLE_DEVICE, out);
	return put_text(out, size,
	                target.instance == NO_INSTANCE ? card->uuid : part_of(&target)->uuid);
}

static nvmlReturn_t get_pci_info(handle_t handle, void *out, size_t size)
{
	OPEN(HANDLE_DEVICE, out);

	struct pci_info info = {.bus = card->bus, .device_id = card->pci_device << 16 | PCI_VENDOR};

	(void)snprintf(info.short_id, sizeof(info.short_id), "0000:%02X:00.0", (uint8_t)card->bus);
	(void)snprintf(info.id, sizeof(info.id), "00000000:%02X:00.0", card->bus);
	memcpy(out, &info, size);
	return NVML_SUCCESS;
}

SAME_AS(get_pci_info, nvmlDeviceGetPciInfo, (handle, out, offsetof(struct pci_info, id)),
        handle_t handle, void *out)
SAME_AS(get_pci_info, nvmlDeviceGetPciInfo_v2, (handle, out, offsetof(struct pci_info, id)),
        handle_t handle, void *out)
SAME_AS(get_pci_info, nvmlDeviceGetPciInfo_v3, (handle, out, sizeof(struct pci_info)),
        handle_t handle, void *out)

/* Each two cards are behind one PCIe switch, and each four on one CPU. */
API nvmlDeviceGetTopologyCommonAncestor(handle_t handle, handle_t peer, unsigned *level)
{
	enum { SINGLE = 10, NODE = 40, SYSTEM = 50 };
	struct target other;

	OPEN_CARD(level);
	TRY(handle_open(HANDLE_DEVICE, peer, &other));
	unsigned apart = card_index(card) ^ card_index(other.card);

	*level = apart < 2 ? SINGLE : apart < 4 ? NODE : SYSTEM;
	return NVML_SUCCESS;
}

/* Cards for training have an NVLink bridge, between 0 and 2, 1 and 3, and so on. */
API nvmlDeviceGetP2PStatus(handle_t handle, handle_t peer, unsigned capability, unsigned *status)
{
	enum { NVLINK = 2, OK = 0, NOT_SUPPORTED = 5 };
	struct target other;

	OPEN_CARD(status);
	TRY(handle_open(HANDLE_DEVICE, peer, &other));
	bool bridged = (card_index(card) ^ card_index(other.card)) == 2 && card->cc_minor == 0 &&
	               card->cc_major == other.card->cc_major && other.card->cc_minor == 0;

	*status = capability == NVLINK && bridged ? OK : NOT_SUPPORTED;
	return NVML_SUCCESS;
}

API nvmlDeviceGetCudaComputeCapability(handle_t handle, unsigned *major, unsigned *minor)
{
	OPEN(HANDLE_DEVICE, major && minor);
	*major = card->cc_major;
	*minor = card->cc_minor;
	return NVML_SUCCESS;
}

API nvmlDeviceGetUtilizationRates(handle_t handle, unsigned *rates)
{
	OPEN(HANDLE_DEVICE, rates);
	REQUIRE(!LOAD(card->mig_mode), NOT_SUPPORTED);
	rates[0] = LOAD(card->utilization);
	rates[1] = 0; /* of the memory bus */
	return NVML_SUCCESS;
}
