// The CUDA back end: one GPU's memory, stream and CUDA graphs. Each operator forwards to its function in ops.h.

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "base/error.h"
#include "kernels/backend.h"
#include "kernels/cuda/common/chains.h"
#include "kernels/cuda/common/handles.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/packed_upload.h"
#include "kernels/cuda/peer_sum.h"
#include "kernels/cuda/stream_uploads.h"
#include "kernels/cuda/transfers.h"
#include "kernels/launch_times.h"
#include "kernels/scratch/workspace.h"

namespace volley {
namespace {

using cuda::check;

// Captures what is queued while it lives. `chains` may be null.
class Capture {
 public:
  Capture(cuda::Queue& queue, cuda::Chains* chains) : queue_(queue), stream_(queue.stream) {
    // Thread-local mode, because NCCL's threads make CUDA calls of their own during the capture.
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "starting a graph");
    queue.chains = chains;
    if (chains != nullptr) chains->begin();
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() {
    queue_.chains = nullptr;
    cudaGraph_t abandoned = nullptr;
    if (stream_ != nullptr && cudaStreamEndCapture(stream_, &abandoned) == cudaSuccess) cudaGraphDestroy(abandoned);
  }

  cuda::Graph finish() {
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph), "finishing a graph");
    return cuda::Graph(graph);
  }

