// The handle of a simccl collective. As with NCCL's, waiting orders a stream and not the host.
#pragma once
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime.h"
#include "tensors.h"

namespace sim {

class StreamWork : public c10d::Work {
 public:
  // `stash` is kept allocated until the wait. `deliver` finishes a transfer that is still open.
  StreamWork(StreamId stream, std::vector<Tensor> stash, std::function<void()> deliver = nullptr)
      : stream_(stream),
        end_(timeline.mark(stream)),
        stash_(std::move(stash)),
        deliver_(std::move(deliver)) {}

  ~StreamWork() override {
    // NCCL's watchdog holds the tensors of an abandoned collective until it has finished.
    for (const auto& tensor : stash_)
      device_allocator.recordStream(tensor.storage().data_ptr(), to_stream(stream_));
    // gloo drops a transfer whose handle is destroyed, which would hang the peer.
    if (deliver_) immortal<std::function<void()>>() = std::move(deliver_);
  }

  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    if (deliver_) std::exchange(deliver_, nullptr)();
    timeline.wait(current_stream, end_);
    stash_.clear();
    return true;
  }
  void synchronize() override { wait(); }
  void blockCurrentStream() override { wait(); }

  bool isCompleted() override {
    if (!timeline.poll(end_)) return false;
    if (deliver_) std::exchange(deliver_, nullptr)();
    return true;
  }
  bool isSuccess() const override { return true; }

  // A future cannot carry our streams, so asking for one counts as the wait.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    std::vector<Tensor> outputs;
    for (const auto& output : outputs_)
      if (auto impl = output.lock()) outputs.emplace_back(std::move(impl));
    wait();
    future->markCompleted(outputs);
    return future;
  }

  void set_outputs(const std::vector<Tensor>& outputs) {
    for (const auto& output : outputs) outputs_.emplace_back(output.getIntrusivePtr());
  }

 private:
  StreamId stream_;
  Marker end_;
  std::vector<Tensor> stash_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> outputs_;
  std::function<void()> deliver_;
};

// The collectives between a group's _start_coalescing and _end_coalescing: one launch, one handle.
struct BatchWork : c10d::Work {
  std::vector<c10::intrusive_ptr<c10d::Work>> parts;

  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    for (const auto& part : parts) part->wait();
    return true;
  }
  bool isCompleted() override {
    bool completed = true;
    for (const auto& part : parts) completed &= part->isCompleted();
    return completed;
  }
};
thread_local c10::intrusive_ptr<BatchWork> open_batch;

void start_coalescing() { open_batch = c10::make_intrusive<BatchWork>(); }

c10::intrusive_ptr<c10d::Work> end_coalescing() { return std::exchange(open_batch, {}); }

}  // namespace sim
