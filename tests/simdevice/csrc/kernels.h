// The device's operators: the CPU's kernels, run on aliases of device memory.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include "paced_work.h"
#include "runtime.h"

namespace sim {

using c10::OperatorHandle;
using torch::jit::Stack;

// The host needs their result, or its size.
const std::set<std::string> kBlockingOps = {
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",
    "aten::equal",               "aten::nonzero",  "aten::masked_select"};

// Hides the simulator's own work from autograd and from the observer of host accesses.
struct InternalScope {
  c10::impl::ExcludeDispatchKeyGuard no_autograd{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard no_observers;
};

Access declared_access(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite() ? Access::Write : Access::Read;
}

bool touches_no_data(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  const auto& name = schema.name();
  return is_view || name == "aten::resize_" || name == "aten::is_set_to" || name == "aten::set_";
}

// One call of a CPU kernel. Arguments that alias each other on the device do so on the host too.
class KernelCall {
 public:
  explicit KernelCall(const std::string& op) : launch_(timeline.launch(current_stream, op)) {}

  Tensor to_host(const Tensor& tensor, const c10::Argument& argument) {
    auto access = declared_access(argument);
    if (!on_device(tensor)) {
      bool allowed = tensor.dim() == 0 || (argument.name() == "indices" &&
                                           argument.type()->kind() == c10::TypeKind::ListType);
      TORCH_CHECK(allowed && access == Access::Read,
                  "Expected all tensors to be on the same device, but found ", kDevice, " and ",
                  tensor.device(), " (", launch_.op, ", argument ", argument.name(), ")");
      touch(tensor, access, timeline.launch(kHost, launch_.op));
      return tensor;
    }
    touch(tensor, access, launch_);
    auto& alias = aliases_[tensor.unsafeGetTensorImpl()];
    if (!alias.defined()) {
      auto& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
      if (!storage) storage = host_alias(tensor.storage());
      alias = with_storage(tensor, storage, DispatchKey::CPU);
      originals_[alias.unsafeGetTensorImpl()] = tensor;
    }
    if (access == Access::Write) written_.emplace_back(tensor, alias);
    return alias;
  }

  // A kernel may resize its out= arguments.
  void adopt_resizes() {
    for (auto& [tensor, alias] : written_) {
      const auto &storage = tensor.storage(), &resized = alias.storage();
      if (resized.nbytes() > storage.nbytes()) {
        at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), resized.nbytes());
        std::memcpy(storage.mutable_data(), resized.data(), resized.nbytes());
      }
      if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                            alias.storage_offset());
        touch(tensor, Access::Write, launch_);
      }
    }
  }

  Tensor to_device(const Tensor& result) {
    auto original = originals_.find(result.unsafeGetTensorImpl());
    if (original != originals_.end()) return original->second;
    size_t size = storage_bytes_needed(result);
    c10::Storage storage(c10::Storage::use_byte_size_t(), size, &device_allocator, true);
    if (size) std::memcpy(storage.mutable_data(), result.storage().data(), size);
    auto tensor = with_storage(result, storage, DispatchKey::PrivateUse1);
    touch(tensor, Access::Write, launch_);
    return tensor;
  }

  // Stands in for the kernel: its results have the right shapes, and nothing is computed.
  Stack skip(const OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
    const auto& schema = op.schema();
    Stack results;
    for (size_t i = 0; i < schema.returns().size(); i++) {
      auto alias = schema.returns()[i].alias_info();
      if (!alias) {
        auto shapes = shapes_of_results(op, arguments)[i];
        results.push_back(map_tensors(shapes, [&](const Tensor& like) {
          return made_up(at::detail::empty_strided_generic(
              like.sizes(), like.strides(), &device_allocator,
              c10::DispatchKeySet(DispatchKey::PrivateUse1), like.scalar_type()));
        }));
        continue;
      }
      size_t at = 0;
      while (!schema.arguments()[at].alias_info() || *schema.arguments()[at].alias_info() != *alias)
        at++;
      results.push_back(arguments[at]);
      if (!schema.arguments()[at].is_out()) continue;
      auto out = arguments[at].toTensor();
      if (!out.numel()) out.resize_(shapes_of_results(op, arguments)[i].toTensor().sizes());
      made_up(out);
    }
    return results;
  }

 private:
  Tensor made_up(const Tensor& result) {
    touch(result, Access::Write, launch_);
    make_up_values(result);
    return result;
  }

  Launch launch_;
  std::unordered_map<c10::TensorImpl*, Tensor> aliases_, originals_;
  std::unordered_map<c10::StorageImpl*, c10::Storage> storages_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  InternalScope internal;
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  size_t base = stack->size() - arguments.size();
  KernelCall call(name);
  Stack given = pace.on ? Stack(stack->begin() + base, stack->end()) : Stack();
  bool large = false;
  for (const auto& value : given)
    for_each_tensor(value, [&](const Tensor& t) { large |= is_large(t); });
  for (size_t i = 0; i < arguments.size(); i++) {
    auto& value = (*stack)[base + i];
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    value = map_tensors(value, [&](const Tensor& t) { return call.to_host(t, arguments[i]); });
  }
  if (large && !kBlockingOps.count(name)) {
    stack->resize(base);
    for (auto& result : call.skip(op, given)) stack->push_back(result);
  } else {
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    call.adopt_resizes();
    for (size_t i = base; i < stack->size(); i++)
      (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& t) { return call.to_device(t); });
  }
  if (!given.empty()) charge_kernel(op.schema(), given, c10::ArrayRef(*stack).slice(base));
  if (kBlockingOps.count(name)) timeline.block_host(timeline.mark(current_stream), name);
}

// The CPU's kernels for views and resizing work on any device's tensors.
void run_on_metadata(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// For composite operators that are one kernel on CUDA, whose parts would take longer.
void run_whole_if_paced(const OperatorHandle& op, Stack* stack) {
  pace.on ? run_on_cpu(op, stack) : run_on_metadata(op, stack);
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator,
                                   c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator,
                                           c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

Tensor& set_empty(Tensor& tensor) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, &device_allocator, true);
  tensor.set_(storage, 0, {0}, {});
  return tensor;
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// Lets `param.data = tensor` cross between the CPU and the device, as it does on CUDA.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  auto dense = [](const Tensor& t) {
    return (t.is_cpu() || on_device(t)) && t.layout() == c10::kStrided;
  };
  return dense(self) && dense(from);
}

std::string qualified_name(const c10::OperatorName& op) {
  return op.overload_name.empty() ? op.name : op.name + "." + op.overload_name;
}

// Gives the device each operator that the CPU has a kernel for and that `aten` does not have yet.
void register_kernels(torch::Library& aten) {
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("set_", set_empty);
  aten.impl("record_stream", record_stream);
  aten.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);
  using torch::CppFunction;
  // These choose a kernel by device, and know of none for ours.
  for (auto name : {"convolution", "convolution_backward"})
    aten.impl(name, CppFunction::makeFromBoxedFunction<run_on_cpu>());
  for (auto name : {"_chunk_cat.out", "split_with_sizes_copy.out"})
    aten.impl(name, CppFunction::makeFromBoxedFunction<run_whole_if_paced>());

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || !op->hasKernelForDispatchKey(DispatchKey::CPU) ||
        op->hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      continue;
    aten.impl(qualified_name(name).c_str(),
              touches_no_data(op->schema()) ? CppFunction::makeFromBoxedFunction<run_on_metadata>()
                                            : CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}

}  // namespace sim
