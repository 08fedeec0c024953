/*
 * Device memory. An address is a real one in this process, backed by the host only where it has
 * been written, so copies are memcpy and managed memory needs nothing more.
 */
#ifndef SIMGPU_CUDA_MEMORY_H
#define SIMGPU_CUDA_MEMORY_H

#include "driver.h"

#define BLOCK (2 * MIB)
#define LARGEST ((uint64_t)1 << 42)
enum { GRAIN = 512 };

struct allocation {
	CUdeviceptr address;
	uint64_t size, rounded;
	struct span *span;
	bool live;
	bool mapped;   /* a graph's: it has memory behind it now */
	uint32_t refs; /* a graph's: nodes that name it. An imported one: times opened. */
	LIST_ENTRY(allocation) hole;
};

/* A run of addresses, in whole blocks: one large allocation, or a block that small ones share. */
struct span {
	CUdeviceptr base;
	unsigned order; /* it is BLOCK << order long */
	uint64_t size;  /* of which this much is in use */
	struct heap *heap;
	bool written;
	uint64_t backing; /* where it lies in the backing file, if other processes can see it */
	LIST_ENTRY(span) link;
	LIST_HEAD(, mapping) mappings; /* of a reservation */
	struct allocation whole;

	uint32_t filled, live, count, capacity;
	struct allocation **pieces; /* in order of address */
	uint16_t *piece_at;         /* by grain; may be stale */
};

struct span *span_new(uint64_t size);
void span_free(struct span *span);
struct span *span_find(CUdeviceptr address);

/* An unused part of the backing file. */
uint64_t backing_new(uint64_t size);
void backing_discard(uint64_t offset, uint64_t size);
CUresult backing_map(CUdeviceptr address, uint64_t size, uint64_t offset);
void backing_unmap(CUdeviceptr address, uint64_t size);

CUresult heap_alloc(struct heap *heap, uint64_t size, struct allocation **out);
void heap_free(struct allocation *allocation);
void heap_clear(struct heap *heap);

/* The live allocation that starts at, or that contains, the address. */
struct allocation *allocation_at(CUdeviceptr address);
struct allocation *allocation_around(CUdeviceptr address);

/* Frees by any route that cuMemFree and cuMemFreeAsync take, in the order of a stream if given. */
CUresult allocation_free(struct allocation *allocation, const struct stream *stream);

struct pool {
	struct object object;
	CUmemPoolProps props;
	struct heap heap; /* its device is NULL for host memory */
	struct reserve memory;
	uint64_t threshold;
	int reuse[POOL_RELEASE_THRESHOLD];
	bool is_default, imported;
	/* Frees that the host has not yet seen complete keep this much from being released. */
	uint64_t unsettled;
	struct context *freed_in;
	uint64_t freed_in_id, freed_mark;
	LIST_ENTRY(pool) link;
};

CUresult reserve_grow(struct reserve *reserve, struct device *device, bool managed, uint64_t need);
void reserve_shrink(struct reserve *reserve, struct device *device, bool managed, uint64_t keep);

CUresult pool_new(const CUmemPoolProps *props, struct pool **out);
CUresult pool_current(const CUmemLocation *location, int type, struct pool **out);
CUresult pool_alloc(struct pool *pool, uint64_t size, CUdeviceptr *out);
void pool_free(struct allocation *allocation, const struct stream *stream);
void pool_trim(struct pool *pool, uint64_t keep);
void pool_destroy(struct pool *pool);

/* After any synchronisation, pools fall to their release thresholds. */
void pools_settle(void);

/* The device of a location, or NULL for the host. */
CUresult location_device(const CUmemLocation *location, struct device **out);

/* Whether the whole range lies in mappings of a reservation. */
bool mappings_cover(const struct span *span, CUdeviceptr address, uint64_t size);
struct device *mapping_device(const struct span *span, CUdeviceptr address);

CUresult graph_memory_new(struct device *device, uint64_t size, struct allocation **out);
void graph_memory_map(struct allocation *allocation);
void graph_memory_unmap(struct allocation *allocation);
void graph_memory_forget(struct allocation *allocation);

#endif
