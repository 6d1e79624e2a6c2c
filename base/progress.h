#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

namespace volley {

// Told the bytes done and the total as a long task advances. Never called from two threads at once.
using Progress = std::function<void(std::string_view task, size_t done, size_t total)>;

}  // namespace volley
