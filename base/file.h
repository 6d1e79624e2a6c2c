#pragma once

#include <filesystem>
#include <string>

namespace volley {

// The whole file. BadInput names it if it cannot be read or is larger than `limit` bytes.
std::string read_file(const std::filesystem::path& path, size_t limit);

}  // namespace volley
