#include "planner/hardware/cluster.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <filesystem>

#include "base/error.h"
#include "base/text.h"
#include "base/typed_names.h"
#include "planner/built_in_files.h"
#include "planner/hardware/host_rates.h"

namespace volley {
namespace {

constexpr size_t kMaxGpus = 1024;

// "t4" or "4 x t4".
void add_gpus(std::string_view entry, const std::string& host, const Catalogue& catalogue,
              std::vector<RankDevice>& gpus) {
  const std::string plain = fold_case(entry);
  std::string_view name = trimmed(plain);
  int count = 1;
  if (const size_t digits = name.find_first_not_of("0123456789 "); digits > 0 && digits < name.size()) {
    if (name[digits] == 'x') {
      const std::string_view number = name.substr(0, digits);
      if (std::from_chars(number.data(), number.data() + number.size(), count).ec != std::errc()) count = 0;
      name = trimmed(name.substr(digits + 1));
    }
  }
  if (count < 1 || count + std::ssize(gpus) > kMaxHostGpus) {
    throw BadInput("a host has from 1 to {} GPUs, which '{}' does not give", kMaxHostGpus, entry);
  }
  const DeviceSpec& spec = catalogue.named(name);
  if (!spec.gpu()) throw BadInput("'{}' is not a GPU; plan for this host's CPU with --device cpu", name);
  while (count-- > 0) gpus.push_back(idle_gpu(spec, host, static_cast<int>(gpus.size())));
}

void join(RankDevice& a, RankDevice& b) {
  a.nvlink_peers |= uint64_t{1} << b.index;
  b.nvlink_peers |= uint64_t{1} << a.index;
}

// Unless a link is named, those that come on NVLink boards have it among their kind.
void link_all(std::vector<RankDevice>& gpus, bool named) {
  for (RankDevice& a : gpus) {
    for (RankDevice& b : std::span(gpus).first(a.index)) {
      const bool on_one_board =
          a.spec.nvlink && b.spec.nvlink && a.spec.compute_capability == b.spec.compute_capability;
      if (named || on_one_board) join(a, b);
    }
  }
}

void link_pairs(std::vector<RankDevice>& gpus, const TomlValue& pairs) {
  const int last = static_cast<int>(gpus.size()) - 1;
  for (const TomlValue& pair : pairs.list()) {
    if (pair.kind != TomlValue::Kind::kList || pair.members.size() != 2 ||
        pair.members[0].integer(0, last) == pair.members[1].integer(0, last)) {
      pair.refuse("'nvlink' must list pairs of different GPUs, like [[0, 1], [2, 3]]");
    }
    join(gpus[pair.members[0].integer(0, last)], gpus[pair.members[1].integer(0, last)]);
  }
}

// Networks are sold by the bit, so letter case does not turn these into bytes.
double network_bandwidth(const TomlValue& value) {
  std::string text = fold_case(value.text());
  std::erase(text, ' ');
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::string_view unit = std::string_view(text).substr(end - text.data());
  constexpr std::array<std::string_view, 7> kEndings{"", "b", "b/s", "bps", "bit", "bit/s", "be"};
  const bool plausible = number > 0 && number < 1e9;
  if (error != std::errc() || !plausible || unit.find_first_of("mg") != 0 ||
      std::ranges::count(kEndings, unit.substr(1)) == 0) {
    value.refuse(fmt::format("'network' must be a speed like \"100 Gb/s\", but is \"{}\"", value.text()));
  }
  return number * (unit[0] == 'g' ? 1e9 : 1e6) / 8;
}

std::string read_link(const TomlValue& value) {
  constexpr std::array<std::string_view, 4> kLinks{"nvlink", "pcie3", "pcie4", "pcie5"};
  std::string link = fold_case(value.text());
  std::erase(link, ' ');
  if (std::ranges::count(kLinks, link) > 0) return link;
  value.refuse(fmt::format("unknown link '{}'; the nearest of {} is '{}'", value.text(), fmt::join(kLinks, ", "),
                           nearest_name(link, kLinks)));
}

// It goes into a hostfile and a command line.
std::string read_host_name(const TomlValue& value) {
  const std::string name = fold_case(value.text());
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '.' || letter == '_';
  };
  if (name.empty() || !std::ranges::all_of(name, plain)) {
    value.refuse(fmt::format("a host's name has letters, digits, '-', '_' and '.', but this is {:?}", value.text()));
  }
  return name;
}

std::vector<RankDevice> read_host(const TomlValue& table, double network, const Catalogue& catalogue) {
  table.allow_keys(std::array<std::string_view, 8>{"name", "ram", "ram_gb_s", "pcie_gb_s", "experts_gb_s", "link",
                                                   "nvlink", "gpus"});
  const std::string name = read_host_name(table.at("name"));
  const bool has_rates = std::ranges::any_of(kHostRateKeys, [&](auto key) { return table.find(key) != nullptr; });
  HostSpec host = has_rates ? HostSpec() : catalogue.host();
  host.network_bandwidth = network;
  if (const TomlValue* ram = table.find("ram")) host.ram_bytes = memory_size(*ram);
  read_host_rates(table, host);
  std::vector<RankDevice> gpus;
  for (const TomlValue& entry : table.at("gpus").list()) {
    const std::string& text = entry.text();
    try {
      add_gpus(text, name, catalogue, gpus);
    } catch (const BadInput& error) {
      entry.refuse(error.what());
    }
  }
  if (gpus.empty()) table.at("gpus").refuse("a host needs a GPU");
  const std::string link = table.find("link") == nullptr ? "" : read_link(table.at("link"));
  if (link.starts_with("pcie")) host.pcie = link.back() - '0';
  if (const TomlValue* pairs = table.find("nvlink")) {
    link_pairs(gpus, *pairs);
  } else if (!link.starts_with("pcie")) {
    link_all(gpus, link == "nvlink");
  }
  for (RankDevice& gpu : gpus) gpu.host_spec = host;
  return gpus;
}

}  // namespace

