// Copies to, from and within the device, with CUDA's rules for when the host waits.
#pragma once
#include "kernels.h"

namespace sim {

// Otherwise the host itself moves the bytes through a temporary, whatever `non_blocking` says.
bool is_direct(const Tensor& host, const Tensor& device) {
  if (!is_pinned(host.storage().data()) || !host.is_non_overlapping_and_dense()) return false;
  return !hccl_limits || (host.dtype() == device.dtype() && host.sizes() == device.sizes() &&
                          host.is_contiguous() && device.is_contiguous());
}

// The pinned allocator finds a copy's block by the storage's context or by the block's first
// address. A view of a tensor has the former; a slice of a storage has a context of its own.
void tell_pinned_allocator(const Tensor& host) {
  Lock lock(mutex);
  for (const void* key : {host.storage().data_ptr().get_context(), host.data_ptr()})
    if (auto [block, offset] = locate(key); block && !offset) block->recorded.insert(current_stream);
}

void note_transfer(const Tensor& source, const Tensor& target, bool non_blocking) {
  bool upload = on_device(target);
  const auto &host = upload ? source : target, &device = upload ? target : source;
  std::string op = upload ? "copy to the device" : "copy to the host";
  bool direct = is_direct(host, device);

  // A non-blocking copy converts the dtype on the device, and a blocking one on the host.
  int64_t bytes = target.numel() * (non_blocking ? host : device).itemsize();
  bool converts = non_blocking && host.dtype() != device.dtype();

  auto launch = timeline.launch(current_stream, op);
  touch(device, upload ? Access::Write : Access::Read, launch);
  if (converts && !upload) pace.kernel(current_stream, "aten::copy_", bytes + device.nbytes());
  pace.transfer(current_stream, op, bytes, upload);
  if (!direct && is_large(host)) pace.sleep_until(pace.free_at(current_stream), "staged " + op);
  if (converts && upload) pace.kernel(current_stream, "aten::copy_", bytes + device.nbytes());
  if (!non_blocking || (!direct && !upload))
    timeline.block_host(timeline.mark(current_stream), "blocking " + op);
  else if (!direct)  // it may stall the host, but promises no ordering
    journal.add("host_wait", "staged " + op);
  touch(host, upload ? Access::Read : Access::Write, direct ? launch : timeline.launch(kHost, op));
  if (direct && non_blocking) tell_pinned_allocator(host);

  Lock lock(mutex);
  (upload ? counters.h2d_bytes : counters.d2h_bytes) += bytes;
  (upload ? counters.h2d_copies : counters.d2h_copies) += 1;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  InternalScope internal;
  if (on_device(source) && on_device(target)) {
    auto launch = timeline.launch(current_stream, "aten::copy_");
    touch(source, Access::Read, launch);
    touch(target, Access::Write, launch);
    pace.kernel(current_stream, launch.op, bytes_touched(source) + target.nbytes());
  } else if (target.numel()) {
    note_transfer(source, target, non_blocking);
  }
  if (!pace.on || !is_large(target))
    host_alias(target).copy_(host_alias(source));
  else if (!on_device(target) && !is_pinned(target.storage().data()))
    target.fill_(1);  // the host itself writes pageable memory, which may hold anything
  return target;
}

}  // namespace sim
