// Collectives on device tensors: ordered as NCCL orders them, and carried out on host copies by
// whichever backend the group has for the device (gloo behind simccl, or torch's fake one).
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "host_access.h"
#include "limits.h"
#include "traffic.h"
#include "work.h"

namespace sim {

// The name in torch.distributed of each c10d operator.
const std::map<std::string, std::string> kCollectives = {
    {"c10d::_allgather_base_", "all_gather_into_tensor"},
    {"c10d::_reduce_scatter_base_", "reduce_scatter_tensor"},
    {"c10d::allgather_", "all_gather"},
    {"c10d::allgather_coalesced_", "all_gather_coalesced"},
    {"c10d::allgather_into_tensor_coalesced_", "all_gather_into_tensor_coalesced"},
    {"c10d::allreduce_", "all_reduce"},
    {"c10d::allreduce_coalesced_", "all_reduce_coalesced"},
    {"c10d::alltoall_", "all_to_all"},
    {"c10d::alltoall_base_", "all_to_all_single"},
    {"c10d::barrier", "barrier"},
    {"c10d::broadcast_", "broadcast"},
    {"c10d::gather_", "gather"},
    {"c10d::recv_", "recv"},
    {"c10d::recv_any_source_", "recv_any_source"},
    {"c10d::reduce_", "reduce"},
    {"c10d::reduce_scatter_", "reduce_scatter"},
    {"c10d::reduce_scatter_tensor_coalesced_", "reduce_scatter_tensor_coalesced"},
    {"c10d::scatter_", "scatter"},
    {"c10d::send", "send"}};

constexpr int64_t kAllPeers = -1;

// A group has one stream for its collectives, and one for each peer that it sends to or hears from.
StreamId stream_of(const c10d::ProcessGroup* group, int64_t peer) {
  static auto& streams = immortal<std::map<std::pair<const void*, int64_t>, StreamId>>();
  Lock lock(mutex);
  auto& stream = streams[{group, peer}];
  if (!stream) stream = timeline.new_stream();
  return stream;
}

class CollectiveCall {
 public:
  CollectiveCall(const OperatorHandle& op, Stack* stack)
      : op_(op), stack_(*stack), base_(stack->size() - op.schema().arguments().size()) {
    group_ = argument("process_group")->toCustomClass<c10d::ProcessGroup>();
    request_.name = kCollectives.at(op.schema().name());
    request_.world_size = group_->getSize();
    if (auto reduction = argument("reduce_op"))
      request_.reduction = *reduction->toCustomClass<ReduceOp>();
    if (request_.name != "barrier") sort_tensors();
  }

  void run() {
    check_common_limits(request_);
    if (hccl_limits) check_hccl_limits(request_);
    bool point_to_point = !argument("async_op");
    bool async = point_to_point || argument("async_op")->toBool();
    auto stream = async ? own_stream() : current_stream;
    launch_on(stream);
    if (request_.is_flat()) note_unaligned_pieces();

    first_argument_ = stack_[base_];
    std::function<void()> deliver;
    if (pace.on) {
      echo_from_peers(request_, group_->getRank());
      stack_.resize(base_ + op_.schema().returns().size());
    } else {
      copy_to_host();
      if (request_.reduction) reduce_to_a_sum();
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::PrivateUse1), &stack_);
      deliver = delivery(stack_.back().toCustomClass<c10d::Work>());
      // The peer may post its half of a send or receive much later.
      if (!point_to_point) std::exchange(deliver, nullptr)();
    }

