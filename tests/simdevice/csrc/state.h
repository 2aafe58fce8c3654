// What every part of the device shares: its identity, its lock, and what a watch has seen.
#pragma once
#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <mutex>
#include <set>
#include <string>

namespace sim {

using c10::StreamId;

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kDeviceType, 0);

// Globals are never destroyed, because tensors are still being freed while the process exits.
template <class T>
T& immortal() {
  return *new T;
}

// Guards all mutable globals. Never call a kernel or Python while holding it.
auto& mutex = immortal<std::recursive_mutex>();
using Lock = std::lock_guard<std::recursive_mutex>;

thread_local StreamId current_stream = 0;
std::atomic<bool> hccl_limits = false;

// The findings of a watch, as lines of "kind text" for Python to sort into a report.
struct Journal {
  std::atomic<bool> watching = false;
  std::string lines;
  std::set<std::string> races;

  void add(const char* kind, const std::string& text) {
    Lock lock(mutex);
    if (watching) lines += c10::str(kind, " ", text, "\n");
  }

  void add_race(const std::string& text) {
    Lock lock(mutex);
    if (races.insert(text).second) add("race", text);
  }
};
auto& journal = immortal<Journal>();

}  // namespace sim
