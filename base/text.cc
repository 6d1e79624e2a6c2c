#include "base/text.h"

#include <utf8proc.h>

#include <cctype>

namespace volley {

std::string lower_ascii(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

size_t find_invalid_utf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  for (utf8proc_ssize_t offset = 0; offset < std::ssize(text);) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t size = utf8proc_iterate(bytes + offset, std::ssize(text) - offset, &code);
    if (size < 0) return offset;
    offset += size;
  }
  return std::string_view::npos;
}

}  // namespace volley
