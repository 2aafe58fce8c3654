// The device's allocator and the pinned allocator, both over host memory.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/llvmMathExtras.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "races.h"

namespace sim {

struct Counters {
  int64_t allocated = 0, peak = 0;
  int64_t highest = 0;  // a peak that is never reset
  int64_t capacity = 80'000'000'000;
  int64_t pinned_bytes = 0, pinned_allocations = 0;
  int64_t h2d_bytes = 0, d2h_bytes = 0, h2d_copies = 0, d2h_copies = 0;
};
auto& counters = immortal<Counters>();
auto& blocks = immortal<std::map<const char*, Block>>();

struct Location {
  Block* block = nullptr;  // null for pageable memory
  size_t offset = 0;
};

Location locate(const void* pointer) {
  Lock lock(mutex);
  auto address = static_cast<const char*>(pointer);
  auto entry = blocks.upper_bound(address);
  if (entry == blocks.begin()) return {};
  --entry;
  size_t offset = address - entry->first;
  return offset < entry->second.size ? Location{&entry->second, offset} : Location{};
}

bool is_pinned(const void* pointer) {
  Lock lock(mutex);
  auto block = locate(pointer).block;
  return block && block->pinned;
}

void account(const Block& block, int64_t sign) {
  if (block.pinned) {
    // torch's pinned allocator rounds each request up to a power of two.
    counters.pinned_bytes += sign * static_cast<int64_t>(c10::llvm::PowerOf2Ceil(block.size));
  } else {
    counters.allocated += sign * static_cast<int64_t>(block.size);
    counters.peak = std::max(counters.peak, counters.allocated);
    counters.highest = std::max(counters.highest, counters.allocated);
  }
}

// Freed pinned blocks of the paced mode, by size. torch's allocator caches them too, so a steady
// step must not pay for fresh pages.
auto& cached_pinned = immortal<std::multimap<size_t, void*>>();

void* obtain_memory(const Block& block) {
  if (block.paced && block.pinned) {
    Lock lock(mutex);
    if (auto cached = cached_pinned.extract(block.size)) return cached.mapped();
  } else if (block.paced && block.size > kLarge) {  // addresses only, until a page is written
    void* pointer = mmap(nullptr, block.size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pointer == MAP_FAILED ? nullptr : pointer;
  }
  // Aligned as CUDA's blocks are, so that no count of bytes depends on the luck of an address.
  void* pointer = std::aligned_alloc(512, (block.size + 511) / 512 * 512);
  // 0xFF is NaN in every float type, so uninitialised reads show. Paced work leaves memory
  // unwritten, so there it is 0x3A: 0.0007 in fp32 and in bf16.
  return pointer ? std::memset(pointer, block.paced ? 0x3A : 0xFF, block.size) : nullptr;
}

void release_memory(const Block& block, void* pointer) {
  if (block.paced && block.pinned && pace.on)
    cached_pinned.emplace(block.size, pointer);
  else if (block.paced && !block.pinned && block.size > kLarge)
    munmap(pointer, block.size);
  else
    std::free(pointer);
}

void free_block(void* pointer) {
  if (!pointer) return;
  Lock lock(mutex);
  auto entry = blocks.extract(static_cast<char*>(pointer));
  account(entry.mapped(), -1);
  note_free(entry.mapped());
  release_memory(entry.mapped(), pointer);
}

size_t free_bytes() {
  Lock lock(mutex);
  return std::max<int64_t>(counters.capacity - counters.allocated, 0);
}

c10::DataPtr allocate_block(size_t size, bool pinned) {
  TORCH_CHECK_WITH(OutOfMemoryError, pinned || size <= free_bytes(),
                   "sim: out of memory. Tried to allocate ", size, " bytes, and ", free_bytes(),
                   " of ", counters.capacity, " are free");
  Block wanted{size, pinned, current_stream, pace.on};
  void* pointer = size ? obtain_memory(wanted) : nullptr;
  TORCH_CHECK(pointer || !size, "sim: cannot allocate ", size, " bytes");
  if (pointer) {
    Lock lock(mutex);
    auto& block = blocks[static_cast<char*>(pointer)] = wanted;
    account(block, +1);
    counters.pinned_allocations += pinned;
    note_allocation(block);
  }
  return {pointer, pointer, free_block, pinned ? c10::Device(c10::kCPU) : kDevice};
}

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return allocate_block(size, false); }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock(mutex);
    if (auto block = locate(data.get()).block) block->recorded.insert(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    Lock lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = counters.allocated;
    stats.allocated_bytes[0].peak = counters.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {free_bytes(), counters.capacity};
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {
    Lock lock(mutex);
    counters.peak = counters.allocated;
  }
};
auto& device_allocator = immortal<DeviceAllocator>();

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return allocate_block(size, true); }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
auto& pinned_allocator = immortal<PinnedAllocator>();

}  // namespace sim
