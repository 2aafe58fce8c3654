// The bytes of a CUDA tensor, and a CPU tensor over the same memory.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "emu.h"

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

namespace {

constexpr int64_t kMostRuns = 256;

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor())
    return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& each : value.toListRef()) mapped.push_back(map_tensors(each, function));
  return mapped;
}

// The bytes of a tensor, run by run. With very many runs, the gaps between them are included.
void add_ranges(const Tensor& tensor, bool write, const char* name,
                std::vector<emu::Range>& ranges) {
  if (!tensor.is_cuda() || !tensor.numel()) return;
  std::vector<std::pair<int64_t, int64_t>> dims;  // stride and size
  for (int64_t d = 0; d < tensor.dim(); ++d)
    if (tensor.size(d) > 1 && tensor.stride(d)) dims.emplace_back(tensor.stride(d), tensor.size(d));
  std::sort(dims.begin(), dims.end());
  int64_t extent = 1, run = 1, item = tensor.itemsize(), runs = 1;
  for (auto [stride, size] : dims) extent += stride * (size - 1);
  TORCH_CHECK(size_t((tensor.storage_offset() + extent) * item) <= tensor.storage().nbytes(),
              "EMU illegal address: ", name, " uses a tensor whose storage was freed or shrunk");
  size_t outer = 0;
  while (outer < dims.size() && dims[outer].first == run) run *= dims[outer++].second;
  for (size_t d = outer; d < dims.size(); ++d) runs *= dims[d].second;
  if (runs > kMostRuns) {
    runs = 1;
    run = extent;
  }
  auto first = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * item;
  for (int64_t number = 0; number < runs; ++number) {
    int64_t offset = 0, rest = number;
    for (size_t d = outer; d < dims.size(); ++d) {
      offset += rest % dims[d].second * dims[d].first;
      rest /= dims[d].second;
    }
    ranges.push_back({first + offset * item, size_t(run * item), write});
  }
}

Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr memory(emu::backing(tensor.storage().data()), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory));
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace
