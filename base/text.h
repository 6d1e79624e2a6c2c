#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace volley {

inline constexpr std::string_view kWhiteSpace = " \t\r\n";

// npos + 1 is 0.
constexpr std::string_view without_trailing(std::string_view text, std::string_view characters) {
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

constexpr std::string_view without_leading(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

constexpr std::string_view trimmed(std::string_view text) {
  return without_leading(without_trailing(text, kWhiteSpace), kWhiteSpace);
}

constexpr std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\uFEFF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

std::string lower_ascii(std::string_view text);

// The offset of the first ill-formed byte, or npos.
size_t find_invalid_utf8(std::string_view text);

}  // namespace volley
