// The host's clock in the paced mode: the machine's own, or a virtual one that counts its work.
#pragma once
#include <ATen/record_function.h>

#include <chrono>
#include <string_view>
#include <thread>

#include "state.h"

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace sim {

// In seconds.
struct HostCosts {
  double call, op, launch, collective;
};

class HostClock {
 public:
  HostCosts costs;

  // Virtual if there are costs.
  void start(const HostCosts* given) {
    is_virtual_ = given;
    time_ = 0;
    if (!given) return;
    costs = *given;
    counter_ = at::addThreadLocalCallback(at::RecordFunctionCallback(enter_op, leave_op));
  }

  void stop() {
    if (is_virtual_.exchange(false)) at::removeCallback(counter_);
  }

  double now() const {
    using namespace std::chrono;
    return is_virtual_ ? time_.load()
                       : duration<double>(steady_clock::now().time_since_epoch()).count();
  }

  void spend(double seconds) {
    if (is_virtual_) time_ += seconds;
  }

  // The simulator turns observers off for its own work, such as a meta kernel in Python.
  void count_call() {
    if (at::isRecordFunctionEnabled()) spend(costs.call);
  }

  // Here a `_foreach_` operator is a kernel for each tensor. On CUDA they share launches.
  void count_launch() { spend(open_foreach_ops_ ? costs.op : costs.launch); }

  // Blocks this thread alone. Callers do not hold the lock.
  void wait_until(double time) {
    if (is_virtual_) {
      time_ = std::max(time, now());
      return;
    }
    // CUDA's waits all let go of the GIL, and not all of the generic ones do.
    void* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
    if (python) PyEval_RestoreThread(python);
  }

 private:
  static bool is_foreach(const at::RecordFunction& op) {
    return std::string_view(op.name()).starts_with("aten::_foreach_");
  }
  static std::unique_ptr<at::ObserverContext> enter_op(const at::RecordFunction& op);
  static void leave_op(const at::RecordFunction& op, at::ObserverContext*) {
    open_foreach_ops_ -= is_foreach(op);
  }

  static inline thread_local int open_foreach_ops_ = 0;
  std::atomic<bool> is_virtual_ = false;
  std::atomic<double> time_ = 0;
  at::CallbackHandle counter_ = 0;
};
auto& host_clock = immortal<HostClock>();

std::unique_ptr<at::ObserverContext> HostClock::enter_op(const at::RecordFunction& op) {
  const auto& costs = host_clock.costs;
  if (!open_foreach_ops_) host_clock.spend(is_foreach(op) ? costs.launch : costs.op);
  open_foreach_ops_ += is_foreach(op);
  return nullptr;
}

double now() { return host_clock.now(); }

}  // namespace sim
