#include "launch/output_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace volley {

OutputFile::OutputFile(int number, std::string_view name) : number_(number) {
  if (number < 0) throw Failure("cannot open {}: {}", name, std::strerror(errno));
}

OutputFile::~OutputFile() { close(number_); }

void OutputFile::write(std::string_view bytes, std::string_view name) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(number_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) throw Failure("cannot write to {}: {}", name, std::strerror(errno));
    if (written > 0) bytes.remove_prefix(written);
  }
}

}  // namespace volley
