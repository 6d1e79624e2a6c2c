#include "planner/hardware/catalogue.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/typed_names.h"
#include "kernels/architecture.h"
#include "planner/built_in_files.h"
#include "planner/hardware/host_rates.h"

namespace volley {
namespace {

constexpr int kFileVersion = 1;

// The cost model gains and loses terms between versions, and a calibration must outlast that. So an unknown constant is
// an error only if it looks like a typo of one that the table lacks.
void check_constant_names(const TomlValue& table, std::vector<std::string>& ignored) {
  for (const TomlValue& member : table.entries()) {
    if (std::ranges::any_of(kAllCosts, [&](Cost cost) { return info(cost).name == member.key; })) continue;
    std::vector<std::string_view> meant;
    for (const Cost cost : kAllCosts) {
      const std::string_view name = info(cost).name;
      if (table.find(name) == nullptr && is_near_miss(member.key, name)) meant.push_back(name);
    }
    if (!meant.empty()) {
      member.refuse(fmt::format("unknown key '{}'; the nearest is '{}'", member.key, nearest_name(member.key, meant)));
    }
    ignored.push_back(
        fmt::format("{}: the cost model has no constant '{}', so it is ignored", member.place, member.key));
  }
}

// Those that the table lacks keep their value in `constants`.
ByCost read_constants(const TomlValue& table, ByCost constants, std::vector<std::string>& ignored) {
  check_constant_names(table, ignored);
  for (const Cost cost : kAllCosts) {
    if (const TomlValue* value = table.find(info(cost).name)) constants[cost] = value->number(0, 1e9);
  }
  if (constants[Cost::kStep] + constants[Cost::kLaunch] + constants[Cost::kDenseBytes] == 0 ||
      constants[Cost::kPrefillLaunch] + constants[Cost::kPrefillDenseBytes] + constants[Cost::kPrefillDenseFlops] ==
          0) {
    table.refuse("with these constants a step would take no time");
  }
  return constants;
}

// An H100 reads some weights while earlier kernels run, so that they seem free. A slower card cannot hide them.
ByCost no_faster_than_memory(ByCost constants) {
  for (const Cost cost : kAllCosts) {
    if (info(cost).unit == Unit::kBytes) constants[cost] = std::max(constants[cost], 1.0);
  }
  return constants;
}

DeviceSpec read_device(const TomlValue& table) {
  constexpr std::array<std::string_view, 12> kKeys{"name",          "reported_as", "compute_capability",
                                                   "memory",        "context",     "bandwidth_gb_s",
                                                   "tensor_tflops", "fp32_tflops", "pcie",
                                                   "nvlink",        "constants",   "multiprocessors"};
  table.allow_keys(kKeys);
  DeviceSpec device{
      .name = fold_case(table.at("name").text()),
      .compute_capability = static_cast<int>(std::lround(10 * table.at("compute_capability").number(0, 99))),
      .memory_bytes = memory_size(table.at("memory")),
      .context_bytes = memory_size(table.at("context")),
      .bandwidth = 1e9 * table.at("bandwidth_gb_s").number(1e-3, 1e6),
      .tensor_flops = 1e12 * table.at("tensor_tflops").number(1e-3, 1e6),
      .fp32_flops = 1e12 * table.at("fp32_tflops").number(1e-3, 1e6),
      .pcie = table.at("pcie").integer(1, 7)};
  constexpr int kVolta = 70;
  if (device.gpu() && device.compute_capability < kVolta) {
    table.at("compute_capability").refuse("Volley runs on GPUs from Volta on, whose compute_capability is 7.0 or more");
  }
  if (const TomlValue* name = table.find("reported_as")) device.reported_as = name->text();
  if (const TomlValue* nvlink = table.find("nvlink")) device.nvlink = nvlink->boolean();
  if (const TomlValue* count = table.find("multiprocessors")) device.multiprocessors = count->integer(1, 1 << 16);
  return device;
}

}  // namespace

Catalogue::Catalogue() : devices_(1) {
  for (const auto& [name, text] : kBuiltInFiles) {
    if (name.starts_with("devices/")) add(text, fmt::format("configs/{}", name));
    if (name == "constants/before-hopper.toml") {
      const TomlValue table = TomlValue::parse(text, fmt::format("configs/{}", name));
      before_hopper_ = no_faster_than_memory(read_constants(table, starting_constants(), ignored_));
    }
  }
  from_hopper_on_ = no_faster_than_memory(named(kReferenceDevice).constants);
  for (DeviceSpec& device : devices_) {
    if (device.gpu() && !device.measured) device.constants = borrowed_constants(device.compute_capability);
  }
}

ByCost Catalogue::borrowed_constants(int compute_capability) const {
  if (!Architecture{.code = compute_capability}.dependent_launch()) return before_hopper_;
  ByCost constants = from_hopper_on_;
  // Only Hopper has wgmma, so later cards prefill with the kernels of earlier ones.
  for (const Cost cost : kAllCosts) {
    if (for_prefill(cost) && compute_capability != kH100.code) constants[cost] = before_hopper_[cost];
  }
  return constants;
}

void Catalogue::add(std::string_view text, const std::string& file) {
  const TomlValue root = TomlValue::parse(text, file);
  check_file_version(root);
  root.allow_keys(std::array<std::string_view, 3>{"version", "device", "host"});
  if (const TomlValue* host = root.find("host")) {
    host->allow_keys(kHostRateKeys);
    read_host_rates(*host, host_);
    if (root.find("device") == nullptr) return;
  }
  for (const TomlValue& table : root.at("device").list()) {
    DeviceSpec device = read_device(table);
    device.constants = device.gpu() ? borrowed_constants(device.compute_capability) : starting_constants();
    if (const TomlValue* constants = table.find("constants")) {
      device.constants = read_constants(*constants, device.constants, ignored_);
      if (!device.gpu())
        share_among_families(device.constants, [&](Cost cost) { return constants->find(info(cost).name) != nullptr; });
      device.measured = true;
    }
    // A calibration of a known card need not count its multiprocessors again.
    const auto replaced = std::ranges::find(devices_, device.name, &DeviceSpec::name);
    if (device.multiprocessors == 0 && replaced != devices_.end()) device.multiprocessors = replaced->multiprocessors;
    std::erase_if(devices_, [&](const DeviceSpec& known) { return known.name == device.name; });
    devices_.insert(devices_.begin(), device);
  }
}

const DeviceSpec& Catalogue::named(std::string_view name) const {
  std::string wanted = fold_case(name);
  std::ranges::replace(wanted, ' ', '-');
  const auto found = std::ranges::find(devices_, wanted, &DeviceSpec::name);
  if (found != devices_.end()) return *found;
  std::vector<std::string_view> names;
  names.reserve(devices_.size());
  for (const DeviceSpec& device : devices_) names.emplace_back(device.name);
  throw BadInput("unknown device '{}'; the nearest is '{}'. --device-file adds others to these: {}", name,
                 nearest_name(wanted, names), fmt::to_string(fmt::join(names, ", ")));
}

const DeviceSpec* Catalogue::reported(std::string_view name, size_t memory_bytes) const {
  // Some cards come in two sizes under one name.
  const auto found = std::ranges::find_if(devices_, [&](const DeviceSpec& device) {
    const double ratio = static_cast<double>(device.memory_bytes) / static_cast<double>(memory_bytes);
    return device.reported_as == name && std::abs(ratio - 1) < 0.1;
  });
  return found == devices_.end() ? nullptr : &*found;
}

std::string host_file_text(const HostSpec& host) {
  return fmt::format("# Written by volley bench --calibrate-host.\nversion = {}\n{}", kFileVersion,
                     host_rates_text(host));
}

std::string device_file_text(const DeviceSpec& device) {
  std::string text = fmt::format(
      "# Written by volley bench --calibrate.\nversion = {}\n\n[[device]]\nname = {:?}\nreported_as = {:?}\n"
      "compute_capability = {:.1f}\nmemory = \"{} MiB\"\ncontext = \"{} MiB\"\nbandwidth_gb_s = {:g}\n"
      "tensor_tflops = {:g}\nfp32_tflops = {:g}\npcie = {}\nnvlink = {}\n",
      kFileVersion, device.name, device.reported_as, device.compute_capability / 10.0, device.memory_bytes / kMiB,
      ceil_div(device.context_bytes, kMiB), device.bandwidth / 1e9, device.tensor_flops / 1e12,
      device.fp32_flops / 1e12, device.pcie, device.nvlink);
  if (device.multiprocessors > 0) text += fmt::format("multiprocessors = {}\n", device.multiprocessors);
  text += "\n[device.constants]\n";
  for (const Cost cost : kAllCosts) {
    if (occurs_on(cost, device.gpu())) text += fmt::format("{} = {:.4g}\n", info(cost).name, device.constants[cost]);
  }
  return text;
}

void check_file_version(const TomlValue& file) {
  const TomlValue* version = file.find("version");
  if (version == nullptr || version->integer(1, 1 << 20) == kFileVersion) return;
  version->refuse(
      fmt::format("this file has version {}, and this Volley reads {}", version->number_value, kFileVersion));
}

size_t memory_size(const TomlValue& value) {
  std::string size = value.kind == TomlValue::Kind::kText ? fold_case(value.text()) : "";
  std::erase(size, ' ');
  const size_t unit = size.find_first_of("kmgt");
  if (unit != std::string::npos && (size.size() == unit + 1 || size.substr(unit + 1) == "b")) {
    size = size.substr(0, unit + 1) + "ib";
  }
  try {
    if (unit != std::string::npos) return parse_bytes(size);
  } catch (const BadInput&) {
    value.refuse(fmt::format("'{}' must be a size like \"128 GiB\", but is \"{}\"", value.key, value.text()));
  }
  value.refuse(fmt::format("'{}' must be a size with its unit, like \"128 GiB\"", value.key));
}

}  // namespace volley
