// Device memory, which is host memory behind addresses that the host cannot read, and pinned
// memory.
#pragma once
#include "races.h"

namespace {

void poison(void* fresh, size_t size) {
  if (!emu::is_hollow(SIZE_MAX))
    memset(emu::backing(fresh), kPoison, std::min(size, kPoisonedUpTo));
}

}  // namespace

namespace emu {

char* backing(const void* address) {
  auto at = const_cast<char*>(static_cast<const char*>(address));
  return S.addresses && at >= S.addresses && at < S.addresses + kAddressSpace
             ? S.memory + (at - S.addresses)
             : at;
}

int device_of(const void* address) {
  auto block = block_at(address);
  return block ? block->second.device : -1;
}

bool is_hollow(size_t size) {
  static const double most = setting("EMU_HOLLOW_BYTES", INFINITY);
  return size > most;
}

}  // namespace emu

extern "C" {

int cuMemAddressReserve(void** address, size_t size) {
  Lock lock(S.mutex);
  if (!S.addresses) {
    auto reserve = [](int access) {
      void* start = mmap(nullptr, kAddressSpace + kGranule, access,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (start == MAP_FAILED) {
        perror("EMU cannot reserve addresses");
        abort();
      }
      return static_cast<char*>(start) + -reinterpret_cast<uintptr_t>(start) % kGranule;
    };
    S.memory = reserve(PROT_READ | PROT_WRITE);
    S.addresses = reserve(PROT_NONE);
  }
  if (S.next + size > kAddressSpace) return cudaErrorMemoryAllocation;
  *address = S.addresses + S.next;  // never used twice, and with a gap behind it
  S.next += (size / kGranule + 1) * kGranule;
  S.blocks[reinterpret_cast<uintptr_t>(*address)] = {size, device};
  return 0;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  need_context();
  Lock lock(S.mutex);
  if (S.used[device] + size > capacity() || cuMemAddressReserve(address, size))
    return fail(cudaErrorMemoryAllocation);
  S.used[device] += size;
  poison(*address, size);
  emu::count("cudaMalloc");
  return cudaSuccess;
}

// For expandable_segments. A handle is just its size.
int cuMemCreate(size_t* handle, size_t size) {
  Lock lock(S.mutex);
  if (S.used[device] + size > capacity()) return cudaErrorMemoryAllocation;
  *handle = size;
  S.used[device] += size;
  emu::count("cuMemCreate");
  return 0;
}

int cuMemRelease(size_t handle) {
  Lock lock(S.mutex);
  S.used[device] -= handle;
  return 0;
}

int cuMemMap(void* address, size_t size) {
  poison(address, size);
  return 0;
}

int cuMemUnmap(void* address, size_t size) {
  return madvise(emu::backing(address), size, MADV_DONTNEED);
}

int cuMemGetAllocationGranularity(size_t* size) {
  *size = kGranule;
  return 0;
}
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cudaIpcGetMemHandle)
SUCCEEDS(cudaIpcGetEventHandle)  // the handles cannot be opened

cudaError_t cudaFree(void* address) {
  need_context();
  if (!address) return cudaSuccess;
  Lock lock(S.mutex);
  if (emu::device_of(address) < 0) return fail(cudaErrorInvalidValue);
  emu::count("cudaFree");
  host_waits_for_device(lock, "cudaFree");
  Block block = block_at(address)->second;
  S.used[block.device] -= block.size;
  madvise(emu::backing(address), block.size, MADV_DONTNEED);
  forget_block(address);
  return cudaSuccess;
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  need_context();
  *total = capacity();
  *free = *total - S.used[device];
  return 0;
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  need_context();
  Lock lock(S.mutex);
  if (block_at(address)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  S.blocks[reinterpret_cast<uintptr_t>(address)] = {size, -1};
  emu::count("pinned_allocations");
  emu::count("pinned_bytes", size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  need_context();
  Lock lock(S.mutex);
  if (!S.blocks.count(reinterpret_cast<uintptr_t>(address)))
    return fail(cudaErrorHostMemoryNotRegistered);
  host_waits_for_device(lock, "unpinning memory");
  emu::count("pinned_bytes", -block_at(address)->second.size);
  forget_block(address);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  size = std::max<size_t>(size, 1);
  if (posix_memalign(address, 4096, size)) return fail(cudaErrorMemoryAllocation);
  poison(*address, size);
  return cudaHostRegister(*address, size, 0);
}

cudaError_t cudaFreeHost(void* address) {
  cudaError_t error = address ? cudaHostUnregister(address) : cudaSuccess;
  if (!error) free(address);
  return error;
}

int cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  auto block = block_at(address);
  int owner = block ? block->second.device : -1;
  *out = {!block      ? cudaMemoryTypeUnregistered
          : owner < 0 ? cudaMemoryTypeHost
                      : cudaMemoryTypeDevice};
  out->device = owner < 0 ? device : owner;
  out->devicePointer = block ? const_cast<void*>(address) : nullptr;
  out->hostPointer = owner < 0 ? const_cast<void*>(address) : nullptr;
  return 0;
}

}  // extern "C"
