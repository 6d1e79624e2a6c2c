#include "planner/hardware/host_rates.h"

#include <fmt/format.h>

#include "kernels/formats/stored.h"

namespace volley {
namespace {

double rate_of(const TomlValue& value) { return 1e9 * value.number(1e-3, 1e5); }

}  // namespace

ExpertRates expert_rates(const HostSpec& host, const ExpertFormat& format) {
  constexpr int kWholeBlocks = 256;
  for (const auto& [name, rates] : host.expert_rates) {
    const StoredExpertFormats stored = named_expert_formats(name, kWholeBlocks, kWholeBlocks);
    if (same_codes(format, expert_format(stored, kWholeBlocks, kWholeBlocks))) return rates;
  }
  return {host.ram_bandwidth, host.ram_bandwidth};
}

void read_host_rates(const TomlValue& table, HostSpec& host) {
  if (const TomlValue* rate = table.find("pcie_gb_s")) host.pcie_bandwidth = rate_of(*rate);
  if (const TomlValue* rate = table.find("ram_gb_s")) host.ram_bandwidth = 1e9 * rate->number(0, 1e5);
  const TomlValue* formats = table.find("experts_gb_s");
  if (formats == nullptr) return;
  formats->allow_keys(kTimedExpertFormats);
  for (const TomlValue& format : formats->entries()) {
    const std::vector<TomlValue>& both = format.list();
    if (both.size() != 2)
      format.refuse(fmt::format("'{}' needs two rates, for one row and for several, like [40, 55]", format.key));
    host.expert_rates[format.key] = {rate_of(both[0]), rate_of(both[1])};
  }
}

std::string host_rates_text(const HostSpec& host) {
  std::string text = "\n[host]\n";
  if (host.pcie_bandwidth) text += fmt::format("pcie_gb_s = {:.3g}\n", *host.pcie_bandwidth / 1e9);
  text += fmt::format("ram_gb_s = {:.4g}\n\n[host.experts_gb_s]  # for one row, and for several\n",
                      host.ram_bandwidth / 1e9);
  for (const auto& [name, rates] : host.expert_rates)
    text += fmt::format("{} = [{:.4g}, {:.4g}]\n", name, rates.one_row / 1e9, rates.rows / 1e9);
  return text;
}

}  // namespace volley
