// What simccl refuses: always what NCCL refuses, and on request what HCCL does.
#pragma once
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tensors.h"

namespace sim {

using c10d::ReduceOp;

bool starts_with(const std::string& text, const char* prefix) { return text.rfind(prefix, 0) == 0; }

// A collective's arguments. An in-place collective has the same tensors on both sides.
struct Request {
  std::string name;  // as in torch.distributed
  int64_t world_size;
  std::vector<Tensor> inputs, outputs;
  std::optional<ReduceOp> reduction;

  bool is_flat_gather() const { return starts_with(name, "all_gather_into_tensor"); }
  bool is_flat() const { return is_flat_gather() || starts_with(name, "reduce_scatter_tensor"); }

  std::vector<Tensor> tensors() const {
    auto all = inputs;
    all.insert(all.end(), outputs.begin(), outputs.end());
    return all;
  }
};

void check_common_limits(const Request& request) {
  const auto& name = request.name;
  // The other collectives take lists, which NCCL packs for itself.
  bool packed = name == "all_gather" || name == "reduce_scatter";
  for (const auto& tensor : request.tensors()) {
    TORCH_CHECK(on_device(tensor), name, ": simccl needs tensors on ", kDevice, ", but got one on ",
                tensor.device());
    TORCH_CHECK(packed || tensor.is_contiguous(), name, ": tensors must be contiguous");
  }
  if (!request.is_flat()) return;
  TORCH_CHECK(request.inputs.size() == request.outputs.size(), name,
              ": needs as many outputs as inputs");
  for (size_t i = 0; i < request.inputs.size(); i++) {
    auto part = request.inputs[i], whole = request.outputs[i];
    if (!request.is_flat_gather()) std::swap(part, whole);
    TORCH_CHECK(part.dtype() == whole.dtype(), name, ": input and output must have the same dtype");
    TORCH_CHECK(part.numel() * request.world_size == whole.numel(), name, ": ", whole.numel(),
                " elements are not the world size (", request.world_size, ") times ", part.numel());
  }
}

void check_hccl_limits(const Request& request) {
  static const std::set<c10::ScalarType> reducible = {
      at::kHalf, at::kBFloat16, at::kFloat, at::kChar, at::kShort, at::kInt, at::kLong};
  static const std::set<c10::ScalarType> only_movable = {at::kBool, at::kByte, at::kDouble};
  // Missing from at least some releases of torch-npu.
  static const std::set<std::string> missing = {"all_gather_coalesced", "all_reduce_coalesced",
                                                "gather", "recv_any_source"};
  const auto& name = request.name;
  TORCH_CHECK(!missing.count(name), "HCCL has no ", name);
  if (request.reduction) {
    auto op = request.reduction->op_;
    TORCH_CHECK(op != ReduceOp::BAND && op != ReduceOp::BOR && op != ReduceOp::BXOR, name,
                ": HCCL has no bitwise reductions");
  }
  auto tensors = request.tensors();
  for (const auto& tensor : tensors) {
    auto dtype = tensor.scalar_type();
    TORCH_CHECK(reducible.count(dtype) || (!request.reduction && only_movable.count(dtype)), name,
                ": HCCL does not take ", dtype);
    if (name == "all_gather" || name == "reduce_scatter")
      TORCH_CHECK(tensor.numel() == tensors[0].numel(), name, ": HCCL needs equal sizes");
  }
}

}  // namespace sim
