#pragma once

#include <array>
#include <string>
#include <string_view>

#include "kernels/formats/expert.h"
#include "planner/hardware/hardware.h"
#include "planner/hardware/toml_table.h"

// A host's measured rates, as device files and cluster files hold them.
namespace volley {

// One format of experts for each of the CPU's kernels, by the names of --experts.
inline constexpr std::array<std::string_view, 18> kTimedExpertFormats{
    "bf16", "fp8",   "q8_0",    "q6_k", "q5_k",  "q4_k",   "awq",     "nvfp4", "iq4_xs",
    "q3_k", "iq3_s", "iq3_xxs", "q2_k", "iq2_s", "iq2_xs", "iq2_xxs", "q2_0",  "iq1_m"};
inline constexpr std::array<std::string_view, 3> kHostRateKeys{"pcie_gb_s", "ram_gb_s", "experts_gb_s"};

// Those of the timed format that the CPU computes with the same kernel, or else ram_bandwidth.
ExpertRates expert_rates(const HostSpec& host, const ExpertFormat& format);

// Takes what `table` has of kHostRateKeys.
void read_host_rates(const TomlValue& table, HostSpec& host);
// The table [host] of a device file.
std::string host_rates_text(const HostSpec& host);

}  // namespace volley
