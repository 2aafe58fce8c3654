// The entry points that Python calls through ctypes.
//
// This is the only translation unit, because parsing torch's headers is most of the build time.
#include "collectives.h"
#include "copies.h"

using namespace sim;

namespace {

at::CallbackHandle host_observer, host_timer;

torch::Library& library(const char* name, std::optional<DispatchKey> key) {
  auto kind = key ? torch::Library::IMPL : torch::Library::DEF;
  return *new torch::Library(kind, name, key, __FILE__, __LINE__);
}

}  // namespace

extern "C" {

void sim_register() {
  c10::SetAllocator(kDeviceType, &device_allocator);
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  auto& aten = library("aten", DispatchKey::PrivateUse1);
  aten.impl("_copy_from", copy_from);
  register_kernels(aten);
  register_collectives(library("c10d", DispatchKey::BackendSelect));
  library("simccl", std::nullopt)
      .def("start_coalescing", start_coalescing)
      .def("end_coalescing", end_coalescing);
}

Counters* sim_counters() { return &counters; }

// Returns the previous setting.
bool sim_set_hccl_limits(bool enforce) { return hccl_limits.exchange(enforce); }

// Returns false if a watch is already running.
bool sim_start_watch() {
  Lock lock(mutex);
  if (journal.watching.exchange(true)) return false;
  journal.lines.clear();
  journal.races.clear();
  freed_uses.clear();
  timeline.finish_everything();
  host_observer = start_observing_host();
  return true;
}

// Returns the journal, which is valid until the next watch.
const char* sim_stop_watch() {
  Lock lock(mutex);
  at::removeCallback(host_observer);
  journal.watching = false;
  return journal.lines.c_str();
}

// Returns false if the device is paced already. Without `costs`, the host's clock is real.
bool sim_start_pacing(const Speeds* speeds, const HostCosts* costs, FindRanks ranks_of,
                      bool time_host) {
  if (pace.on) return false;
  find_ranks = ranks_of;
  ranks_of_groups.clear();
  host_clock.start(costs);
  pace.start(*speeds);
  host_timer = time_host ? start_timing_host() : 0;
  return true;
}

// Returns the spans, which are valid until it is paced again.
const char* sim_stop_pacing() {
  Lock lock(mutex);
  if (host_timer) at::removeCallback(host_timer);
  pace.on = false;
  host_clock.stop();
  for (auto [size, pointer] : std::exchange(cached_pinned, {})) std::free(pointer);
  return pace.spans.c_str();
}

void sim_occupy(double seconds, const char* name) {
  timeline.launch(current_stream, name);
  pace.occupy("compute", current_stream, name, seconds);
}

void sim_spend(double seconds) { host_clock.spend(seconds); }

// A profile function for CPython.
int sim_count_call(void*, void*, int event, void*) {
  constexpr int kPythonCall = 0, kBuiltinCall = 4;
  if (event == kPythonCall || event == kBuiltinCall) host_clock.count_call();
  return 0;
}

}  // extern "C"
