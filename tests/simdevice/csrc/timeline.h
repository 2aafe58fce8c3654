// Which work is known to precede which: vector clocks over the streams and the host.
//
// Kernels really run at once, on the launching thread. The timeline takes the opposite view: work
// is unfinished until the host has waited for it. All host threads share one clock, because the
// locks and queues that order them are invisible from here.
#pragma once
#include <map>
#include <unordered_map>

#include "pace.h"

namespace sim {

using Tick = int64_t;
using Clock = std::map<StreamId, Tick>;  // the last launch that is included, for each stream

// Stands where a stream would, for an access that the host makes itself.
constexpr StreamId kHost = -1;

struct Launch {
  StreamId stream;
  Tick tick;
  std::string op;
};

// A point in a stream's queue: an event, or the end of a collective.
struct Marker {
  Clock clock;
  double time = 0;  // in the paced mode
  bool polled = false;
};

class Timeline {
 public:
  StreamId new_stream() { return ++last_stream_; }

  Launch launch(StreamId stream, const std::string& op) {
    Lock lock(mutex);
    if (stream != kHost) clocks_[stream][stream] = ++now_;
    return {stream, now_, op};
  }

  Marker mark(StreamId stream) {
    Lock lock(mutex);
    return {clocks_[stream], pace.free_at(stream)};
  }

  // Orders what `waiter` (a stream or kHost) does from now on after `marker`.
  void wait(StreamId waiter, const Marker& marker) {
    Lock lock(mutex);
    for (auto [stream, tick] : marker.clock)
      if (!precedes(stream, tick, waiter)) clocks_[waiter][stream] = tick;
    if (waiter != kHost) pace.hold(waiter, marker.time);
  }

  void block_host(Marker marker, const std::string& reason) {
    pace.sleep_until(marker.time, reason);
    wait(kHost, marker);
    journal.add("host_wait", reason);
  }

  void finish_everything() {
    Lock lock(mutex);
    finished_ = now_;
    clocks_.clear();
    stream_polls_.clear();
  }

  // Unfinished work is reported as such once, then finishes. So a polling loop ends, and code
  // that ignores the answer gains no ordering. In the paced mode the clock answers.
  bool poll(Marker& marker) {
    Lock lock(mutex);
    if (pace.on && now() < marker.time) return false;
    if (pace.on || std::exchange(marker.polled, true)) wait(kHost, marker);
    for (auto [stream, tick] : marker.clock)
      if (!precedes(stream, tick, kHost)) return false;
    return true;
  }

  bool poll(StreamId stream) {
    Lock lock(mutex);
    auto& marker = stream_polls_[stream];
    if (pace.on || marker.clock != clocks_[stream]) marker = mark(stream);
    return poll(marker);
  }

  // Whether `earlier` is over before anything that `observer` does from now on.
  bool precedes(const Launch& earlier, StreamId observer) {
    return precedes(earlier.stream, earlier.tick, observer);
  }

 private:
  bool precedes(StreamId stream, Tick tick, StreamId observer) {
    Lock lock(mutex);
    return tick <= finished_ || includes(kHost, stream, tick) || includes(observer, stream, tick);
  }

  bool includes(StreamId observer, StreamId stream, Tick tick) {
    const auto& clock = clocks_[observer];
    auto entry = clock.find(stream);
    return entry != clock.end() && entry->second >= tick;
  }

  std::atomic<StreamId> last_stream_ = 0;
  Tick now_ = 0, finished_ = 0;
  std::unordered_map<StreamId, Clock> clocks_;
  std::unordered_map<StreamId, Marker> stream_polls_;
};
auto& timeline = immortal<Timeline>();

}  // namespace sim
