// The bytes that a collective puts on a node's links and on its network, in the paced mode.
#pragma once
#include <algorithm>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "limits.h"

namespace sim {

// Fills in the global rank of each member of a group. Only Python knows them.
using FindRanks = void (*)(const char* group_name, int64_t* ranks);
FindRanks find_ranks = nullptr;
auto& ranks_of_groups = immortal<std::map<std::string, std::vector<int64_t>>>();

// Whether each member of the group is on this rank's node.
std::vector<bool> on_this_node(const c10d::ProcessGroup& group) {
  std::vector<int64_t> ranks;
  {
    Lock lock(mutex);
    ranks = ranks_of_groups[group.getGroupName()];
  }
  if (std::ssize(ranks) != group.getSize()) {
    ranks.resize(group.getSize());
    find_ranks(group.getGroupName().c_str(), ranks.data());
    Lock lock(mutex);
    ranks_of_groups[group.getGroupName()] = ranks;
  }
  int64_t node_size = pace.speeds.devices_per_node;
  std::vector<bool> near;
  for (auto rank : ranks) near.push_back(rank / node_size == ranks[group.getRank()] / node_size);
  return near;
}

int64_t total_bytes(const std::vector<Tensor>& tensors) {
  int64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor.nbytes();
  return bytes;
}

// What a ring makes this rank send or receive, whichever is more.
int64_t bytes_in_ring(const Request& request) {
  int64_t in = total_bytes(request.inputs), out = total_bytes(request.outputs);
  int64_t most = std::max(in, out), piece = most / request.world_size;
  if (starts_with(request.name, "all_reduce")) return 2 * (most - piece);
  return !in || !out || request.name == "reduce" ? most : most - piece;
}

// A ring passes the same bytes along every hop, and enters each node once. The node's other
// devices are taken to be in rings of their own, which share the network.
Traffic ring_traffic(const Request& request, const c10d::ProcessGroup& group) {
  auto near = on_this_node(group);
  int64_t bytes = bytes_in_ring(request), here = std::ranges::count(near, true);
  int64_t rings = pace.speeds.devices_per_node / here;
  return {here > 1 ? bytes : 0, here < request.world_size ? bytes * rings : 0};
}

// Bytes that go straight to or from each member. The node's other devices are taken to do the same.
Traffic direct_traffic(const std::vector<int64_t>& bytes, const c10d::ProcessGroup& group) {
  auto near = on_this_node(group);
  Traffic traffic;
  for (int64_t peer = 0; peer < group.getSize(); peer++) {
    if (!near[peer])
      traffic.network += bytes[peer] * int64_t(pace.speeds.devices_per_node);
    else if (peer != group.getRank())
      traffic.link += bytes[peer];
  }
  return traffic;
}

}  // namespace sim