std::vector<RankDevice> parse_cluster(std::string_view text, const std::string& file, const Catalogue& catalogue) {
  const TomlValue root = TomlValue::parse(text, file);
  check_file_version(root);
  root.allow_keys(std::array<std::string_view, 3>{"version", "network", "host"});
  const TomlValue* speed = root.find("network");
  const double network = speed != nullptr ? network_bandwidth(*speed) : HostSpec().network_bandwidth;
  std::vector<RankDevice> devices;
  for (const TomlValue& table : root.at("host").list()) {
    const std::vector<RankDevice> gpus = read_host(table, network, catalogue);
    if (std::ranges::count(devices, gpus.front().host, &RankDevice::host) > 0) {
      table.at("name").refuse(fmt::format("there is already a host '{}'", gpus.front().host));
    }
    devices.insert(devices.end(), gpus.begin(), gpus.end());
    if (devices.size() > kMaxGpus) table.refuse(fmt::format("a cluster has at most {} GPUs", kMaxGpus));
  }
  if (devices.empty()) root.at("host").refuse("a cluster needs a [[host]]");
  return devices;
}

std::string_view example_cluster(std::string_view name) {
  std::vector<std::string> names;
  for (const BuiltInFile& file : kBuiltInFiles) {
    if (!file.name.starts_with("clusters/")) continue;
    if (names.emplace_back(std::filesystem::path(file.name).stem()) == name) return file.text;
  }
  throw BadInput("--cluster {}: there is no such file, and the built-in examples are {}", name,
                 fmt::to_string(fmt::join(names, ", ")));
}

std::vector<RankDevice> parse_gpus(std::string_view list, const Catalogue& catalogue) {
  std::vector<RankDevice> gpus;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    add_gpus(list.substr(start, end - start), "localhost", catalogue, gpus);
    start = end + 1;
  }
  link_all(gpus, false);
  for (RankDevice& gpu : gpus) gpu.host_spec = catalogue.host();
  return gpus;
}

}  // namespace volley
