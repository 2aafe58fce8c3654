// Two accesses to the same bytes, one of them a write, that the clocks do not order are a race,
// however the timing would have fallen.
#pragma once
#include "clocks.h"

namespace {

void split_history(uintptr_t at) {
  auto after = S.history.upper_bound(at);
  if (after == S.history.begin()) return;
  auto& [start, segment] = *--after;
  if (start < at && at < segment.stop) {
    S.history[at] = segment;
    segment.stop = at;
  }
}

void check_order(const Clock& clock, const Access& earlier, bool wrote, const Access& later,
                 bool writes) {
  if (covers(clock, earlier)) return;
  auto describe = [](const Access& access, bool write) {
    Stream* stream = S.streams[access.stream];
    bool is_default = stream == &S.default_streams[stream->device];
    return string(access.name) + (write ? " writes on " : " reads on ") +
           (is_default ? "the default stream" : "stream " + std::to_string(access.stream));
  };
  emu::fault("race: " + describe(later, writes) + ", with no wait since " +
             describe(earlier, wrote));
}

void note(const Range& range, const Access& access, const Clock& clock) {
  auto start = reinterpret_cast<uintptr_t>(range.start), stop = start + range.size;
  split_history(start);
  split_history(stop);
  auto each = S.history.lower_bound(start);
  for (uintptr_t at = start; at < stop; at = each->second.stop, ++each) {
    if (each == S.history.end() || each->first > at) {
      each = S.history.insert(each,
                              {at, {each == S.history.end() ? stop : std::min(stop, each->first)}});
    }
    Segment& segment = each->second;
    check_order(clock, segment.write, true, access, range.write);
    if (range.write) {
      for (auto& read : segment.reads) check_order(clock, read, false, access, true);
    } else {
      std::erase_if(segment.reads, [&](Access& read) { return read.stream == access.stream; });
      segment.reads.push_back(access);
    }
  }
  if (range.write) {
    S.history.erase(S.history.lower_bound(start), S.history.lower_bound(stop));
    S.history[start] = {stop, access};
  }
}

void forget_block(const void* address) {
  auto start = reinterpret_cast<uintptr_t>(address), stop = start + S.blocks.at(start).size;
  S.history.erase(S.history.lower_bound(start), S.history.lower_bound(stop));
  S.blocks.erase(start);
}

bool conflict(const std::vector<Range>& first, const std::vector<Range>& second) {
  for (auto& a : first) {
    for (auto& b : second) {
      auto x = static_cast<const char*>(a.start), y = static_cast<const char*>(b.start);
      if ((a.write || b.write) && x < y + b.size && y < x + a.size) return true;
    }
  }
  return false;
}

}  // namespace

namespace emu {

void enqueue(void* handle, const char* name, const std::vector<Range>& ranges, Tail tail) {
  Lock lock(S.mutex);
  settle(lock, [&](Pending& each) { return conflict(each.ranges, ranges); });
  Stream& stream = stream_of(handle);
  join(stream.clock, S.host);
  Access access{stream.index, ++stream.clock[stream.index], name};
  for (auto& range : ranges) {
    if (!range.size) continue;
    auto block = block_at(range.start);
    if (block && reinterpret_cast<uintptr_t>(range.start) + range.size <=
                     block->first + block->second.size) {
      note(range, access, stream.clock);
    } else {
      fault(string("illegal address: ") + name +
            " goes outside the memory that the device can reach");
    }
  }
  if (tail.finish) S.pending.push_back({access, ranges, std::move(tail)});
}

}  // namespace emu
