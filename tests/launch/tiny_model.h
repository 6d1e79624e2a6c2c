#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "tests/launch/process.h"

namespace volley {

// A checkpoint of tests/data/models with a chat template, and a tokenizer in which each token is one character or one
// of <|user|>, <|end|> and <|assistant|>.
class TinyModel {
 public:
  explicit TinyModel(const std::string& name, std::string device = "cpu");

  static std::string text_of(std::span<const int32_t> ids);

  // volley NAME --model ... --device ... MORE
  Words command(const std::string& name, const Words& more) const;
  // The score command on the recorded text.
  Words score(const Words& more) const;

  TemporaryFolder folder;
  // What transformers made of the text.
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<int32_t> argmax;

 private:
  std::string device_;
};

// The object that a command prints with --json. A Failure unless it succeeds and prints nothing else.
nlohmann::json json_of(const Words& command);

}  // namespace volley
