#pragma once

#include <string_view>

namespace volley {

// An owned file descriptor that is open for writing. In a Failure, `name` says what it is.
class OutputFile {
 public:
  // Takes the result of the system call that made it, and throws if that failed.
  OutputFile(int number, std::string_view name);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  int number() const { return number_; }
  void write(std::string_view bytes, std::string_view name) const;

 private:
  int number_;
};

}  // namespace volley
