#pragma once

#include <memory>
#include <vector>

#include "runtime/text/added_tokens.h"
#include "runtime/text/bpe.h"
#include "runtime/text/pre_tokenizer.h"
#include "runtime/text/unicode.h"

namespace volley {

// The tokens that the post-processor puts around a text.
struct DocumentFrame {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

struct TokenizerParts {
  Bpe bpe;
  std::vector<AddedToken> added_tokens;
  std::vector<NormalForm> normal_forms;
  PreTokenizer pre_tokenizer;
  DocumentFrame frame;
};

// BadInput names `file`.
std::unique_ptr<Tokenizer> assemble_tokenizer(TokenizerParts parts, const std::string& file);

}  // namespace volley