    auto stash = async ? request_.tensors() : std::vector<Tensor>();
    auto work = c10::make_intrusive<StreamWork>(stream, stash, deliver);
    work->set_outputs(request_.outputs);
    if (open_batch) open_batch->parts.push_back(work);
    // Those operators that return tensors return their first argument.
    if (stack_.size() - base_ == 2) stack_[base_] = first_argument_;
    stack_.back() = c10::intrusive_ptr<c10d::Work>(work);
  }

 private:
  IValue* argument(const char* name) {
    auto index = op_.schema().argumentIndexWithName(name);
    return index ? &stack_[base_ + *index] : nullptr;
  }

  void sort_tensors() {
    const auto& name = request_.name;
    bool root = argument("root_rank") && argument("root_rank")->toInt() == group_->getRank();
    bool only_sends =
        name == "send" || (name == "broadcast" && root) || (name == "reduce" && !root);
    const auto& arguments = op_.schema().arguments();
    for (size_t i = 0; i < arguments.size(); i++) {
      bool in_place = arguments[i].name() == "tensors";
      bool input = in_place ? only_sends || request_.reduction
                            : collective_access(name, arguments[i]) == Access::Read;
      bool output = in_place ? !only_sends : !input;
      for_each_tensor(stack_[base_ + i], [&](const Tensor& tensor) {
        if (input) request_.inputs.push_back(tensor);
        if (output) request_.outputs.push_back(tensor);
      });
    }
  }

  StreamId own_stream() {
    auto peer = argument("dst") ? argument("dst") : argument("src");
    bool unbatched = peer && !open_batch;
    if (unbatched) journal.add("pair", c10::str(peer->toInt(), " ", group_->getGroupName()));
    auto stream = stream_of(group_.get(), unbatched ? peer->toInt() : kAllPeers);
    timeline.wait(stream, timeline.mark(current_stream));
    return stream;
  }

  bool scales_input_in_place() const {
    return hccl_limits && request_.reduction && request_.reduction->op_ == ReduceOp::PREMUL_SUM;
  }

  void launch_on(StreamId stream) {
    auto launch = timeline.launch(stream, request_.name);
    auto input_access = scales_input_in_place() ? Access::Write : Access::Read;
    for (const auto& input : request_.inputs) touch(input, input_access, launch);
    for (const auto& output : request_.outputs) touch(output, Access::Write, launch);
    bool own_launch = !open_batch || open_batch->parts.empty();
    if (own_launch) journal.add("collective", request_.name);
    if (pace.on) pace.collective(stream, group_.get(), request_.name, traffic(), own_launch);
    if (request_.name == "barrier") timeline.block_host(timeline.mark(stream), "barrier");
  }

  Traffic traffic() {
    if (auto peer = argument("dst") ? argument("dst") : argument("src")) {
      std::vector<int64_t> bytes(request_.world_size);
      bytes.at(peer->toInt()) = total_bytes(request_.tensors());
      return direct_traffic(bytes, *group_);
    }
    if (!starts_with(request_.name, "all_to_all")) return ring_traffic(request_, *group_);
    auto sent = direct_traffic(bytes_by_peer(request_.inputs, "input_split_sizes"), *group_);
    auto got = direct_traffic(bytes_by_peer(request_.outputs, "output_split_sizes"), *group_);
    return {std::max(sent.link, got.link), std::max(sent.network, got.network)};
  }

  // One side of an all-to-all: a tensor for each peer, or one that is split by rows.
  std::vector<int64_t> bytes_by_peer(const std::vector<Tensor>& tensors, const char* splits) {
    std::vector<int64_t> bytes;
    if (!argument(splits)) {
      for (const auto& tensor : tensors) bytes.push_back(tensor.nbytes());
      return bytes;
    }
    const auto& whole = tensors[0];
    for (auto rows : argument(splits)->toIntVector())
      bytes.push_back(rows ? rows * (whole.nbytes() / whole.size(0)) : 0);
    if (bytes.empty()) bytes.assign(request_.world_size, whole.nbytes() / request_.world_size);
    return bytes;
  }

  // NCCL moves 16 bytes at a time only between addresses that are multiples of 16.
  void note_unaligned_pieces() {
    for (size_t i = 0; i < request_.inputs.size(); i++) {
      const auto &input = request_.inputs[i], &output = request_.outputs[i];
      size_t piece = std::min(input.nbytes(), output.nbytes());
      auto starts = uintptr_t(input.data_ptr()) | uintptr_t(output.data_ptr());
      if (piece % 16 || starts % 16)
        journal.add("unaligned", c10::str(request_.name, ": pieces of ", piece, " bytes",
                                          starts % 16 ? ", at an odd address" : ""));
    }
  }

  // Copies, unlike aliases, let an input overlap the output, and leave gloo's threads no say in
  // when device memory is freed.
  void copy_to_host() {
    for (size_t i = base_; i < stack_.size(); i++)
      stack_[i] = map_tensors(stack_[i], [&](const Tensor& tensor) {
        auto& copy = copies_[tensor.unsafeGetTensorImpl()];
        if (!copy.defined()) copy = host_alias(tensor).clone(c10::MemoryFormat::Contiguous);
        return request_.is_flat() ? copy.view(-1) : copy;
      });
  }

  Tensor& copy_of(const Tensor& tensor) { return copies_.at(tensor.unsafeGetTensorImpl()); }

  // NCCL's average scales and then sums. HCCL's sums and then divides, so it can overflow.
  void reduce_to_a_sum() {
    const auto& reduction = *request_.reduction;
    if (reduction.op_ != ReduceOp::AVG && reduction.op_ != ReduceOp::PREMUL_SUM) return;
    *argument("reduce_op") = c10::make_intrusive<ReduceOp>(ReduceOp::SUM);
    for (const auto& input : request_.inputs) {
      if (reduction.op_ == ReduceOp::PREMUL_SUM) {
        auto& factor = static_cast<c10d::PreMulSumSupplement&>(*reduction.supplement_);
        if (factor.tensor_factor.defined())
          copy_of(input).mul_(host_alias(factor.tensor_factor).reshape({}));
        else
          copy_of(input).mul_(factor.double_factor);
        if (scales_input_in_place()) host_alias(input).copy_(copy_of(input));
      } else if (hccl_limits || !input.is_floating_point()) {
        final_divisor_ = request_.world_size;
      } else {
        copy_of(input).div_(request_.world_size);
      }
    }
  }

  // A function that waits for the backend and moves its results to the device.
  std::function<void()> delivery(c10::intrusive_ptr<c10d::Work> transfer) {
    std::vector<std::pair<Tensor, Tensor>> results;
    for (const auto& output : request_.outputs) results.emplace_back(output, copy_of(output));
    return [transfer, results, divisor = final_divisor_] {
      InternalScope internal;
      if (transfer) transfer->wait();
      for (const auto& [output, copy] : results) {
        TORCH_CHECK(storage_bytes_needed(output) <= output.storage().nbytes(),
                    "the tensor's storage was freed while it was being received");
        host_alias(output).copy_(divisor == 1 ? copy : copy.div(divisor));
      }
    };
  }

  const OperatorHandle& op_;
  Stack& stack_;
  size_t base_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  Request request_;
  IValue first_argument_;
  std::unordered_map<c10::TensorImpl*, Tensor> copies_;
  int64_t final_divisor_ = 1;
};

void intercept_collective(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (!keys.has_backend(c10::BackendComponent::PrivateUse1Bit)) {
    c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    return op.redispatchBoxed(keys & later, stack);
  }
  InternalScope internal;
  CollectiveCall(op, stack).run();
}

// c10d has its own kernels for the device's key, so ours go one step earlier.
void register_collectives(torch::Library& backend_select) {
  for (const auto& entry : kCollectives)
    backend_select.impl(entry.first.c_str(),
                        torch::CppFunction::makeFromBoxedFunction<intercept_collective>());
}

}  // namespace sim
