// NCCL's calls, between the processes of one host.
//
// A call sends its input at once and returns. Its output is written when something needs it, so a
// rank whose peers are late or absent runs on until it uses the result or waits, as with NCCL.
#pragma once
#include "memory.h"
#include "nccl_arithmetic.h"

namespace {

// The values that nccl.h gives them.
enum Result { kSuccess = 0, kInternalError = 3, kInvalidArgument = 4, kInvalidUsage = 5 };

struct UniqueId {
  char text[128];
};

Result connect(Comm** out, const string& id, int rank, int size) {
  auto comm = new Comm{id, rank, size};
  auto places = meet(comm, "init", to_string(comm->device) + "@" + (getenv("NCCL_HOSTID") ?: ""));
  if (std::set(places.begin(), places.end()).size() < places.size()) {
    dprintf(STDERR_FILENO, "EMU NCCL refuses two ranks on one GPU\n");
    return kInvalidUsage;
  }
  emu::count("nccl_communicators");
  *out = comm;
  return kSuccess;
}

thread_local int group_depth = 0;
thread_local bool group_has_work = false;

struct Buffer {
  const void* address;
  size_t size;
};

// Puts a call on its stream. `deliver` runs once all of `inbox` has come.
Result start(const char* name, Comm* comm, void* stream, Buffer input, Buffer output,
             std::shared_ptr<Inbox> inbox, Deliver deliver) {
  for (Buffer buffer : {input, output}) {
    if (buffer.size && emu::device_of(buffer.address) != comm->device) {
      emu::fault(string("illegal address: ") + name + " got memory that is not on its device");
      return kInvalidArgument;
    }
  }
  emu::count(name);
  emu::count("nccl_input_bytes", input.size);
  if (group_depth)
    group_has_work = true;
  else
    emu::count("nccl_launches");
  emu::enqueue(stream, name,
               {{input.address, input.size, false}, {output.address, output.size, true}},
               {[=] { return comm->is_aborted || inbox->is_complete(); },
                [=] {
                  if (inbox->is_complete()) deliver(emu::backing(output.address), inbox->data);
                }});
  return kSuccess;
}

// Every rank sends every rank a message, itself included: `piece(peer)`.
Result collective(const char* name, const string& details, Comm* comm, void* stream, Buffer input,
                  Buffer output, std::function<string(int)> piece, Deliver deliver) {
  auto inbox = std::make_shared<Inbox>(comm, name + details);
  string number = to_string(comm->collectives++);
  for (int peer = 0; peer < comm->size; ++peer)
    inbox->paths.push_back(comm->path(number, peer, comm->rank));
  if (Result error = start(name, comm, stream, input, output, inbox, deliver)) return error;
  for (int peer = 0; peer < comm->size; ++peer)
    post(comm->path(number, comm->rank, peer), inbox->call, piece(peer));
  return kSuccess;
}

string details(size_t count, int type, int op = -1, int root = -1) {
  return "(count " + to_string(count) + ", type " + to_string(type) +
         (op < 0 ? "" : ", op " + to_string(std::min<int>(op, kFirstCustomOp))) +
         (root < 0 ? "" : ", root " + to_string(root)) + ")";
}

string bytes(const void* address, size_t size, int piece = 0) {
  return size && !emu::is_hollow(size) ? string(emu::backing(address) + piece * size, size) : "";
}

void concatenate(char* output, std::vector<string>& from_each) {
  for (auto& piece : from_each) output = std::copy(piece.begin(), piece.end(), output);
}

}  // namespace

