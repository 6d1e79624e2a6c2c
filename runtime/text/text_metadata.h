#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/chat_template.h"
#include "runtime/text/tokenizer.h"

namespace volley {

// Numbered as in SentencePiece.
enum class TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// A tokenizer and chat template as a model file carries them in place of tokenizer.json and its companions.
// The values are taken as found; the functions below check them.
struct TextMetadata {
  std::string file;                 // to start an error with
  std::string model;                // "gpt2" is byte-level BPE
  std::string pre;                  // names the normalizer and the split into words: "qwen35", "llama-bpe"
  std::vector<std::string> tokens;  // by id
  std::vector<TokenType> types;     // by id; none if all are normal
  std::vector<std::string> merges;  // "left right", best first
  std::optional<int64_t> bos_token;
  std::optional<int64_t> eos_token;
  std::optional<int64_t> eot_token;  // ends a turn
  std::optional<int64_t> eom_token;  // ends a message that calls a tool
  std::optional<int64_t> unknown_token;
  std::optional<int64_t> padding_token;
  std::optional<bool> add_bos;  // unset: as is usual for `pre`
  std::optional<bool> add_eos;
  std::string chat_template;
  std::string tool_use_template;  // used in its place where there are tools, if there is one
};

// BadInput names the file and what is wrong or not supported.
std::unique_ptr<Tokenizer> make_tokenizer(const TextMetadata& metadata);
std::unique_ptr<ChatTemplate> make_chat_template(const TextMetadata& metadata);

// The text of the token that has a role, such as "eos_token". BadInput if there is no such token.
const std::string& token_in_role(const TextMetadata& metadata, std::string_view role, int64_t token);

// The regular expression that cuts a text into words for the `pre` name "qwen35".
inline constexpr std::string_view kQwen35Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";

// The tokens that end an answer, in ascending order. There is room for only one eos_token, so these include the
// control tokens that the model families end a text or a turn with.
std::vector<int32_t> end_tokens(const TextMetadata& metadata);

}  // namespace volley
