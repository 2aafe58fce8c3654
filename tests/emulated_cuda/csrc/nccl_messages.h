// Communicators, whose messages are files in the folder $EMU_MAILBOX.
#pragma once
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>

#include "emu.h"

using std::string;
using std::to_string;

namespace {

struct Comm {  // never deleted: unfinished work may outlive its communicator
  string id;
  int rank, size, device = emu::current_device();
  long collectives = 0, splits = 0;
  std::map<int, long> sent, received;
  std::vector<string> factors;  // of the custom reductions
  std::atomic<bool> is_aborted = false;

  string path(const string& number, int from, int to) const {
    return string(getenv("EMU_MAILBOX") ?: "/tmp") + "/" + id + "." + number + "." +
           to_string(from) + "." + to_string(to);
  }
};

// The first line of a message says what call it belongs to. Both ends must agree on that.
void post(const string& path, const string& call, const string& data) {
  std::ofstream(path + ".part", std::ios::binary) << call << '\n' << data;
  rename((path + ".part").c_str(), path.c_str());
}

struct Inbox {
  Comm* comm;
  string call;
  std::vector<string> paths, data;
  bool is_stuck = false;

  bool is_complete() {
    while (!is_stuck && data.size() < paths.size()) {
      std::ifstream file(paths[data.size()], std::ios::binary);
      if (!file) return false;
      unlink(paths[data.size()].c_str());
      string theirs;
      std::getline(file, theirs);
      if ((is_stuck = theirs != call))
        emu::fault("NCCL would hang or corrupt: " + call + " meets " + theirs);
      data.push_back((std::ostringstream() << file.rdbuf()).str());
    }
    return !is_stuck;
  }
};

// Blocks the host, as making a communicator does. Returns every rank's text.
std::vector<string> meet(Comm* comm, const string& number, const string& text) {
  Inbox inbox{comm, number};
  for (int peer = 0; peer < comm->size; ++peer) {
    post(comm->path(number, comm->rank, peer), number, text);
    inbox.paths.push_back(comm->path(number, peer, comm->rank));
  }
  while (!inbox.is_complete() && !comm->is_aborted) usleep(1000);
  return inbox.data;
}

}  // namespace
