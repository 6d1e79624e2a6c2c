#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace volley {

inline constexpr size_t kKiB = size_t{1} << 10;
inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

// "512 B", "1.50 GiB".
std::string format_bytes(size_t bytes);

// Reads "12GiB", "1.5 gb" or plain bytes, in any letter case. KB, MB, GB and TB are powers of 1000.
size_t parse_bytes(std::string_view text);

}  // namespace volley
