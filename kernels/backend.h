#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/deadline.h"
#include "kernels/operators.h"
#include "kernels/upload_queue.h"

struct CUstream_st;

namespace volley {

// An owned block of a back end's memory, aligned for a Carver. Its first contents are unspecified.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(std::byte* data, size_t size, std::function<void(std::byte*)> release)
      : data_(data, std::move(release)), size_(size) {}

  std::span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  std::unique_ptr<std::byte, std::function<void(std::byte*)>> data_;
  size_t size_ = 0;
};

// A CUDA graph: work that is captured once and replayed on new contents of the same buffers. On the CPU, a replay calls
// the work again.
struct Graph {
  std::function<void()> replay;
  int launches = 0;  // GPU kernels in it
};

struct LaunchTime {
  std::string kernel;
  double seconds = 0;  // what this launch adds to the total; launches overlap, so it has no time of its own
};

// A device's memory and its ordered queue of work. For one thread at a time.
class Backend : public Operators {
 public:
  // Throws DoesNotFit if the device has too little free memory.
  virtual DeviceMemory allocate(size_t bytes) = 0;
  // Pins whole pages of host memory, and gives their address on the device. Empty if the driver refuses.
  virtual DeviceMemory map_host(std::span<std::byte> memory) = 0;
  // The queue must not outlive the back end.
  virtual std::unique_ptr<UploadQueue> make_upload_queue() = 0;
  // Gives the operators their scratch memory: at least what kernels/scratch/workspace.h states for each one in use.
  virtual void use_workspace(std::span<std::byte> workspace) = 0;

  // `source` may be reused on return.
  virtual void upload_bytes(std::span<const std::byte> source, std::byte* target) = 0;
  // The same for several whose targets do not overlap. On a GPU the small ones take one launch together.
  virtual void upload_together(std::span<const Upload> uploads) = 0;
  // Waits for all earlier work.
  virtual void download_bytes(const std::byte* source, std::span<std::byte> target) = 0;
  virtual void copy_bytes(std::span<const std::byte> source, std::byte* target) = 0;
  virtual void zero_bytes(std::span<std::byte> target) = 0;
  // Reads every byte as fast as the device can, to measure its bandwidth.
  virtual void read_through(std::span<const std::byte> memory) = 0;
  // Blocks until all earlier work is done. Throws a Failure after the back end's timeout.
  virtual void wait() = 0;

  // Puts what `work` queues on a second queue, where it follows all earlier work and runs beside later work. Its
  // operators take their scratch memory from `workspace`, and cannot be attention or Gated DeltaNet. The function that
  // is returned makes later work wait for it, and must be called before wait(). A CPU just does the work.
  virtual std::function<void()> run_beside(std::span<std::byte> /*workspace*/, const std::function<void()>& work) {
    work();
    return [] {};
  }
  // Calls `note`, on any thread, when the queue gets here. It must not use the back end.
  virtual void when_reached(const std::function<void()>& note) { note(); }

  // Captures the operators and collectives that `work` calls, without running them. `work` must stay callable, since
  // the CPU back ends replay by calling it.
  virtual Graph capture(std::function<void()> work) = 0;
  // Times each kernel of `work`, by running its first launch, then the first two, and so on. That leaves nonsense in
  // its buffers. `work` must use no collectives and must not wait for the host. Empty on the CPU.
  virtual std::vector<LaunchTime> time_launches(const std::function<void()>& /*work*/) { return {}; }

  // The names of the kernels that have run, sorted, each once. Those of a graph count when it is replayed.
  virtual std::vector<std::string> kernels_run() const = 0;
  virtual void forget_kernels_run() = 0;
  // "NVIDIA H100 80GB HBM3", "CPU (AVX2, 8 threads)".
  virtual std::string name() const = 0;
  // For libraries that add work to the queue, which is the second one within run_beside(); null on the host.
  virtual CUstream_st* cuda_stream() const { return nullptr; }

  template <class T>
  void upload(std::span<const T> source, T* target) {
    upload_bytes(std::as_bytes(source), reinterpret_cast<std::byte*>(target));
  }
  template <class T>
  std::vector<std::remove_const_t<T>> download(std::span<T> source) {
    std::vector<std::remove_const_t<T>> values(source.size());
    download_bytes(std::as_bytes(source).data(), std::as_writable_bytes(std::span(values)));
    return values;
  }
};

// Plain scalar code that defines every operator.
std::unique_ptr<Backend> make_reference_backend();

// Vectorised with the best instructions that it finds, or with those named: "avx2". BadInput if there are no such.
std::unique_ptr<Backend> make_cpu_backend(int threads, std::string_view instructions = {});

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  // 70 for a V100
  size_t total_bytes = 0;
};

struct GpuSurvey {
  std::vector<GpuInfo> gpus;
  std::string why_none;  // if there are none: no CUDA in this build, no driver, or no device
};

// Makes no context on any device.
GpuSurvey survey_gpus();

// The GPU's free memory at this moment. It makes a CUDA context on the device.
size_t free_gpu_bytes(int device);

// Makes `device` current on the calling thread and loads every kernel. BadInput if the build has no code for it.
std::unique_ptr<Backend> make_cuda_backend(int device, Seconds timeout = kDefaultTimeout);

}  // namespace volley
