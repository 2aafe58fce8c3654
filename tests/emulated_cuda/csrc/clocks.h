// What has been ordered after what. Each stream, each event and the host has a vector clock.
//
// Work is done when it is issued, but counts as unfinished until the host has waited for it.
#pragma once
#include "report.h"

namespace {

void join(Clock& into, const Clock& other) {
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

bool covers(const Clock& clock, const Access& access) {
  return access.stream < 0 ||
         (access.stream < int(clock.size()) && clock[access.stream] >= access.tick);
}

bool covers(const Clock& clock, const Clock& other) {
  for (size_t i = 0; i < other.size(); ++i)
    if (other[i] && !covers(clock, Access{int(i), other[i]})) return false;
  return true;
}

Stream& stream_of(void* handle) {  // 0, 1 and 2 are the names of the default stream
  bool is_default = reinterpret_cast<uintptr_t>(handle) <= 2;
  Stream& stream = is_default ? S.default_streams[device] : *static_cast<Stream*>(handle);
  if (stream.index < 0) {
    if (is_default) stream.device = device;
    stream.index = S.streams.size();
    stream.clock.resize(stream.index + 1);
    S.streams.push_back(&stream);
  }
  return stream;
}

// Finishes the tails that `wanted` picks. If one waits for another rank, so does this, or gives up.
template <class Predicate>
bool settle(Lock& lock, Predicate wanted, bool block = true) {
  for (useconds_t pause = 50;; pause = std::min(2 * pause, 2000u)) {
    bool waiting = false;
    for (auto each = S.pending.begin(); each != S.pending.end();) {
      if (!wanted(*each)) {
        ++each;
      } else if (each->tail.ready && !each->tail.ready()) {
        waiting = true;
        ++each;
      } else {
        each->tail.finish();
        each = S.pending.erase(each);
      }
    }
    if (!waiting || !block) return !waiting;
    lock.unlock();
    usleep(pause);
    lock.lock();
  }
}

bool host_reaches(Lock& lock, Clock clock, bool block = true) {
  if (!settle(lock, [&](Pending& each) { return covers(clock, each.access); }, block)) return false;
  join(S.host, clock);
  return true;
}

string thread_name() {
  char name[32] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  return name;
}

// Autograd's threads count as the main one, which waits for them.
void host_waits(Lock& lock, const char* call, const Clock& clock) {
  bool is_main = gettid() == getpid() || thread_name().starts_with("pt_autograd");
  emu::count(is_main ? "host_syncs" : "background_syncs");
  if (is_main && getenv("EMU_TRACE_SYNCS")) {
    dprintf(STDERR_FILENO, "EMU %s\n", call);
    print_python_stack();
  }
  host_reaches(lock, clock);
}

void host_waits_for_device(Lock& lock, const char* call) {
  Clock all;
  for (Stream* stream : S.streams)
    if (stream->device == device) join(all, stream->clock);
  host_waits(lock, call, all);
}

}  // namespace

extern "C" {

void emu_finish_ready_work() {
  Lock lock(S.mutex);
  settle(lock, [](Pending&) { return true; }, false);
}

}  // extern "C"
