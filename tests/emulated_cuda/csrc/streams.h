// Streams and events. Every stream is non-blocking, as torch's are.
#pragma once
#include "clocks.h"

namespace {

// The device is slow: it is taken to be done after a while, or once the host spins on it.
cudaError_t poll(const Clock& clock, double since, int& polls) {
  Lock lock(S.mutex);
  if (covers(S.host, clock)) return cudaSuccess;
  bool is_due = now() - since > setting("EMU_LAG_SECONDS", 3) || ++polls > kPollsOfASpin;
  return is_due && host_reaches(lock, clock, false) ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

extern "C" {

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaStreamCreateWithPriority(Stream** out, unsigned, int priority) {
  need_context();
  *out = new Stream{device, priority};
  return 0;
}

int cudaStreamCreateWithFlags(Stream** out, unsigned) {
  return cudaStreamCreateWithPriority(out, 0, 0);
}

int cudaStreamCreate(Stream** out) { return cudaStreamCreateWithPriority(out, 0, 0); }
SUCCEEDS(cudaStreamDestroy)

int cudaStreamGetPriority(void* stream, int* priority) {
  Lock lock(S.mutex);
  *priority = stream_of(stream).priority;
  return 0;
}

int cudaStreamIsCapturing(void*, int* status) { return *status = 0; }

int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0; }

int cudaEventCreateWithFlags(Event** out, unsigned) {
  need_context();
  emu::count("events_made");
  *out = new Event;
  return 0;
}

int cudaEventCreate(Event** out) { return cudaEventCreateWithFlags(out, 0); }

int cudaEventDestroy(Event* event) {
  delete event;
  return 0;
}

int cudaEventRecord(Event* event, void* stream) {
  Lock lock(S.mutex);
  emu::count("event_records");
  *event = {stream_of(stream).clock, now()};
  return 0;
}

int cudaEventRecordWithFlags(Event* event, void* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

int cudaStreamWaitEvent(void* stream, Event* event, unsigned) {
  Lock lock(S.mutex);
  emu::count("stream_waits");
  join(stream_of(stream).clock, event->clock);
  return 0;
}

int cudaEventSynchronize(Event* event) {
  Lock lock(S.mutex);
  need_context();
  host_waits(lock, "cudaEventSynchronize", event->clock);
  return 0;
}

int cudaStreamSynchronize(void* stream) {
  Lock lock(S.mutex);
  thread_local long copies_at_last_sync =
      -1;  // the wait after a copy that has blocked is not another
  long copies = S.counters["pageable_copies"];
  bool follows_copy = std::exchange(copies_at_last_sync, copies) != copies &&
                      covers(S.host, stream_of(stream).clock);
  if (!follows_copy) host_waits(lock, "cudaStreamSynchronize", stream_of(stream).clock);
  need_context();
  return 0;
}

int cudaDeviceSynchronize() {
  Lock lock(S.mutex);
  need_context();
  emu::count("device_syncs");
  host_waits_for_device(lock, "cudaDeviceSynchronize");
  return 0;
}

cudaError_t cudaEventQuery(Event* event) { return poll(event->clock, event->time, event->polls); }

cudaError_t cudaStreamQuery(void* stream) {
  thread_local int polls = 0;
  Lock lock(S.mutex);
  cudaError_t answer = poll(stream_of(stream).clock, now(), polls);
  if (answer == cudaSuccess) polls = 0;
  return answer;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event* start, Event* stop) {
  if (cudaEventQuery(start) || cudaEventQuery(stop)) return fail(cudaErrorNotReady);
  *milliseconds = 1e3 * (stop->time - start->time);
  return cudaSuccess;
}

}  // extern "C"
