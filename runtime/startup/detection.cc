#include "runtime/startup/detection.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "base/typed_names.h"
#include "kernels/gpu_facts.h"
#include "runtime/startup/host.h"

namespace volley {
namespace {

DeviceSpec unlisted_gpu(const Catalogue& catalogue, const GpuInfo& gpu, const GpuFacts& facts) {
  // The driver keeps stacks for every thread that a multiprocessor can hold.
  constexpr size_t kContextBase = 64 * kMiB;
  constexpr size_t kContextPerMultiprocessor = 3 * kMiB;
  const double cycles = facts.clock * facts.multiprocessors;
  const int newest_pcie = gpu.compute_capability >= 90 ? 5 : gpu.compute_capability >= 80 ? 4 : 3;
  DeviceSpec spec{.name = fold_case(gpu.name),
                  .reported_as = gpu.name,
                  .compute_capability = gpu.compute_capability,
                  .memory_bytes = gpu.total_bytes,
                  .context_bytes = kContextBase + kContextPerMultiprocessor * facts.multiprocessors,
                  .bandwidth = facts.bandwidth,
                  .tensor_flops = 1024 * cycles,
                  .fp32_flops = (gpu.compute_capability <= 80 ? 128 : 256) * cycles,
                  .pcie = pcie_generation(facts.pci_address).value_or(newest_pcie),
                  .nvlink = facts.nvlink_peers != 0,
                  .constants = catalogue.borrowed_constants(gpu.compute_capability)};
  std::ranges::replace(spec.name, ' ', '-');
  return spec;
}

}  // namespace

Catalogue read_catalogue(std::span<const TextFile> device_files) {
  Catalogue catalogue;
  for (const TextFile& file : device_files) catalogue.add(file.text, file.name);
  return catalogue;
}

RankDevice describe_gpu(const Catalogue& catalogue, const GpuInfo& gpu, int index) {
  const GpuFacts facts = gpu_facts(index);
  const DeviceSpec* listed = catalogue.reported(gpu.name, gpu.total_bytes);
  RankDevice device = idle_gpu(listed != nullptr ? *listed : unlisted_gpu(catalogue, gpu, facts), host_name(), index);
  device.name = gpu.name;
  device.spec.multiprocessors = facts.multiprocessors;
  device.free_bytes = gpu.total_bytes;
  device.nvlink_peers = facts.nvlink_peers;
  device.host_spec = catalogue.host();
  device.host_spec.ram_bytes = available_ram();
  device.host_spec.pcie = pcie_generation(facts.pci_address).value_or(device.spec.pcie);
  return device;
}

void measure_gpu(RankDevice& device, int sharers) {
  set_measured_memory(device, free_gpu_bytes(device.index) / sharers);
}

void set_measured_memory(RankDevice& device, size_t free_bytes) {
  device.free_bytes = free_bytes;
  device.own_reserve = kGraphReserve;
}

RankDevice describe_cpu(const Catalogue& catalogue, int sharers) {
  const size_t ram = available_ram();
  return {.host = host_name(),
          .name = "CPU",
          .free_bytes = ram / sharers,
          .own_reserve = kStagingReserve,
          .spec = catalogue.named("cpu"),
          .host_spec = {.ram_bytes = ram}};
}

std::optional<int> pcie_generation(const std::string& address, const std::filesystem::path& root) {
  // The link's present speed would not do: an idle card lowers it.
  constexpr double kGeneration3 = 8 * 16;
  const std::filesystem::path card = root / "sys/bus/pci/devices" / address;
  std::optional<int> generation;
  for (const std::filesystem::path& end : {card, card / ".."}) {
    double transfers = 0;
    int lanes = 0;
    std::ifstream(end / "max_link_speed") >> transfers;
    std::ifstream(card / "current_link_width") >> lanes;
    if (transfers <= 0 || lanes <= 0) continue;
    const int own = 3 + static_cast<int>(std::lround(std::log2(transfers * lanes / kGeneration3)));
    generation = std::min(generation.value_or(own), own);
  }
  return generation;
}

}  // namespace volley
