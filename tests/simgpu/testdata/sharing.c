#include <fcntl.h>

#include "scenario.h"

#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static const CUmemAllocationProp on_card = {CU_MEM_ALLOCATION_TYPE_PINNED, POSIX_FD,
                                            .location = {CU_MEM_LOCATION_TYPE_DEVICE}};

static CUdeviceptr map(CUmemGenericAllocationHandle handle, size_t size)
{
	CUmemAccessDesc access = {on_card.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
	CUdeviceptr address;

	OK(cuMemAddressReserve(&address, 2 * size, 0, 0, 0));
	OK(cuMemMap(address, size, 0, handle, 0));
	OK(cuMemSetAccess(address, size, &access, 1));
	return address;
}

static uint32_t word_at(CUdeviceptr address)
{
	uint32_t word;

	OK(cuMemcpyDtoH(&word, address, sizeof(word)));
	return word;
}

SCENARIO(a_handle_is_freed_with_its_last_reference_and_mapping)
{
	CUmemGenericAllocationHandle handle, again;
	CUmemAllocationProp on_host = on_card;

	FAILS(cuMemCreate(&handle, MIB, &on_card, 0), INVALID_VALUE);
	OK(cuMemCreate(&handle, GIB, &on_card, 0));

	CUdeviceptr address = map(handle, GIB);

	OK(cuMemMap(address + GIB, GIB, 0, handle, 0));
	OK(cuMemRelease(handle));
	FAILS(cuMemRelease(handle), INVALID_VALUE);
	OK(cuMemsetD32(address, 5, 1));
	EQUAL(word_at(address + GIB), 5);
	OK(cuMemRetainAllocationHandle(&again, (void *)(address + MIB)));
	EQUAL(again, handle);
	FAILS(cuMemUnmap(address, 2 * MIB), INVALID_VALUE);
	OK(cuMemUnmap(address, 2 * GIB));
	EQUAL(used(), GIB);
	OK(cuMemRelease(again));
	EQUAL(used(), 0);
	OK(cuMemAddressFree(address, 2 * GIB));

	on_host.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
	OK(cuMemCreate(&handle, GIB, &on_host, 0));
	EQUAL(used(), 0);
}

SCENARIO(peer_imports_a_handle)
{
	CUmemGenericAllocationHandle handle;
	int fd;

	receive(&fd, sizeof(fd));
	OK(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, POSIX_FD));

	CUdeviceptr address = map(handle, GIB);

	EQUAL(used(), 0);
	OK(cuMemsetD32(address, word_at(address) + 1, 1));
}

SCENARIO(exported_memory_lives_while_anyone_refers_to_it)
{
	CUmemGenericAllocationHandle handle;
	int fd;

	OK(cuMemCreate(&handle, GIB, &on_card, 0));
	OK(cuMemExportToShareableHandle(&fd, handle, POSIX_FD, 0));

	CUdeviceptr address = map(handle, GIB);

	OK(cuMemsetD32(address, 41, 1));
	OK(cuMemUnmap(address, GIB));
	OK(cuMemRelease(handle));
	EQUAL(used(), GIB);
	EQUAL(fcntl(fd, F_SETFD, 0), 0);
	join(spawn("peer_imports_a_handle", &fd, sizeof(fd)));

	OK(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, POSIX_FD));
	close(fd);
	address = map(handle, GIB);
	EQUAL(word_at(address), 42);
	OK(cuMemRelease(handle));
	OK(cuMemUnmap(address, GIB));
	EQUAL(used() < GIB, true); /* the peer's context may be yet to return */
}

SCENARIO(peer_opens_memory)
{
	CUipcMemHandle handle;
	CUdeviceptr address;

	receive(&handle, sizeof(handle));
	OK(cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	EQUAL(used(), 0);
	OK(cuMemsetD32(address, word_at(address) + 1, 1));
	OK(cuIpcCloseMemHandle(address));
}

SCENARIO(lent_memory_is_shared_and_charged_once)
{
	CUdeviceptr addresses[] = {alloc(4), alloc(4), alloc(4 * MIB)}, own;
	CUipcMemHandle handle;

	for (int i = 1; i < 3; i++) {
		OK(cuMemsetD32(addresses[i], 41, 1));
		OK(cuIpcGetMemHandle(&handle, addresses[i]));
		FAILS(cuIpcOpenMemHandle(&own, handle, 0), INVALID_CONTEXT);
		join(spawn("peer_opens_memory", &handle, sizeof(handle)));
		EQUAL(word_at(addresses[i]), 42);
	}
	EQUAL(word_at(addresses[0]), 0);
}

struct loan {
	int pool;
	CUmemPoolPtrExportData pointer;
};

SCENARIO(peer_imports_a_pool)
{
	struct loan loan;
	CUdeviceptr address;
	CUmemoryPool pool;

	receive(&loan, sizeof(loan));
	OK(cuMemPoolImportFromShareableHandle(&pool, (void *)(intptr_t)loan.pool, POSIX_FD, 0));
	FAILS(cuMemAllocFromPoolAsync(&address, 1, pool, NULL), INVALID_VALUE);
	OK(cuMemPoolImportPointer(&address, pool, &loan.pointer));
	EQUAL(used(), 0);
	OK(cuMemsetD32(address, word_at(address) + 1, 1));
	OK(cuMemFree(address));
}

SCENARIO(pool_memory_can_be_lent_too)
{
	CUmemPoolProps props = {CU_MEM_ALLOCATION_TYPE_PINNED, POSIX_FD,
	                        .location = on_card.location};
	struct loan loan;
	CUdeviceptr address;
	CUmemoryPool pool;

	OK(cuMemPoolCreate(&pool, &props));
	OK(cuMemAllocFromPoolAsync(&address, 4 * MIB, pool, NULL));
	OK(cuMemsetD32(address, 41, 1));
	OK(cuMemPoolExportToShareableHandle(&loan.pool, pool, POSIX_FD, 0));
	OK(cuMemPoolExportPointer(&loan.pointer, address));
	EQUAL(fcntl(loan.pool, F_SETFD, 0), 0);
	join(spawn("peer_imports_a_pool", &loan, sizeof(loan)));
	EQUAL(word_at(address), 42);
}
