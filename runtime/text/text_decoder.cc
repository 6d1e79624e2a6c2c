#include <utility>

#include "runtime/text/tokenizer.h"

namespace volley {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// 0 for a byte that starts no character.
size_t size_of_character(unsigned char lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  if (lead < 0xE0) return 2;
  return lead < 0xF0 ? 3 : 4;
}

// The second byte also rules out overlong forms, surrogates and codes past U+10FFFF.
bool continues(std::string_view started, unsigned char byte) {
  const unsigned char lead = started.size() == 1 ? started[0] : 0;
  const int lowest = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  const int highest = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  return byte >= lowest && byte <= highest;
}

}  // namespace

std::string TextDecoder::push(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    if (!continues(pending_, byte)) text += finish();
    pending_ += byte;
    const size_t size = size_of_character(pending_[0]);
    if (size == 0) text += finish();
    if (size == pending_.size()) text += std::exchange(pending_, {});
  }
  return text;
}

std::string TextDecoder::finish() { return std::exchange(pending_, {}).empty() ? "" : std::string(kReplacement); }

}  // namespace volley
