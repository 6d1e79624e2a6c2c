#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/progress.h"

namespace volley {

inline constexpr size_t kDefaultShardBytes = 4 * kGiB;

struct SynthSettings {
  std::filesystem::path out;           // a new .gguf file, or a new or empty folder
  std::optional<std::string> experts;  // unset: the config's format
  std::optional<std::string> dense;    // a ggml type for the large matrices outside the routed experts
  std::optional<int64_t> ple_rows;     // for each head of a PLE table
  std::optional<size_t> shard_bytes;   // in a folder
  uint64_t seed = 0;
};

struct SynthReport {
  std::string container;  // "safetensors" or "gguf"
  std::string experts;    // empty in a dense model
  std::vector<std::filesystem::path> files;
  size_t tensors = 0;
  uint64_t bytes = 0;
};

// Writes random weights for the model that the text `config` describes, with a tokenizer and a chat template. Errors
// call the config `name`. The bytes do not depend on `threads`. If `progress` throws, as after any error, nothing is
// left.
SynthReport write_synthetic_checkpoint(const std::string& config, const std::string& name,
                                       const SynthSettings& settings, int threads, const Progress& progress);

}  // namespace volley