 private:
  cuda::Queue& queue_;
  cudaStream_t stream_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, Seconds timeout)
      : device_(cuda::open_device(device)),
        timeout_(timeout),
        stream_(cuda::make_stream()),
        second_stream_(cuda::make_urgent_stream()),
        transfers_(stream_.get(), timeout),
        queue_{stream_.get(), device_.architecture, nullptr, &log_} {
    // The host's own deadline must pass first, as it can name the cause.
    if (!device_.architecture.dependent_launch())
      chains_ = std::make_unique<cuda::Chains>(stream_.get(), device_.architecture.multiprocessors, 2 * timeout);
  }

  DeviceMemory allocate(size_t bytes) override {
    select();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
      throw DoesNotFit("GPU {} ({}) has {} free, and {} are needed", device_.index, device_.name,
                       format_bytes(free_gpu_bytes(device_.index)), format_bytes(bytes));
    }
    check(status, "allocating device memory");
    return {static_cast<std::byte*>(memory), bytes, [](std::byte* data) { cudaFree(data); }};
  }

  DeviceMemory map_host(std::span<std::byte> memory) override {
    select();
    if (cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped) != cudaSuccess) {
      cudaGetLastError();
      return {};
    }
    void* address = nullptr;
    check(cudaHostGetDevicePointer(&address, memory.data(), 0), "mapping host memory");
    return {static_cast<std::byte*>(address), memory.size(),
            [host = memory.data()](std::byte* /*data*/) { cudaHostUnregister(host); }};
  }

  std::unique_ptr<UploadQueue> make_upload_queue() override {
    return cuda::make_stream_uploads(queue().stream, timeout_);
  }

  void use_workspace(std::span<std::byte> workspace) override {
    scratch_ = Carver(workspace);
    const std::span<int> tickets = scratch_.take<int>(kTickets);
    zero_bytes(std::as_writable_bytes(tickets));
    queue_.tickets = tickets.data();
  }

  void upload_bytes(std::span<const std::byte> source, std::byte* target) override {
    select();
    transfers_.upload(source, target);
  }
  void upload_together(std::span<const Upload> uploads) override { cuda::upload_packed(queue(), transfers_, uploads); }
  void download_bytes(const std::byte* source, std::span<std::byte> target) override {
    select();
    transfers_.download(source, target);
  }
  void copy_bytes(std::span<const std::byte> source, std::byte* target) override {
    check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDefault, queue().stream), "a copy");
  }
  void zero_bytes(std::span<std::byte> target) override {
    check(cudaMemsetAsync(target.data(), 0, target.size(), queue().stream), "clearing memory");
  }
  void read_through(std::span<const std::byte> memory) override { cuda::read_through(queue(), memory); }
  void wait() override { transfers_.wait(); }

  std::function<void()> run_beside(std::span<std::byte> workspace, const std::function<void()>& work) override {
    const auto mark = [this] {
      const std::shared_ptr<CUevent_st> event = cuda::make_event();
      check(cudaEventRecord(event.get(), queue().stream), "recording an event");
      return [this, event] { check(cudaStreamWaitEvent(queue().stream, event.get()), "ordering two queues"); };
    };
    const auto await_first_queue = mark();
    queue_.stream = second_stream_.get();
    const Carver scratch = std::exchange(scratch_, Carver(workspace));
    await_first_queue();
    work();
    auto await_second_queue = mark();
    queue_.stream = stream_.get();
    scratch_ = scratch;
    return await_second_queue;
  }

  void when_reached(const std::function<void()>& note) override {
    using Note = std::function<void()>;
    const auto call = [](void* held) { (*std::unique_ptr<Note>(static_cast<Note*>(held)))(); };
    check(cudaLaunchHostFunc(queue().stream, call, std::make_unique<Note>(note).release()), "queueing a call");
  }

  Graph capture(std::function<void()> work) override {
    cuda::LaunchLog captured;
    const std::shared_ptr<CUgraphExec_st> executable = make_graph(work, captured);
    const auto replay = [this, executable, captured] {
      check(cudaGraphLaunch(executable.get(), queue().stream), "launching a graph");
      log_.kernels.insert(captured.kernels.begin(), captured.kernels.end());
    };
    return {replay, captured.launches};
  }

  std::vector<LaunchTime> time_launches(const std::function<void()>& work) override {
    // Work this long has long kernels, which hardly overlap, and running it again and again would take minutes.
    constexpr double kLongSeconds = 0.03;
    cuda::LaunchLog all{.limit = std::numeric_limits<int>::max()};
    if (time_graph(make_graph(work, all).get()) > kLongSeconds) return time_between_events(work);
    return sample_launch_times(all.order, [&](int count) {
      cuda::LaunchLog part{.limit = count};
      return time_graph(make_graph(work, part).get());
    });
  }

  std::vector<std::string> kernels_run() const override { return {log_.kernels.begin(), log_.kernels.end()}; }
  void forget_kernels_run() override { log_ = {}; }
  std::string name() const override { return device_.name; }
  CUstream_st* cuda_stream() const override { return queue_.stream; }

  void embed(const Batch& batch, const Embedding& embedding, Rows<float> residual) override {
    cuda::embed(queue(), batch, embedding, residual);
  }
  void linear(Rows<const float> x, std::span<const Gemm> gemms) override { cuda::linear(queue(), x, gemms, scratch_); }
  void feed_forward(Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out) override {
    cuda::feed_forward(queue(), x, weights, out, scratch_);
  }
  void write_residual(const ResidualWrite& write, Rows<float> residual) override {
    cuda::write_residual(queue(), write, residual);
  }
  void read_residual(const ResidualRead& op) override { cuda::read_residual(queue(), op, scratch_); }
  void inject_ngrams(const Batch& batch, const NgramInjection& op) override {
    cuda::inject_ngrams(queue(), batch, op, scratch_);
  }
  void delta_net(const Batch& batch, const DeltaNet& op) override { cuda::delta_net(queue(), batch, op, scratch_); }
  void replay_delta_net(const DeltaNetReplay& op) override { cuda::replay_delta_net(queue(), op); }
  void attend(const Batch& batch, const Attention& op) override { cuda::attend(queue(), batch, op, scratch_); }
  void fused_moe(const Moe& op) override { cuda::fused_moe(queue(), op, scratch_); }
  void add_experts(const Moe& op) override { cuda::add_experts(queue(), op, scratch_); }
  void awq_m1(const AwqM1& op) override { cuda::awq_m1(queue(), op); }
  void keep_history(const Batch& batch, Rows<const float> values, const History& history) override {
    cuda::keep_history(queue(), batch, values, history);
  }
  void gather_rows(Rows<const float> in, std::span<const int32_t> indices, Rows<float> out) override {
    cuda::gather_rows(queue(), in, indices, out);
  }
  void sample(const Sampling& op) override { cuda::sample(queue(), op, scratch_); }

  void pack_wire(Rows<const float> rows, Rows<Half> wire) override { cuda::pack_wire(queue(), rows, wire); }
  void unpack_wire(Rows<Half> wire, Rows<float> rows) override { cuda::unpack_wire(queue(), wire, rows); }
  void add_wire(const WireSum& op) override { cuda::add_wire(queue(), op); }

  void norm_draft_inputs(const DraftNorms& op) override { cuda::norm_draft_inputs(queue(), op); }
  void start_drafts(const DraftStart& op) override { cuda::start_drafts(queue(), op); }
  void advance_drafts(const DraftChains& pass, std::span<const Sample> guesses) override {
    cuda::advance_drafts(queue(), pass, guesses);
  }
  void spread_logits(const LogitSpread& op) override { cuda::spread_logits(queue(), op); }

  void prepare_patches(const PatchInputs& op) override { cuda::prepare_patches(queue(), op); }
  void layer_norm(const LayerNorm& op) override { cuda::layer_norm(queue(), op); }
  void add_bias(Rows<float> x, std::span<const float> bias, Activation activation) override {
    cuda::add_bias(queue(), x, bias, activation);
  }
  void store_patch_heads(const PatchProjection& op) override { cuda::store_patch_heads(queue(), op); }
  void attend_patches(const PatchAttention& op) override { cuda::attend_patches(queue(), op); }

  void admit_experts(const ExpertPool& pool, Range slots) override { cuda::admit_experts(queue(), pool, slots); }

  void generate(const Matrix& matrix, uint64_t key, float deviation) override {
    cuda::generate(queue(), matrix, key, deviation);
  }
  void generate(const ExpertPool& pool, uint64_t key, ExpertDeviations deviations) override {
    cuda::generate(queue(), pool, key, deviations);
  }

  const cuda::Queue& queue() const {
    select();
    return queue_;
  }

 private:
  cuda::GraphExec make_graph(const std::function<void()>& work, cuda::LaunchLog& log) {
    std::swap(log_, log);
    select();
    Capture scope(queue_, chains_.get());
    work();
    const cuda::Graph graph = scope.finish();
    std::swap(log_, log);

    cudaGraphExec_t handle = nullptr;
    check(cudaGraphInstantiate(&handle, graph.get()), "instantiating a graph");
    cuda::GraphExec executable(handle);
    // Uploading now keeps the graph's first launch from allocating device memory.
    check(cudaGraphUpload(handle, queue_.stream), "uploading a graph");
    return executable;
  }

  // The median of some runs, in seconds. A short graph gets more of them.
  double time_graph(cudaGraphExec_t graph) {
    constexpr size_t kFewestRuns = 3;
    constexpr double kEnoughSeconds = 0.01;
    std::vector<double> times;
    double spent = 0;
    wait();
    while (times.size() < kFewestRuns || spent < kEnoughSeconds) {
      const auto start = std::chrono::steady_clock::now();
      check(cudaGraphLaunch(graph, queue_.stream), "launching a graph");
      wait();
      times.push_back(Seconds(std::chrono::steady_clock::now() - start).count());
      spent += times.back();
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  std::vector<LaunchTime> time_between_events(const std::function<void()>& work) {
    std::vector<cuda::Event> events;
    const auto mark = [&] {
      cudaEvent_t event = events.emplace_back(cuda::make_timing_event()).get();
      check(cudaEventRecordWithFlags(event, queue_.stream, cudaEventRecordExternal), "recording an event");
    };
    cuda::LaunchLog log{.limit = std::numeric_limits<int>::max(), .after_each = mark};
    time_graph(make_graph([&] { mark(), work(); }, log).get());
    std::vector<LaunchTime> times;
    for (const std::string_view kernel : log.order) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events[times.size()].get(), events[times.size() + 1].get()), "timing");
      times.push_back({std::string(kernel), 1e-3 * milliseconds});
    }
    return times;
  }

  // The current device belongs to the calling thread, and a loader's threads have not chosen one.
  void select() const { check(cudaSetDevice(device_.index), "selecting a GPU"); }

  cuda::OpenDevice device_;
  Seconds timeout_;
  cuda::Stream stream_;
  cuda::Stream second_stream_;
  cuda::Transfers transfers_;
  std::unique_ptr<cuda::Chains> chains_;  // before Hopper
  cuda::LaunchLog log_;
  cuda::Queue queue_;
  Carver scratch_{std::span<std::byte>()};
};

}  // namespace

const cuda::Queue& cuda::queue_of(const Backend& backend) { return dynamic_cast<const CudaBackend&>(backend).queue(); }

std::unique_ptr<Backend> make_cuda_backend(int device, Seconds timeout) {
  return std::make_unique<CudaBackend>(device, timeout);
}

}  // namespace volley
