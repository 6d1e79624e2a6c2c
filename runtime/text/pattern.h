#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "runtime/text/tokenizer.h"

struct pcre2_real_code_8;

namespace volley {

// What a pre-tokenizer splits on. Safe to use from several threads.
class Pattern {
 public:
  // `source` is in Oniguruma's dialect, as in tokenizer.json. BadInput if it does not compile.
  static Pattern regex(std::string_view source);
  static Pattern exactly(std::string_view text);

  // `text` is valid UTF-8. Matches may be empty.
  std::vector<TextSpan> find_all(std::string_view text) const;

 private:
  Pattern(std::string_view source, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace volley
