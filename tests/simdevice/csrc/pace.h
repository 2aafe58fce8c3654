// The paced mode's clocks: when each stream, the link and the copy engines will next be free.
//
// Times are seconds on the host's monotonic clock. Work is given its start and end as it is
// launched, because all that it can wait for has been launched before it.
#pragma once
#include <unistd.h>

#include <chrono>
#include <iomanip>
#include <map>
#include <sstream>
#include <thread>

#include "state.h"

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace sim {

// Above this many bytes, a paced block has no memory behind it and paced work computes nothing.
constexpr size_t kLarge = 64 << 10;

struct Speeds {
  double memory, host, link;  // bytes a second
  double latency;             // seconds for each launch of collectives
  double flops;
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Does one copy at a time. A copy takes the first gap that fits, so none waits for one not ready.
class CopyEngine {
 public:
  double reserve(double ready, double seconds) {
    while (!busy_.empty() && busy_.begin()->second < now()) busy_.erase(busy_.begin());
    for (auto [start, end] : busy_) {
      if (ready + seconds <= start) break;
      ready = std::max(ready, end);
    }
    busy_[ready] = ready + seconds;
    return ready;
  }

 private:
  std::map<double, double> busy_;
};

class Pace {
 public:
  std::atomic<bool> on = false;
  Speeds speeds;
  std::string spans;  // a line each: kind, stream or thread, start, end, bytes, name

  void start(const Speeds& given) {
    Lock lock(mutex);
    speeds = given;
    spans.clear();
    streams_.clear();
    link_ = 0;
    uploads_ = downloads_ = {};
    on = true;
  }

  // When all that `stream` has been given is over.
  double free_at(StreamId stream) {
    Lock lock(mutex);
    return on ? std::max(now(), streams_[stream]) : 0;
  }

  double all_free_at() {
    Lock lock(mutex);
    double last = 0;
    for (auto [stream, time] : streams_) last = std::max(last, time);
    return last;
  }

  void hold(StreamId stream, double until) {
    Lock lock(mutex);
    if (on) streams_[stream] = std::max(streams_[stream], until);
  }

  void occupy(const char* kind, StreamId stream, const std::string& op, double seconds,
              int64_t bytes = 0) {
    Lock lock(mutex);
    if (!on) return;
    double start = free_at(stream);
    streams_[stream] = start + seconds;
    note(kind, stream, start, start + seconds, bytes, op);
  }

  void kernel(StreamId stream, const std::string& op, int64_t bytes, double flops = 0) {
    if (on)
      occupy("kernel", stream, op, std::max(bytes / speeds.memory, flops / speeds.flops), bytes);
  }

  void transfer(StreamId stream, const std::string& op, int64_t bytes, bool upload) {
    Lock lock(mutex);
    if (!on) return;
    double seconds = bytes / speeds.host;
    double start = (upload ? uploads_ : downloads_).reserve(free_at(stream), seconds);
    streams_[stream] = start + seconds;
    note(upload ? "upload" : "download", stream, start, start + seconds, bytes, op);
  }

  // In the order of their launch, whatever their streams, as on one NCCL communicator.
  void collective(StreamId stream, const std::string& op, int64_t bytes, bool own_launch) {
    Lock lock(mutex);
    hold(stream, link_);
    occupy("collective", stream, op, bytes / speeds.link + own_launch * speeds.latency, bytes);
    link_ = streams_[stream];
  }

  // Blocks this thread alone. Callers do not hold the lock.
  void sleep_until(double time, const std::string& reason) {
    double start = now();
    if (!on || time <= start) return;
    // CUDA's waits all let go of the GIL, and not all of the generic ones do.
    void* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    std::this_thread::sleep_for(std::chrono::duration<double>(time - start));
    if (python) PyEval_RestoreThread(python);
    note("wait", gettid(), start, now(), 0, reason);
  }

  void note(const char* kind, int64_t lane, double start, double end, int64_t bytes,
            const std::string& name) {
    std::ostringstream line;
    line << std::setprecision(17) << kind << ' ' << lane << ' ' << start << ' ' << end << ' '
         << bytes << ' ' << name << '\n';
    Lock lock(mutex);
    spans += line.str();
  }

 private:
  std::map<StreamId, double> streams_;
  double link_ = 0;
  CopyEngine uploads_, downloads_;
};
auto& pace = immortal<Pace>();

}  // namespace sim
