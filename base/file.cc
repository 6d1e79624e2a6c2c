#include "base/file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "base/bytes.h"
#include "base/error.h"
#include "base/text.h"

namespace volley {

std::string read_file(const std::filesystem::path& path, size_t limit) {
  const auto close = [](std::FILE* handle) { std::fclose(handle); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  std::string content;
  std::array<char, 64 * kKiB> block{};
  // Read to the end rather than by size, so that pipes work too.
  while (file && !std::feof(file.get()) && !std::ferror(file.get())) {
    content.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (content.size() > limit) throw BadInput("{} is larger than the limit of {}", path.string(), format_bytes(limit));
  }
  if (!file || std::ferror(file.get())) throw BadInput("cannot read {}: {}", path.string(), std::strerror(errno));
  return content;
}

std::string read_text_file(const std::filesystem::path& path, size_t limit) {
  std::string text = read_file(path, limit);
  const size_t offset = find_invalid_utf8(text);
  if (offset == std::string::npos) return text;
  throw BadInput("{}, line {}: the byte 0x{:02X} is not UTF-8; save the file as UTF-8", path.string(),
                 1 + std::ranges::count(std::string_view(text).substr(0, offset), '\n'),
                 static_cast<unsigned char>(text[offset]));
}

}  // namespace volley
