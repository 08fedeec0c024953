/* The simulated NVML. It reads the shared state without a lock, and asks the server to change it.
 */
#ifndef SIMGPU_NVML_H
#define SIMGPU_NVML_H

#include <stddef.h>
#include <string.h>

#include "../link/link.h"

#define NVML_ERRORS(X)                                                                             \
	X(UNINITIALIZED, 1, "Uninitialized")                                                       \
	X(INVALID_ARGUMENT, 2, "Invalid Argument")                                                 \
	X(NOT_SUPPORTED, 3, "Not Supported")                                                       \
	X(NO_PERMISSION, 4, "Insufficient Permissions")                                            \
	X(NOT_FOUND, 6, "Not Found")                                                               \
	X(INSUFFICIENT_SIZE, 7, "Insufficient Size")                                               \
	X(DRIVER_NOT_LOADED, 9, "Driver Not Loaded")                                               \
	X(TIMEOUT, 10, "Timeout")                                                                  \
	X(FUNCTION_NOT_FOUND, 13, "Function Not Found")                                            \
	X(GPU_IS_LOST, 15, "GPU is lost")                                                          \
	X(RESET_REQUIRED, 16, "GPU requires reset")                                                \
	X(OPERATING_SYSTEM, 17, "GPU access blocked by the operating system")                      \
	X(IN_USE, 19, "In use by another client")                                                  \
	X(INSUFFICIENT_RESOURCES, 23, "Insufficient Resources")                                    \
	X(ARGUMENT_VERSION_MISMATCH, 25, "Argument version mismatch")

#define AS_ENUMERATOR(name, code, text) NVML_ERROR_##name = (code),
typedef enum { NVML_SUCCESS, NVML_ERRORS(AS_ENUMERATOR) } nvmlReturn_t;

#define API EXPORT nvmlReturn_t
#define STRUCT_VERSION(type, number) (sizeof(type) | (number) << 24)

#define REQUIRE(condition, error)                                                                  \
	do {                                                                                       \
		if (!(condition))                                                                  \
			return NVML_ERROR_##error;                                                 \
	} while (0)

#define TRY(call)                                                                                  \
	do {                                                                                       \
		nvmlReturn_t failure = (call);                                                     \
		if (failure)                                                                       \
			return failure;                                                            \
	} while (0)

#define SAME_AS(target, name, args, ...)                                                           \
	API name(__VA_ARGS__)                                                                      \
	{                                                                                          \
		return target args;                                                                \
	}

enum handle_kind { HANDLE_DEVICE, HANDLE_INSTANCE, HANDLE_PART, HANDLE_KINDS };

/* What a handle names. A device handle with an instance is a MIG device. */
struct target {
	struct card *card;
	int instance, part;
};

typedef const char *handle_t;

handle_t handle_of(enum handle_kind kind, const struct card *card, int instance, int part);

/* Checks that what the handle names exists and is not lost. Blocks while its card is hung. */
nvmlReturn_t handle_open(enum handle_kind kind, handle_t handle, struct target *out);

/* Opens `handle` as `target` and `card`, and checks the call's other arguments. */
#define OPEN(kind, valid)                                                                          \
	struct target target;                                                                      \
	TRY(handle_open(kind, handle, &target));                                                   \
	REQUIRE(valid, INVALID_ARGUMENT);                                                          \
	struct card *card UNUSED = target.card

#define OPEN_CARD(valid) OPEN(HANDLE_DEVICE, target.instance == NO_INSTANCE && (valid))

static inline const struct profile *profile_of(const struct target *target)
{
	return &target->card->profiles[target->card->instances[target->instance].profile];
}

static inline struct compute_instance *part_of(const struct target *target)
{
	return &target->card->instances[target->instance].parts[target->part];
}

nvmlReturn_t check_started(void);
nvmlReturn_t put_text(char *out, unsigned size, const char *text);
nvmlReturn_t ask(const struct card *card, struct message *message);

/* The card's place among those that this process may use, or -1. */
int card_index(const struct card *card);

/* The card's MIG device at that index, among those that this process may use. */
bool partition_at(struct card *card, unsigned index, struct target *out);

#endif
