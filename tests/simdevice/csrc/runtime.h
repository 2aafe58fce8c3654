// The interfaces through which torch reaches the device's streams, events and allocators.
#pragma once
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace at::native {
// Despite its name, this reallocates with the storage's own allocator.
TORCH_API void resize_bytes_cpu(c10::StorageImpl*, size_t);
}  // namespace at::native

namespace sim {

c10::Stream to_stream(StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kDeviceType; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void synchronizeDevice(DeviceIndex) const override {
    pace.sleep_until(pace.all_free_at(), "device sync");
    timeline.finish_everything();
    journal.add("device_sync", "");
  }

  Stream getStream(Device) const override { return to_stream(current_stream); }
  Stream getDefaultStream(Device) const override { return to_stream(0); }
  Stream getNewStream(Device, int) const override { return to_stream(timeline.new_stream()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    return to_stream(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const Stream& stream) const override { return timeline.poll(stream.id()); }
  void synchronizeStream(const Stream& stream) const override {
    timeline.block_host(timeline.mark(stream.id()), "Stream.synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    device_allocator.recordStream(data, stream);
  }

  // An event is a Marker, or null until it is first recorded.
  static Marker& marker(void* event) { return *static_cast<Marker*>(event); }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*event) *event = new Marker;
    marker(*event) = timeline.mark(stream.id());
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Marker*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) timeline.wait(stream.id(), marker(event));
  }
  bool queryEvent(void* event) const override { return !event || timeline.poll(marker(event)); }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    auto recorded = [&] {  // another thread may record it again meanwhile
      Lock lock(mutex);
      return marker(event);
    }();
    timeline.block_host(recorded, "Event.synchronize");
  }
  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    return 1000 * (marker(second).time - marker(first).time);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), size);
  }
};

}  // namespace sim
