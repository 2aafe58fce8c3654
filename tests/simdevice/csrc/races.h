// The race checker: accesses to a block that the timeline leaves unordered. Callers hold the lock.
#pragma once
#include "timeline.h"

namespace sim {

enum class Access { Read, Write };

// The last launch to touch each byte of a block, as disjoint ranges.
class RangeMap {
 public:
  void assign(size_t begin, size_t end, const Launch& launch) {
    split_at(begin);
    split_at(end);
    ranges_.erase(ranges_.lower_bound(begin), ranges_.lower_bound(end));
    ranges_.emplace(begin, Range{end, launch});
  }

  template <class Visit>
  void for_each(size_t begin, size_t end, const Visit& visit) const {
    auto range = ranges_.upper_bound(begin);
    if (range != ranges_.begin() && std::prev(range)->second.end > begin) --range;
    for (; range != ranges_.end() && range->first < end; ++range) visit(range->second.launch);
  }

 private:
  struct Range {
    size_t end;
    Launch launch;
  };

  void split_at(size_t offset) {
    auto next = ranges_.lower_bound(offset);
    if (next == ranges_.begin()) return;
    auto& range = std::prev(next)->second;
    if (range.end <= offset) return;
    ranges_.emplace(offset, range);
    range.end = offset;
  }

  std::map<size_t, Range> ranges_;
};

using LastUses = std::map<StreamId, Launch>;

struct Block {
  size_t size;
  bool pinned;
  StreamId home;                // the stream that was current at the allocation
  bool paced;                   // allocated in the paced mode
  std::set<StreamId> recorded;  // given to record_stream, or seen by the pinned allocator
  LastUses inherited;           // of freed blocks whose memory this one may have been given
  LastUses last_uses;
  std::map<std::pair<StreamId, Access>, RangeMap> history;
};

// A caching allocator hands a freed block to a later allocation on the same home stream, at once.
// Which allocation gets it depends on sizes and luck, so every one is assumed to.
auto& freed_uses = immortal<std::unordered_map<StreamId, LastUses>>();

std::string describe(const Launch& launch) {
  return launch.stream == kHost ? c10::str(launch.op, " on the host")
                                : c10::str(launch.op, " on stream ", launch.stream);
}

std::string describe(const Block& block) {
  return c10::str("a ", block.pinned ? "pinned" : "device", " block of ", block.size, " bytes");
}

const char* describe(Access access) { return access == Access::Read ? "read" : "write"; }

void note_allocation(Block& block) {
  if (journal.watching && !block.pinned) block.inherited = freed_uses[block.home];
}

// The pinned allocator holds a block back for the streams that it knows of. Otherwise the host, or
// any stream, may be given it at once.
void note_pinned_free(const Block& block) {
  for (const auto& [stream, use] : block.last_uses) {
    bool safe = timeline.precedes(use, kHost);
    for (auto recorded : block.recorded) safe |= timeline.precedes(use, recorded);
    if (!safe)
      journal.add_race(c10::str("early free: ", describe(block), " was freed while ", describe(use),
                                " may still use a slice of it"));
  }
}

void note_free(const Block& block) {
  if (!journal.watching) return;
  if (block.pinned) return note_pinned_free(block);
  for (const auto& [stream, use] : block.last_uses) {
    bool held_back = false;
    for (auto recorded : block.recorded)
      held_back |= recorded != block.home && timeline.precedes(use, recorded);
    auto& uses = freed_uses[block.home];
    if (!held_back && (!uses.count(stream) || uses.at(stream).tick < use.tick)) uses[stream] = use;
  }
}

void check_reuse(const Block& block, const Launch& write) {
  for (const auto& [stream, use] : block.inherited)
    if (!timeline.precedes(use, write.stream)) {
      journal.add_race(c10::str("early free: memory of stream ", block.home, " was freed while ",
                                describe(use), " may still use it, and a later allocation is ",
                                "written by ", describe(write)));
      freed_uses[block.home].erase(stream);  // or each later allocation would repeat the report
    }
}

void note_access(Block& block, size_t begin, size_t end, Access access, const Launch& launch) {
  if (access == Access::Write) check_reuse(block, launch);
  for (const auto& [key, ranges] : block.history) {
    auto earlier_access = key.second;
    if (key.first == launch.stream || (access == Access::Read && earlier_access == Access::Read))
      continue;
    ranges.for_each(begin, end, [&](const Launch& earlier) {
      if (!timeline.precedes(earlier, launch.stream))
        journal.add_race(c10::str("race: the ", describe(access), " by ", describe(launch),
                                  " does not wait for the ", describe(earlier_access), " by ",
                                  describe(earlier), ", in ", describe(block)));
    });
  }
  if (launch.stream == kHost) return;  // it is over before any later launch
  block.history[{launch.stream, access}].assign(begin, end, launch);
  block.last_uses[launch.stream] = launch;
}

}  // namespace sim
