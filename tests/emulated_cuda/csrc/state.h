// The process's streams, events, memory and unfinished work, behind one lock.
#pragma once
#include <cxxabi.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

#include "emu.h"

using emu::Range;
using std::string;
using Clock = std::vector<uint64_t>;
using Lock = std::unique_lock<std::recursive_mutex>;

// Calls that need to do nothing here. They ignore their arguments, so none are declared.
#define SUCCEEDS(name) \
  int name() { return 0; }
#define ANSWERS(name, value) \
  int name(int* out) { return *out = value, 0; }

namespace {

constexpr size_t kAddressSpace = 1ul << 43, kGranule = 2 << 20, kPoisonedUpTo = 24 << 20;
constexpr char kPoison = '\xff';  // NaN in every floating-point type
constexpr int kMostDevices = 64, kPollsOfASpin = 2000;

double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

int device_count() { return setting("EMU_DEVICES", 8); }

size_t capacity() { return setting("EMU_MEMORY_MIB", 80 << 10) * (1 << 20); }

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Stream {
  int device = 0, priority = 0;
  int index = -1;  // in the clocks; given at first use, since torch makes streams by the dozen
  Clock clock;
};

struct Event {
  Clock clock;
  double time = 0;
  int polls = 0;
};

struct Access {
  int stream = -1;
  uint64_t tick = 0;
  const char* name = "";
};

struct Segment {  // bytes that have one history
  uintptr_t stop;
  Access write;
  std::vector<Access> reads;  // the last of each stream
};

struct Block {
  size_t size;
  int device;  // -1: pinned host memory
};

struct Pending {
  Access access;
  std::vector<Range> ranges;
  emu::Tail tail;
};

struct State {
  std::recursive_mutex mutex;
  char *addresses = nullptr, *memory = nullptr;
  size_t next = 0, used[kMostDevices] = {};
  std::atomic<bool> has_context[kMostDevices] = {};
  Stream default_streams[kMostDevices];
  std::vector<Stream*> streams;
  Clock host;
  std::map<uintptr_t, Block> blocks;
  std::map<uintptr_t, Segment> history;
  std::list<Pending> pending;
  std::map<string, long> counters;
  std::set<string> faults;
  std::unordered_map<const void*, const char*> kernel_names;
};

State& state() {
  static State* const only = new State;  // never destroyed: torch calls us until the process ends
  return *only;
}

#define S state()

thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

void need_context() { S.has_context[device] = true; }

const std::pair<const uintptr_t, Block>* block_at(const void* address) {
  Lock lock(S.mutex);
  auto at = reinterpret_cast<uintptr_t>(address);
  auto after = S.blocks.upper_bound(at);
  if (after == S.blocks.begin()) return nullptr;
  auto& found = *--after;
  return at < found.first + found.second.size ? &found : nullptr;
}

}  // namespace
