#pragma once

#include <filesystem>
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

struct TokenizerFile {
  Bpe bpe;
  std::vector<AddedToken> added_tokens;
  std::vector<NormalForm> normal_forms;
  PreTokenizer pre_tokenizer;
  DocumentFrame frame;
};

// Like transformers, adds the tokens that only the tokenizer_config.json beside `file` names.
TokenizerFile read_tokenizer_file(const std::filesystem::path& file);

}  // namespace volley