extern "C" {

const char* ncclGetLastError(Comm*) { return "see the line that starts with EMU"; }

int ncclGetUniqueId(UniqueId* id) {
  uint64_t number;
  if (getrandom(&number, sizeof number, 0) < 0) return kInternalError;
  *id = {};
  sprintf(id->text, "%016lx", number);
  return 0;
}

int ncclCommInitRank(Comm** out, int size, UniqueId id, int rank) {
  return connect(out, id.text, rank, size);
}

int ncclCommInitRankConfig(Comm** out, int size, UniqueId id, int rank, void*) {
  return connect(out, id.text, rank, size);
}

int ncclCommInitRankScalable(Comm** out, int size, int rank, int, UniqueId* ids, void*) {
  return connect(out, ids->text, rank, size);
}

int ncclCommSplit(Comm* parent, int colour, int key, Comm** out, void*) {
  string number = "split" + to_string(parent->splits++);
  auto all = meet(parent, number, to_string(colour) + " " + to_string(key));
  if (colour < 0) {
    *out = nullptr;
    return 0;
  }
  std::set<std::pair<int, int>> members;  // key, and rank in the parent
  for (size_t rank = 0; rank < all.size(); ++rank)
    if (stoi(all[rank]) == colour)
      members.insert({stoi(all[rank].substr(all[rank].find(' '))), rank});
  int rank = std::distance(members.begin(), members.find({key, parent->rank}));
  return connect(out, parent->id + number + "c" + to_string(colour), rank, members.size());
}

int ncclCommCount(Comm* comm, int* size) {
  *size = comm->size;
  return 0;
}

int ncclCommUserRank(Comm* comm, int* rank) {
  *rank = comm->rank;
  return 0;
}

int ncclCommGetAsyncError(Comm*, int* error) { return *error = 0; }

int ncclCommAbort(Comm* comm) {
  if (comm) {
    comm->is_aborted = true;
    emu::count("nccl_aborts");
  }
  return 0;
}

int ncclCommFinalize(Comm*) { return 0; }

int ncclCommDestroy(Comm*) { return 0; }

int ncclCommRegister(Comm*, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return 0;
}

int ncclCommDeregister(Comm*, void*) { return 0; }

int ncclMemAlloc(void** address, size_t size) { return cudaMalloc(address, size); }

int ncclMemFree(void* address) { return cudaFree(address); }

int ncclGroupStart() {
  ++group_depth;
  return 0;
}

int ncclGroupEnd() {
  if (!group_depth) return kInvalidUsage;
  if (!--group_depth && group_has_work) {
    emu::count("nccl_launches");
    group_has_work = false;
  }
  return 0;
}

int ncclRedOpCreatePreMulSum(int* op, void* factor, int type, int, Comm* comm) {
  comm->factors.push_back(bytes(factor, kSizes[type]));
  *op = kFirstCustomOp + comm->factors.size() - 1;
  return 0;
}

int ncclRedOpDestroy(int, Comm*) { return 0; }

int ncclAllGather(const void* in, void* out, size_t count, int type, Comm* comm, void* stream) {
  size_t size = count * kSizes[type];
  return collective(
      "ncclAllGather", details(size, kInt8), comm, stream, {in, size}, {out, size * comm->size},
      [&](int) { return bytes(in, size); }, concatenate);
}

int ncclAlltoAll(const void* in, void* out, size_t count, int type, Comm* comm, void* stream) {
  size_t size = count * kSizes[type];
  return collective(
      "ncclAlltoAll", details(size, kInt8), comm, stream, {in, size * comm->size},
      {out, size * comm->size}, [&](int peer) { return bytes(in, size, peer); }, concatenate);
}

int ncclGather(const void* in, void* out, size_t count, int type, int root, Comm* comm,
               void* stream) {
  size_t size = count * kSizes[type];
  return collective(
      "ncclGather", details(size, kInt8, -1, root), comm, stream, {in, size},
      {out, comm->rank == root ? size * comm->size : 0},
      [&](int peer) { return bytes(in, peer == root ? size : 0); }, concatenate);
}

int ncclBroadcast(const void* in, void* out, size_t count, int type, int root, Comm* comm,
                  void* stream) {
  size_t size = count * kSizes[type], sent = comm->rank == root ? size : 0;
  bool keeps = comm->rank == root && in == out;
  return collective(
      "ncclBroadcast", details(size, kInt8, -1, root), comm, stream, {in, sent},
      {out, keeps ? 0 : size},
      [&](int peer) { return bytes(in, keeps && peer == root ? 0 : sent); }, concatenate);
}

int ncclBcast(void* buffer, size_t count, int type, int root, Comm* comm, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, Comm* comm,
                  void* stream) {
  size_t size = count * kSizes[type];
  return collective(
      "ncclAllReduce", details(count, type, op), comm, stream, {in, size}, {out, size},
      [&](int) { return scaled(bytes(in, size), comm, type, op); }, reduction(type, op));
}

int ncclReduce(const void* in, void* out, size_t count, int type, int op, int root, Comm* comm,
               void* stream) {
  size_t size = count * kSizes[type];
  return collective(
      "ncclReduce", details(count, type, op, root), comm, stream, {in, size},
      {out, comm->rank == root ? size : 0},
      [&](int peer) { return scaled(bytes(in, peer == root ? size : 0), comm, type, op); },
      reduction(type, op));
}

int ncclReduceScatter(const void* in, void* out, size_t count, int type, int op, Comm* comm,
                      void* stream) {
  size_t size = count * kSizes[type];
  return collective(
      "ncclReduceScatter", details(count, type, op), comm, stream, {in, size * comm->size},
      {out, size}, [&](int peer) { return scaled(bytes(in, size, peer), comm, type, op); },
      reduction(type, op));
}

int ncclSend(const void* in, size_t count, int type, int peer, Comm* comm, void* stream) {
  size_t size = count * kSizes[type];
  if (Result error = start("ncclSend", comm, stream, {in, size}, {}, std::make_shared<Inbox>(comm),
                           concatenate)) {
    return error;
  }
  post(comm->path("pair" + to_string(comm->sent[peer]++), comm->rank, peer),
       "a transfer" + details(size, kInt8), bytes(in, size));
  return 0;
}

int ncclRecv(void* out, size_t count, int type, int peer, Comm* comm, void* stream) {
  size_t size = count * kSizes[type];
  auto inbox = std::make_shared<Inbox>(comm, "a transfer" + details(size, kInt8));
  inbox->paths = {comm->path("pair" + to_string(comm->received[peer]++), peer, comm->rank)};
  return start("ncclRecv", comm, stream, {}, {out, size}, inbox, concatenate);
}

}  // extern "C"
