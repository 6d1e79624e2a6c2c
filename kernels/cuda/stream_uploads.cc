#include "kernels/cuda/stream_uploads.h"

#include <array>

#include "kernels/cuda/queue.h"
#include "kernels/cuda/transfers.h"

namespace volley::cuda {
namespace {

class StreamUploads final : public UploadQueue {
 public:
  StreamUploads(cudaStream_t work, Seconds timeout) : work_(work), staged_(streams_[0].get(), timeout) {}

  void release(int lane) override { check(cudaEventRecord(lanes_[lane].released.get(), work_), "recording an event"); }

  void start(int lane, std::span<const Upload> uploads) override {
    for (const Stream& stream : streams_) {
      check(cudaStreamWaitEvent(stream.get(), lanes_[lane].released.get()), "ordering uploads");
    }
    for (size_t index = 0; const auto& [source, target, mapped] : uploads) {
      if (mapped) {
        cudaStream_t stream = streams_[index++ % kStreams].get();
        check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyHostToDevice, stream), "an upload");
      } else {
        staged_.upload(source, target);
      }
    }
    for (size_t index = 0; index < kStreams; ++index) {
      check(cudaEventRecord(lanes_[lane].filled[index].get(), streams_[index].get()), "recording an event");
    }
  }

  void await(int lane) override {
    for (const Event& filled : lanes_[lane].filled) check(cudaStreamWaitEvent(work_, filled.get()), "ordering uploads");
  }

 private:
  // One fills the gap between two copies of the other.
  static constexpr size_t kStreams = 2;

  struct Lane {
    Event released = make_event();
    std::array<Event, kStreams> filled{make_event(), make_event()};
  };

  cudaStream_t work_;
  std::array<Stream, kStreams> streams_{make_stream(), make_stream()};
  Transfers staged_;
  std::array<Lane, kLanes> lanes_;
};

}  // namespace

std::unique_ptr<UploadQueue> make_stream_uploads(cudaStream_t work, Seconds timeout) {
  return std::make_unique<StreamUploads>(work, timeout);
}

}  // namespace volley::cuda
