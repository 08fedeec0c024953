/* The types and constants of the CUDA driver API that the simulator needs. */
#ifndef SIMGPU_CUDA_API_H
#define SIMGPU_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

#define CUDA_ERRORS(X)                                                                             \
	X(INVALID_VALUE, 1, "invalid argument")                                                    \
	X(OUT_OF_MEMORY, 2, "out of memory")                                                       \
	X(NOT_INITIALIZED, 3, "initialization error")                                              \
	X(DEVICE_UNAVAILABLE, 46, "the device is busy or unavailable")                             \
	X(NO_DEVICE, 100, "no CUDA-capable device is detected")                                    \
	X(INVALID_DEVICE, 101, "invalid device ordinal")                                           \
	X(INVALID_CONTEXT, 201, "invalid device context")                                          \
	X(UNSUPPORTED_LIMIT, 215, "the limit is not supported")                                    \
	X(OPERATING_SYSTEM, 304, "a system call failed")                                           \
	X(INVALID_HANDLE, 400, "invalid resource handle")                                          \
	X(ILLEGAL_STATE, 401, "the resource is in the wrong state")                                \
	X(NOT_FOUND, 500, "named symbol not found")                                                \
	X(NOT_READY, 600, "device not ready")                                                      \
	X(CONTEXT_IS_DESTROYED, 709, "context is destroyed")                                       \
	X(NOT_PERMITTED, 800, "operation not permitted")                                           \
	X(NOT_SUPPORTED, 801, "operation not supported")                                           \
	X(STREAM_CAPTURE_UNSUPPORTED, 900, "not permitted while a stream is capturing")            \
	X(STREAM_CAPTURE_INVALIDATED, 901, "an earlier error broke the capture")                   \
	X(STREAM_CAPTURE_MERGE, 902, "two captures would be merged")                               \
	X(STREAM_CAPTURE_UNMATCHED, 903, "the capture did not begin in this stream")               \
	X(STREAM_CAPTURE_UNJOINED, 904, "the capture has unjoined work")                           \
	X(STREAM_CAPTURE_ISOLATION, 905, "the capture would depend on uncaptured work")            \
	X(STREAM_CAPTURE_IMPLICIT, 906, "the legacy stream would depend on a capture")             \
	X(CAPTURED_EVENT, 907, "the event was last recorded in a capture")                         \
	X(STREAM_CAPTURE_WRONG_THREAD, 908, "the capture began in another thread")                 \
	X(GRAPH_EXEC_UPDATE_FAILURE, 910, "the graph cannot be updated")                           \
	X(UNKNOWN, 999, "unknown error")

#define AS_ENUMERATOR(name, code, text) CUDA_ERROR_##name = (code),
typedef enum { CUDA_SUCCESS, CUDA_ERRORS(AS_ENUMERATOR) } CUresult;

enum { CUDA_VERSION = 13020 };

typedef int CUdevice;
typedef uint64_t CUdeviceptr;
typedef struct context *CUcontext;
typedef struct green *CUgreenCtx;
typedef struct stream *CUstream;
typedef struct event *CUevent;
typedef struct module *CUmodule;
typedef struct function *CUfunction;
typedef struct pool *CUmemoryPool;
typedef struct physical *CUmemGenericAllocationHandle;
typedef struct array *CUarray;
typedef struct graph *CUgraph;
typedef struct graph *CUgraphExec;
typedef struct graph_node *CUgraphNode;

#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

enum { CU_STREAM_NON_BLOCKING = 1 };
enum { CU_EVENT_DISABLE_TIMING = 2, CU_EVENT_EXTERNAL = 1 };
enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };
enum { LOCATION_NONE, LOCATION_DEVICE, LOCATION_HOST, LOCATION_HOST_NUMA };
enum { LOCATION_LOCALITY_DOMAIN = 6 }; /* its id is a byte for the device, and one for the domain */
enum { ALLOCATION_PINNED = 1, ALLOCATION_MANAGED };
enum { HANDLE_POSIX_FD = 1 };
enum { INSTANTIATE_AUTO_FREE = 1, INSTANTIATE_UPLOAD = 2 };

enum pool_attribute {
	POOL_RELEASE_THRESHOLD = 4,
	POOL_RESERVED,
	POOL_RESERVED_HIGH,
	POOL_USED,
	POOL_USED_HIGH,
	POOL_ALLOCATION_TYPE,
	POOL_HANDLE_TYPES,
	POOL_LOCATION_ID,
	POOL_LOCATION_TYPE,
	POOL_MAX_SIZE,
};

enum { GRAPH_USED, GRAPH_USED_HIGH, GRAPH_RESERVED, GRAPH_RESERVED_HIGH };

enum node_type {
	NODE_KERNEL,
	NODE_MEMCPY,
	NODE_MEMSET,
	NODE_HOST,
	NODE_GRAPH,
	NODE_EMPTY,
	NODE_WAIT_EVENT,
	NODE_EVENT_RECORD,
	NODE_MEM_ALLOC = 10,
	NODE_MEM_FREE,
};

typedef struct {
	int type, id;
} CUmemLocation;

typedef struct {
	int type, handle_types;
	CUmemLocation location;
	void *win32;
	unsigned char flags[8];
} CUmemAllocationProp;

typedef struct {
	int type, handle_types;
	CUmemLocation location;
	void *win32;
	size_t max_size;
	unsigned char reserved[56];
} CUmemPoolProps;

typedef struct {
	uint64_t words[8];
} CUipcMemHandle;

typedef struct {
	size_t width, height;
	unsigned format, channels;
} CUDA_ARRAY_DESCRIPTOR;

typedef struct {
	size_t width, height, depth;
	unsigned format, channels, flags;
} CUDA_ARRAY3D_DESCRIPTOR;

typedef struct {
	unsigned grid[3], block[3], shared_bytes;
	CUstream stream;
	void *attributes;
	unsigned attribute_count;
} CUlaunchConfig;

typedef struct {
	CUfunction function;
	unsigned grid[3], block[3], shared_bytes;
	CUstream stream;
	void **params;
} CUDA_LAUNCH_PARAMS;

typedef struct {
	CUfunction function;
	unsigned grid[3], block[3], shared_bytes;
	void **params, **extra;
	CUfunction kernel; /* from the second version on */
	CUcontext context;
} CUDA_KERNEL_NODE_PARAMS;

typedef struct {
	CUmemPoolProps props;
	const void *access;
	size_t access_count, size;
	CUdeviceptr address;
} CUDA_MEM_ALLOC_NODE_PARAMS;

typedef struct {
	enum node_type type;
	int reserved[3];
	union {
		long long room[30];
		CUDA_KERNEL_NODE_PARAMS kernel;
		CUDA_MEM_ALLOC_NODE_PARAMS alloc;
		CUdeviceptr free;
		CUevent event;
		struct {
			CUgraph graph;
			int moved;
		} child;
	};
} CUgraphNodeParams;

typedef struct {
	uint64_t flags;
	CUstream upload_stream;
	CUgraphNode error_node;
	int result;
} CUDA_GRAPH_INSTANTIATE_PARAMS;

#endif
