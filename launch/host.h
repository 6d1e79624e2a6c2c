#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace volley {

std::string host_name();

// The cores that this process may run on.
std::vector<int> allowed_cores();

// These two read /proc and /sys under `root`, and respect the process's cgroup and those above it.
// The RAM that can be had without swapping.
size_t available_ram(const std::filesystem::path& root = "/");
// How many cores' time the cgroup may use, rounded up, if it is limited.
std::optional<int> core_quota(const std::filesystem::path& root = "/");

}  // namespace volley
