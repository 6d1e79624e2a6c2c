#pragma once

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "base/bytes.h"
#include "base/error.h"
#include "base/file.h"
#include "base/json_limits.h"

namespace volley {

// The keys under which tokenizer_config.json names tokens with a role.
inline constexpr std::array kSpecialTokenKeys = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                 "pad_token", "cls_token", "mask_token"};

// Returns read(the object in `file`), with the file's name put before any complaint about it.
template <class Read>
auto read_json_file(const std::filesystem::path& file, const Read& read) {
  // Several times what the largest vocabularies take.
  const std::string text = read_text_file(file, 128 * kMiB);
  try {
    check_json_limits(text, /*most_levels=*/64, /*most_values=*/5'000'000);
    const nlohmann::json object = nlohmann::json::parse(text);
    if (!object.is_object()) throw BadInput("needed a JSON object, found {}", object.type_name());
    return read(object);
  } catch (const nlohmann::json::exception& error) {
    throw BadInput("{}: {}", file.string(), error.what());
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", file.string(), error.what());
  }
}

// Null if it is absent.
inline const nlohmann::json& optional_member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

// A special token is written as its text, or as an object with flags.
inline std::string token_text(const nlohmann::json& token) {
  return (token.is_object() ? token.at("content") : token).get<std::string>();
}

}  // namespace volley
