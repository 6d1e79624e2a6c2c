#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tests/support/temporary_folder.h"

namespace volley {

struct RawTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;
  uint64_t hole = 0;  // zeros after the bytes, which take no room on disk

  template <class T>
  void set(size_t index, T value) {
    bytes.replace(index * sizeof(T), sizeof(T), reinterpret_cast<const char*>(&value), sizeof(T));
  }
};

// A model of tests/data/models, to be changed and written again.
class EditedCheckpoint {
 public:
  explicit EditedCheckpoint(const std::string& model);

  // Merges a JSON object into the config; a null removes its field.
  void patch_config(const std::string& patch);
  // In the order of the names. With several files, they are dealt out in turn to "part N.safetensors".
  std::filesystem::path write(int files = 1) const;

  std::map<std::string, RawTensor> tensors;
  TemporaryFolder folder;

 private:
  std::string config_;
};

// The bytes of a safetensors file, up to its data.
std::string with_length(const std::string& header);

}  // namespace volley
