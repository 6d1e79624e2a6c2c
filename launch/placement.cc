#include "launch/placement.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>

#include "base/error.h"
#include "launch/child.h"
#include "launch/descriptors.h"
#include "launch/detection.h"
#include "launch/mpirun.h"
#include "parallel/watchdog.h"
#include "planner/plan_file.h"

namespace volley {
namespace {

// For ssh, and for a driver that is not kept loaded.
constexpr Seconds kProbeTime{30};

// One rank on the processor for each GPU that the file lists.
void use_processors(const Options& options, std::vector<RankDevice>& devices) {
  const Catalogue catalogue = read_catalogue(options);
  const RankDevice here = describe_cpu(catalogue, 1);
  for (RankDevice& device : devices) {
    const size_t ram = device.host_spec.ram_bytes.value_or(here.free_bytes);
    device.name = here.name;
    device.spec = here.spec;
    device.free_bytes = ram / std::ranges::count(devices, device.host, &RankDevice::host);
    device.own_reserve = here.own_reserve;
    device.link_reserve = here.link_reserve;
    device.nvlink_peers = 0;
  }
}

Hardware in_order_of_plan(const Options& options, const std::string& file, const Hardware& cluster) {
  Hardware chosen{.choice = DeviceChoice::kAllInOrder};
  for (const SavedRank& rank : parse_plan_file(options.plan_text, file).ranks) {
    const auto found = std::ranges::find_if(cluster.devices, [&](const RankDevice& device) {
      return device.host == rank.host && device.index == rank.gpu;
    });
    if (found == cluster.devices.end()) {
      throw BadInput("{} has a rank on GPU {} of {}, which the cluster lacks", file, rank.gpu, rank.host);
    }
    chosen.devices.push_back(*found);
  }
  return chosen;
}

RankPlacement placement_of(const Plan& plan, Options options) {
  RankPlacement placement{std::move(options)};
  Options& chosen = placement.options;
  const bool capped = !std::exchange(chosen.device_memory, {}).empty();
  chosen.gpu_order.clear();
  for (const RankPlan& rank : plan.ranks) {
    placement.devices.push_back(rank.device);
    chosen.gpu_order.push_back(rank.device.index);
    if (capped) chosen.device_memory.push_back(rank.device.limit_bytes);
  }
  return placement;
}

struct Probe {
  Probe(const Options& options, const RankDevice& tried)
      : device(tried),
        log(opened(memfd_create("volley-probe", MFD_CLOEXEC), "a file for the words of a probe")),
        child(command(options), {.output = log.get()}) {}

  std::vector<std::string> command(const Options& options) const {
    const std::vector<std::string> own{own_program(), kProbeFlag, device.spec.gpu() ? "cuda" : "cpu",
                                       std::to_string(device.index)};
    return options.plan.cluster ? mpirun_on_hosts({device.host}, {}, own) : own;
  }

  RankDevice device;
  Descriptor log;
  Child child;
};

}  // namespace

void try_device(const std::string& kind, const std::string& index) {
  if (kind == "cuda") free_gpu_bytes(std::stoi(index));
}

Hardware server_hardware(const Options& options) {
  if (!options.plan.cluster) return local_hardware(options, false);
  Hardware hardware = named_hardware(options);
  if (options.device == DeviceKind::kCpu) use_processors(options, hardware.devices);
  return hardware;
}

RankPlacement place_on_all(const ModelSpec& model, const Options& options, const Hardware& hardware) {
  const bool fixed = options.plan.cluster && options.plan_file;
  return placement_of(
      plan_for_job(model, options, fixed ? in_order_of_plan(options, *options.plan_file, hardware) : hardware),
      options);
}

RankPlacement place_on_rest(const ModelSpec& model, const Options& options, const std::vector<RankDevice>& rest) {
  if (rest.empty()) throw Failure("no device is left");
  Options free = options;
  free.plan_file.reset();
  free.settings.pp.reset();
  if (free.settings.tp > std::ssize(rest) || !search_plan(model, free.settings, rest, DeviceChoice::kBest).fits()) {
    free.settings.tp.reset();
  }
  return placement_of(plan_for_job(model, free, {rest, DeviceChoice::kBest}), free);
}

std::vector<Absence> find_absent(const Options& options, const std::vector<RankDevice>& devices,
                                 const std::function<bool()>& cancelled) {
  std::list<Probe> probes;
  for (const RankDevice& device : devices) {
    const auto tries_it = [&](const Probe& probe) { return same_device(probe.device, device); };
    if (std::ranges::none_of(probes, tries_it)) probes.emplace_back(options, device);
  }
  const auto ended = [](Probe& probe) { return probe.child.status().has_value(); };
  holds_within([&] { return cancelled() || std::ranges::all_of(probes, ended); }, kProbeTime);
  std::vector<Absence> absent;
  for (Probe& probe : probes) {
    if (probe.child.status() == 0) continue;
    const std::string how =
        ended(probe) ? "cannot be used" : fmt::format("gave no answer in {:g} s", kProbeTime.count());
    absent.push_back({probe.device, device_label(probe.device) + " " + how + words_in(probe.log)});
    probe.child.ask_to_end();
  }
  return absent;
}

bool same_device(const RankDevice& one, const RankDevice& other) {
  return one.host == other.host && (!one.spec.gpu() || one.index == other.index);
}

std::string device_label(const RankDevice& device) {
  return device.spec.gpu() ? fmt::format("GPU {} of {}", device.index, device.host) : device.host;
}

}  // namespace volley
