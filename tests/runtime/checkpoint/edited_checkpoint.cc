#include "tests/runtime/checkpoint/edited_checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/file.h"

namespace volley {
namespace {

namespace fs = std::filesystem;
using Entries = std::vector<const std::pair<const std::string, RawTensor>*>;

void write_file(const fs::path& path, const Entries& entries) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  uint64_t end = 0;
  for (const auto* entry : entries) {
    const auto& [name, tensor] = *entry;
    const uint64_t start = std::exchange(end, end + tensor.bytes.size() + tensor.hole);
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, tensor.dtype,
                          tensor.shape, start, end);
  }
  // No tensor is aligned.
  header = with_length(header + (header.size() % 2 == 0 ? "}" : "} "));
  std::ofstream out(path, std::ios::binary);
  out << header;
  for (const auto* entry : entries) {
    out << entry->second.bytes;
    if (entry->second.hole > 0) out.seekp(static_cast<std::streamoff>(entry->second.hole), std::ios::cur);
  }
  out.close();
  resize_file(path, header.size() + end);
}

}  // namespace

EditedCheckpoint::EditedCheckpoint(const std::string& model) {
  const fs::path source = "tests/data/models/" + model;
  config_ = read_file(source / "config.json", kMiB);
  for (const fs::path& path : fs::directory_iterator(source)) {
    if (path.extension() != ".safetensors") continue;
    const std::string file = read_file(path, 4 * kMiB);
    uint64_t length = 0;
    std::memcpy(&length, file.data(), sizeof(length));
    const auto header = nlohmann::json::parse(file.substr(sizeof(length), length));
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const size_t start = entry["data_offsets"][0];
      const size_t end = entry["data_offsets"][1];
      tensors[name] = {entry["dtype"], entry["shape"], file.substr(sizeof(length) + length + start, end - start)};
    }
  }
}

void EditedCheckpoint::patch_config(const std::string& patch) {
  auto config = nlohmann::json::parse(config_);
  config.merge_patch(nlohmann::json::parse(patch));
  config_ = config.dump();
}

fs::path EditedCheckpoint::write(int files) const {
  folder.write("config.json", config_);
  const auto name_of = [&](size_t file) {
    return files == 1 ? "model.safetensors" : fmt::format("part {}.safetensors", file);
  };
  std::vector<Entries> dealt(files);
  std::vector<std::string> assignments;
  for (const auto& entry : tensors) {
    const size_t file = assignments.size() % files;
    dealt[file].push_back(&entry);
    assignments.push_back('"' + entry.first + "\": \"" + name_of(file) + '"');
  }
  for (int file = 0; file < files; ++file) write_file(folder.path() / name_of(file), dealt[file]);
  if (files > 1) {
    folder.write("model.safetensors.index.json",
                 fmt::format(R"({{"weight_map": {{{}}}}})", fmt::join(assignments, ",\r\n")));
  }
  return folder.path();
}

std::string with_length(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

}  // namespace volley
