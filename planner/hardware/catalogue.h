#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planner/hardware/hardware.h"
#include "planner/hardware/toml_table.h"

namespace volley {

// The kinds of device that can be named: those of configs/devices, and any that a user adds.
class Catalogue {
 public:
  Catalogue();

  // From the text of a device file. Its devices replace those of the same name, and come first for `reported`.
  void add(std::string_view text, const std::string& file);
  // For the user: a line for each constant in those files that the cost model does not have.
  const std::vector<std::string>& ignored() const { return ignored_; }

  // In any letter case. BadInput gives the nearest name.
  const DeviceSpec& named(std::string_view name) const;
  // The kind that a driver calls `name`, with about that much memory; null if there is none.
  const DeviceSpec* reported(std::string_view name, size_t memory_bytes) const;
  // What a GPU without constants of its own is given.
  ByCost borrowed_constants(int compute_capability) const;
  // The rates that those files give for the host on which they are used.
  const HostSpec& host() const { return host_; }

 private:
  std::vector<DeviceSpec> devices_;
  HostSpec host_;
  std::vector<std::string> ignored_;
  ByCost before_hopper_ = starting_constants();
  ByCost from_hopper_on_ = starting_constants();
};

inline constexpr std::string_view kReferenceDevice = "h100-sxm5-80gb";

// A device file of this one device, and one of the rates of this host alone.
std::string device_file_text(const DeviceSpec& device);
std::string host_file_text(const HostSpec& host);

// For device and cluster files: a BadInput unless the version is this one's, which is also what none stands for.
void check_file_version(const TomlValue& file);
// Memory is sold in powers of two, so "128GB" is 128 GiB.
size_t memory_size(const TomlValue& value);

}  // namespace volley
