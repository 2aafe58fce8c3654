// The paced mode's clocks: when each stream, the links and the copy engines will next be free.
//
// Times are seconds on the host's clock. Work is given its start and end as it is launched,
// because all that it can wait for has been launched before it.
#pragma once
#include <unistd.h>

#include <iomanip>
#include <map>
#include <sstream>

#include "host_clock.h"

namespace sim {

// Above this many bytes, a paced block has no memory behind it and paced work computes nothing.
constexpr size_t kLarge = 64 << 10;

struct Speeds {
  double memory, host, link, network;  // bytes a second
  double latency;                      // seconds for each launch of collectives
  double flops;
  double devices_per_node;
};

// A collective's bytes: on this device's link within its node, and on the whole node's network.
struct Traffic {
  int64_t link = 0, network = 0;
};

// Does one transfer at a time. Each takes the first gap that fits, so none waits for one not ready.
class Channel {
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
  std::string spans;  // a line each: kind, stream or thread, start, end, bytes, network's, name

  void start(const Speeds& given) {
    Lock lock(mutex);
    speeds = given;
    spans.clear();
    streams_.clear();
    groups_.clear();
    uploads_ = downloads_ = link_ = network_ = {};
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
    host_clock.count_launch();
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
    host_clock.count_launch();
    double seconds = bytes / speeds.host;
    double start = (upload ? uploads_ : downloads_).reserve(free_at(stream), seconds);
    streams_[stream] = start + seconds;
    note(upload ? "upload" : "download", stream, start, start + seconds, bytes, op);
  }

  // A group's run in the order of their launch, whatever their streams, as on a NCCL communicator.
  void collective(StreamId stream, const void* group, const std::string& op, Traffic traffic,
                  bool own_launch) {
    Lock lock(mutex);
    host_clock.spend(own_launch ? host_clock.costs.collective : host_clock.costs.launch);
    double on_network = traffic.network / speeds.network, on_link = traffic.link / speeds.link;
    double ready = std::max(free_at(stream), groups_[group]);
    double network_start = queue_on(network_, ready, on_network);
    double link_start = queue_on(link_, network_start, on_link);
    double end = std::max(network_start + on_network, link_start + on_link);
    streams_[stream] = groups_[group] = end += own_launch * speeds.latency;
    double start = traffic.network ? network_start : link_start;
    note("collective", stream, start, end, traffic.link, op, traffic.network);
  }

  // Blocks this thread alone. Callers do not hold the lock.
  void sleep_until(double time, const std::string& reason) {
    double start = now();
    if (!on || time <= start) return;
    host_clock.wait_until(time);
    note("wait", gettid(), start, now(), 0, reason);
  }

  void note(const char* kind, int64_t lane, double start, double end, int64_t bytes,
            const std::string& name, int64_t network_bytes = 0) {
    std::ostringstream line;
    line << std::setprecision(17) << kind << ' ' << lane << ' ' << start << ' ' << end << ' '
         << bytes << ' ' << network_bytes << ' ' << name << '\n';
    Lock lock(mutex);
    spans += line.str();
  }

 private:
  // What takes less than a launch slips in between the packets of other groups.
  double queue_on(Channel& channel, double ready, double seconds) {
    return seconds <= speeds.latency ? ready : channel.reserve(ready, seconds);
  }

  std::map<StreamId, double> streams_;
  std::map<const void*, double> groups_;
  Channel uploads_, downloads_, link_, network_;
};
auto& pace = immortal<Pace>();

}  // namespace sim
