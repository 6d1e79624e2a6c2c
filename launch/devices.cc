#include "launch/devices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"
#include "launch/console.h"
#include "launch/fields.h"
#include "launch/host.h"
#include "parallel/links.h"

namespace volley {
namespace {

// What a rank leaves free outside its arena. On a GPU: recorded graphs, and NCCL's buffers if there are other ranks.
constexpr size_t kGpuReserve = 384 * kMiB;
constexpr size_t kNcclReserve = 640 * kMiB;
// In RAM: staging, the tokenizer and messages.
constexpr size_t kHostReserve = 256 * kMiB;
// About the least that a process's CUDA context takes, for estimates made without one.
constexpr size_t kGpuContext = 256 * kMiB;

size_t reserve_of(const Options& options, int ranks) {
  if (options.device == DeviceKind::kCpu) return kHostReserve;
  return kGpuReserve + (ranks > 1 ? kNcclReserve : 0);
}

size_t capacity_of(const Options& options, int rank, size_t share, size_t reserve) {
  const size_t capacity = share - std::min(share, reserve);
  const std::vector<size_t>& caps = options.device_memory;
  return caps.empty() ? capacity : std::min(capacity, caps[caps.size() == 1 ? 0 : rank]);
}

std::vector<GpuInfo> required_gpus() {
  GpuSurvey survey = survey_gpus();
  if (survey.gpus.empty()) throw BadInput("--device cuda needs a GPU: {}", survey.why_none);
  return std::move(survey.gpus);
}

// GPUs count as empty: measuring one would leave this process's context on it for the whole job.
std::vector<RankDevice> estimate_devices(const Options& options, int ranks, size_t reserve) {
  std::vector<RankDevice> devices;
  if (options.device == DeviceKind::kCpu) {
    const size_t share = available_ram() / ranks;
    for (int rank = 0; rank < ranks; ++rank) {
      devices.push_back({host_name(), "CPU", capacity_of(options, rank, share, reserve)});
    }
    return devices;
  }
  const std::vector<GpuInfo> gpus = required_gpus();
  const int count = static_cast<int>(gpus.size());
  for (int rank = 0; rank < ranks; ++rank) {
    const GpuInfo& gpu = gpus[rank % count];
    const int sharers = ceil_div(ranks - rank % count, count);
    devices.push_back(
        {host_name(), gpu.name, capacity_of(options, rank, gpu.total_bytes / sharers, reserve + kGpuContext)});
  }
  return devices;
}

int least_ranks(const Settings& settings) { return settings.tp.value_or(1) * settings.pp.value_or(1); }

// How many ranks of this host, this one included, name the same thing. It also waits for all ranks.
int count_sharers(World& world, const std::string& thing) {
  const Message own = to_message(pack_fields({host_name(), thing}));
  return static_cast<int>(std::ranges::count(world.all_gather(own), own));
}

// A launcher may already have bound each rank to cores of its own.
int share_of_cores(World& world) {
  const std::vector<int> cores = allowed_cores();
  int share = static_cast<int>(cores.size()) / count_sharers(world, fmt::to_string(fmt::join(cores, ",")));
  if (const std::optional<int> quota = core_quota()) share = std::min(share, *quota / world.local_size());
  return std::max(share, 1);
}

std::vector<RankDevice> gather_devices(World& world, const RankDevice& own) {
  std::vector<RankDevice> devices;
  const std::string packed = pack_fields({own.host, own.name, std::to_string(own.capacity_bytes)});
  for (const Message& message : world.all_gather(to_message(packed))) {
    const std::vector<std::string> fields = unpack_fields(to_text(message), 3);
    devices.push_back({fields[0], fields[1], std::stoull(fields[2])});
  }
  return devices;
}

}  // namespace

DeviceKind choose_device(const Options& options) {
  if (options.device == DeviceKind::kCpu) return DeviceKind::kCpu;
  if (options.device == DeviceKind::kCuda) {
    required_gpus();
    return DeviceKind::kCuda;
  }
  const GpuSurvey survey = survey_gpus();
  if (!survey.gpus.empty()) return DeviceKind::kCuda;
  notice("running on the CPU: " + survey.why_none);
  return DeviceKind::kCpu;
}

void check_rank_count(const Options& options, int ranks) {
  const Settings& settings = options.settings;
  const int least = least_ranks(settings);
  if (settings.tp && settings.pp && ranks != least) {
    throw BadInput("--tp {} --pp {} needs {} ranks, but the job has {}", *settings.tp, *settings.pp, least, ranks);
  }
  if (ranks % least != 0) {
    throw BadInput("--{} {} needs a multiple of {} ranks, but the job has {}", settings.tp ? "tp" : "pp", least, least,
                   ranks);
  }
  const auto caps = std::ssize(options.device_memory);
  if (caps > 1 && caps != ranks)
    throw BadInput("--device-memory gives {} sizes, but the job has {} ranks", caps, ranks);
}

int choose_local_ranks(const ModelSpec& model, const Options& options) {
  const Settings& settings = options.settings;
  int ranks = least_ranks(settings);
  const int caps = static_cast<int>(options.device_memory.size());
  const int gpus = options.device == DeviceKind::kCuda ? static_cast<int>(required_gpus().size()) : 0;
  const bool open_choice = !settings.tp || !settings.pp;
  if (open_choice && caps > 1 && caps % ranks == 0) {
    ranks = caps;
  } else if (open_choice && caps <= 1 && gpus > ranks) {
    // One rank needs no room for NCCL, so it gets a try of its own.
    for (const int assumed : {ranks, gpus}) {
      ranks = choose_rank_count(model, settings, estimate_devices(options, gpus, reserve_of(options, assumed)));
      if (ranks == 1) break;
    }
  }
  check_rank_count(options, ranks);
  make_plan(model, settings, estimate_devices(options, ranks, reserve_of(options, ranks)));
  return ranks;
}

OwnDevice open_device(World& world, const Options& options) {
  OwnDevice device{.threads = options.threads.value_or(share_of_cores(world))};
  size_t share = 0;
  if (options.device == DeviceKind::kCuda) {
    const int gpu = world.local_rank() % static_cast<int>(required_gpus().size());
    device.backend = make_cuda_backend(gpu, options.timeout);
    // Counting first means that every sharer has its context and kernels before any measures what is left.
    const int sharers = count_sharers(world, current_gpu_address());
    share = free_gpu_bytes(gpu) / sharers;
  } else {
    device.backend = make_cpu_backend(device.threads);
    share = available_ram() / world.local_size();
  }
  const size_t capacity = capacity_of(options, world.rank(), share, reserve_of(options, world.size()));
  device.of_all_ranks = gather_devices(world, {host_name(), device.backend->name(), capacity});
  return device;
}

}  // namespace volley
