#pragma once

#include <filesystem>
#include <string>

namespace volley {

// The whole file. BadInput names it if it cannot be read or is larger than `limit` bytes.
std::string read_file(const std::filesystem::path& path, size_t limit);
// The same for one that must be UTF-8.
std::string read_text_file(const std::filesystem::path& path, size_t limit);

}  // namespace volley
