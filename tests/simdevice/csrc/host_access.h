// Shows the race checker what CPU operators do to pinned memory.
//
// A profiler callback sees the operators of every thread, which a dispatch mode would not.
#pragma once
#include "kernels.h"

namespace sim {

// Composite operators are seen through the kernels that they call. These call none.
bool reads_or_writes_itself(const OperatorHandle& op) {
  const auto& name = op.schema().name();
  if (name == "aten::copy_" || name == "aten::item") return true;
  if (name == "aten::resolve_conj") return true;  // the only sign of tolist() and numpy()
  return op.hasKernelForDispatchKey(DispatchKey::CPU) && !touches_no_data(op.schema());
}

bool is_pinned_tensor(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.has_storage() && !tensor.key_set().has(DispatchKey::Python) &&
         is_pinned(tensor.storage().data());
}

// c10d's schemas declare no writes, so this goes by the names in them.
Access collective_access(const std::string& op, const c10::Argument& argument) {
  bool read = op == "c10d::send" || argument.name().rfind("input", 0) == 0;
  return read ? Access::Read : Access::Write;
}

std::unique_ptr<at::ObserverContext> observe_host_op(const at::RecordFunction& call) {
  auto inputs = call.inputs();
  bool pinned = false, device = false;
  for (const auto& input : inputs)
    for_each_tensor(input, [&](const Tensor& tensor) {
      pinned |= is_pinned_tensor(tensor);
      device |= on_device(tensor);
    });
  if (!pinned || device || !call.operator_name()) return nullptr;
  auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  if (!op || !reads_or_writes_itself(*op)) return nullptr;

  const auto& name = op->schema().name();
  const auto& arguments = op->schema().arguments();
  bool collective = op->operator_name().getNamespace() == "c10d";
  auto launch = timeline.launch(kHost, name == "aten::resolve_conj" ? "tolist or numpy" : name);
  for (size_t i = 0; i < std::min(inputs.size(), arguments.size()); i++) {
    const auto& argument = arguments[i];
    auto access = collective ? collective_access(name, argument) : declared_access(argument);
    for_each_tensor(inputs[i], [&](const Tensor& tensor) {
      if (is_pinned_tensor(tensor)) touch(tensor, access, launch);
    });
  }
  return nullptr;
}

at::CallbackHandle start_observing_host() {
  return at::addGlobalCallback(at::RecordFunctionCallback(observe_host_op)
                                   .needsInputs(true)
                                   .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace sim
