// Tensors as the device sees them: the bytes that they touch, and their aliases on the host.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace sim {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

bool on_device(const Tensor& tensor) { return tensor.device().type() == kDeviceType; }

size_t storage_bytes_needed(const Tensor& tensor) {
  if (!tensor.numel()) return 0;
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

// The byte ranges of its storage that a tensor covers. One with too many gaps counts as gapless.
std::vector<std::pair<size_t, size_t>> byte_ranges(const Tensor& tensor) {
  constexpr size_t kMaxRanges = 1024;
  size_t first = tensor.storage_offset() * tensor.itemsize();
  std::multimap<size_t, size_t> sizes_by_stride;
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0)
      sizes_by_stride.emplace(tensor.stride(dim) * tensor.itemsize(), tensor.size(dim));

  std::vector<std::pair<size_t, size_t>> ranges{{first, first + tensor.itemsize()}};
  for (auto [stride, size] : sizes_by_stride) {
    size_t count = ranges.size();
    if (count == 1 && stride == ranges[0].second - first) {
      ranges[0].second = first + stride * size;
      continue;
    }
    if (count * size > kMaxRanges) return {{first, storage_bytes_needed(tensor)}};
    for (size_t i = count; i < count * size; i++)
      ranges.emplace_back(ranges[i - count].first + stride, ranges[i - count].second + stride);
  }
  return ranges;
}

void touch(const Tensor& tensor, Access access, const Launch& launch) {
  if (!tensor.numel()) return;
  TORCH_CHECK(storage_bytes_needed(tensor) <= tensor.storage().nbytes(), launch.op,
              ": the tensor's storage was freed");
  if (!journal.watching) return;
  Lock lock(mutex);
  auto [block, offset] = locate(tensor.storage().data());
  if (!block) return;
  for (auto [begin, end] : byte_ranges(tensor))
    note_access(*block, offset + begin, offset + end, access, launch);
}

Tensor with_storage(const Tensor& like, c10::Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The same bytes, labelled as the CPU's. It does not keep them alive.
c10::Storage host_alias(const c10::Storage& storage) {
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                      c10::DataPtr(storage.mutable_data(), c10::Device(c10::kCPU)),
                      c10::GetCPUAllocator(), /*resizable=*/true);
}

Tensor host_alias(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  return with_storage(tensor, host_alias(tensor.storage()), DispatchKey::CPU);
}

// Replaces each tensor in an argument, which may be a list or a list of lists.
template <class Replace>
IValue map_tensors(const IValue& value, const Replace& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), replace));
  return list;
}

template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
}

}  // namespace sim
