// Copies and memsets. One to or from pinned memory is unfinished until the host has waited for it.
#pragma once
#include "launches.h"
#include "races.h"
#include "streams.h"

namespace {

cudaError_t copy(void* to, const void* from, size_t size, void* stream) {
  need_context();
  if (!size) return cudaSuccess;
  if (!to || !from) return fail(cudaErrorInvalidValue);
  bool to_device = emu::device_of(to) >= 0, from_device = emu::device_of(from) >= 0;
  char *target = emu::backing(to), *source = emu::backing(from);
  if (rehearsed(!to_device ? "copies_down" : from_device ? "copies_on_device" : "copies_up")) {
    if (!to_device) {
      memset(to, 0, size);
      emu::rehearsal().read_back = true;
    }
    return cudaSuccess;
  }
  std::vector<Range> ranges{{from, size, false}, {to, size, true}};
  auto saved = std::make_shared<string>();
  if (to_device != from_device) emu::count(to_device ? "bytes_up" : "bytes_down", size);
  if (emu::is_hollow(size)) size = 0;
  if (to_device && from_device) {
    emu::enqueue(stream, "a copy on the device", ranges);
    memmove(target, source, size);
  } else if (to_device && block_at(from)) {  // the device may read pinned memory at any later time
    emu::enqueue(
        stream, "an upload", ranges,
        {{}, [=] {
           if (memcmp(saved->data(), source, saved->size()))
             emu::fault(
                 "race: the host changed pinned memory before it knew that its upload was done");
         }});
    Lock lock(S.mutex);
    saved->assign(source, size);
    memcpy(target, source, size);
  } else if (to_device) {  // pageable memory is staged before the call returns
    emu::count("pageable_copies");
    emu::enqueue(stream, "an upload", {ranges[1]});
    memcpy(target, source, size);
  } else if (block_at(to)) {  // poison stands there until the host has waited
    emu::enqueue(stream, "a download", ranges,
                 {{}, [=] {
                    if (std::any_of(target, target + saved->size(),
                                    [](char byte) { return byte != kPoison; })) {
                      emu::fault(
                          "race: the host wrote to pinned memory before it knew that a download to "
                          "it was done");
                    }
                    memcpy(target, saved->data(), saved->size());
                  }});
    Lock lock(S.mutex);
    saved->assign(source, size);
    memset(target, kPoison, size);
  } else {  // a copy to pageable memory blocks, whatever the caller asked
    emu::count("pageable_copies");
    emu::enqueue(stream, "a download", {ranges[0]});
    memcpy(target, source, size);
    Lock lock(S.mutex);
    host_waits(lock, "a copy to pageable memory", stream_of(stream).clock);
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, int, void* stream) {
  return copy(to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, void* stream) {
  return copy(to, from, size, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, void* stream) {
  if (!size || rehearsed("memsets")) return cudaSuccess;
  emu::enqueue(stream, "a memset", {{to, size, true}});
  memset(emu::backing(to), value, emu::is_hollow(size) ? 0 : size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, int) {
  cudaError_t error = copy(to, from, size, nullptr);
  cudaStreamSynchronize(nullptr);
  return error;
}

}  // extern "C"
