#pragma once

#include <string>
#include <string_view>

namespace volley {

struct Character {
  char32_t code = 0;
  size_t size = 0;  // in UTF-8
};

// `text` is valid UTF-8, and has a character that starts, or ends, at `offset`.
Character character_at(std::string_view text, size_t offset);
Character character_before(std::string_view text, size_t offset);

size_t count_characters(std::string_view text);
void append_utf8(std::string& text, char32_t code);

// Unicode's White_Space property.
bool is_white_space(char32_t code);
// \w of Unicode regular expressions.
bool is_word_character(char32_t code);

enum class NormalForm { kNfc, kNfd, kNfkc, kNfkd };

std::string normalize(std::string_view text, NormalForm form);

}  // namespace volley
