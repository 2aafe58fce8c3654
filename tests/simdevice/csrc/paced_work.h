// What a kernel or a collective costs in the paced mode, and what it leaves in place of its result.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "limits.h"

namespace sim {

bool is_large(const Tensor& tensor) { return tensor.nbytes() > kLarge; }

// An expanded tensor is read once.
int64_t bytes_touched(const Tensor& tensor) {
  int64_t bytes = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    if (tensor.stride(dim) || !tensor.size(dim)) bytes *= tensor.size(dim);
  return bytes;
}

// Each argument is read or written once, and one that is updated in place is both.
int passes_over(const std::string& op, const c10::Argument& argument) {
  bool written = argument.alias_info() && argument.alias_info()->isWrite();
  return written && !argument.is_out() && op != "aten::fill_" && op != "aten::zero_" ? 2 : 1;
}

double product_flops(const std::string& op, c10::ArrayRef<IValue> arguments) {
  bool adds = op == "aten::addmm" || op == "aten::baddbmm" || op == "aten::addmm_";
  if (!adds && op != "aten::mm" && op != "aten::bmm") return 0;
  return 2.0 * arguments[adds].toTensor().numel() * arguments[adds + 1].toTensor().size(-1);
}

void charge_kernel(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments,
                   c10::ArrayRef<IValue> results) {
  int64_t bytes = 0;
  auto count = [&](const IValue& value, int passes) {
    for_each_tensor(value, [&](const Tensor& t) { bytes += passes * bytes_touched(t); });
  };
  for (size_t i = 0; i < arguments.size(); i++)
    count(arguments[i], passes_over(schema.name(), schema.arguments()[i]));
  for (size_t i = 0; i < results.size(); i++) count(results[i], !schema.returns()[i].alias_info());
  pace.kernel(current_stream, schema.name(), bytes, product_flops(schema.name(), arguments));
}

Tensor as_meta(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

void describe_shapes(std::ostream& key, const IValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (tensor.defined()) key << tensor.scalar_type() << tensor.sizes() << tensor.strides();
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) describe_shapes(key, item);
  } else if (!value.isGenerator()) {
    key << value;
  }
  key << ';';
}

// The operator's results on the meta device. They are remembered, because most meta kernels are
// Python, and would bill the host for far more than a launch.
std::vector<IValue> shapes_of_results(const c10::OperatorHandle& op,
                                      c10::ArrayRef<IValue> arguments) {
  static auto& known = immortal<std::unordered_map<std::string, std::vector<IValue>>>();
  std::ostringstream key;
  key << op.operator_name();
  for (const auto& argument : arguments) describe_shapes(key, argument);
  {
    Lock lock(mutex);
    if (auto entry = known.find(key.str()); entry != known.end()) return entry->second;
  }
  std::vector<IValue> stack;
  for (const auto& argument : arguments)
    stack.push_back(argument.isDevice() ? c10::Device(c10::kMeta) : map_tensors(argument, as_meta));
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), &stack);
  Lock lock(mutex);
  return known.emplace(key.str(), stack).first->second;
}

// The host may read a small result of a kernel that did not run, such as a norm.
void make_up_values(const Tensor& result) {
  if (!is_large(result)) host_alias(result).fill_(1);
}

// A small collective's result, had every rank sent what this one did.
void echo_from_peers(const Request& request, int64_t rank) {
  const auto &inputs = request.inputs, &outputs = request.outputs;
  if (inputs.empty()) return;
  bool sums = request.reduction && request.reduction->op_ == ReduceOp::SUM;
  for (size_t i = 0; i < outputs.size(); i++) {
    const auto& input = inputs[inputs.size() == outputs.size() ? i : rank % inputs.size()];
    if (is_large(outputs[i]) || !outputs[i].numel()) continue;
    auto from = host_alias(input).reshape(-1), to = host_alias(outputs[i]);
    if (is_large(input) || !from.numel()) {
      make_up_values(outputs[i]);
      continue;
    }
    if (from.numel() == to.numel() * request.world_size) from = from.chunk(request.world_size)[rank];
    auto values = from.repeat(to.numel() / from.numel() + 1).narrow(0, 0, to.numel());
    to.copy_((sums ? values * request.world_size : values).view(to.sizes()));
  }
}

// Puts the host's long operators and annotations on the timeline, from every thread.
at::CallbackHandle start_timing_host() {
  struct Started : at::ObserverContext {
    double time = now();
  };
  auto start = [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
    return std::make_unique<Started>();
  };
  auto end = [](const at::RecordFunction& call, at::ObserverContext* context) {
    constexpr double kWorthShowing = 500e-6;
    double started = static_cast<Started*>(context)->time, ended = now();
    if (ended - started > kWorthShowing) pace.note("host", gettid(), started, ended, 0, call.name());
  };
  return at::addGlobalCallback(at::RecordFunctionCallback(start, end));
}

}  // namespace sim
