#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace volley {

// An error names the file, tensor or rank, what was needed and what was found.
class Error : public std::runtime_error {
 public:
  int exit_status() const { return exit_status_; }

 protected:
  Error(int exit_status, fmt::string_view format, fmt::format_args arguments);

 private:
  int exit_status_;
};

template <int kExitStatus>
class ErrorWithStatus : public Error {
 public:
  template <class... Args>
  explicit ErrorWithStatus(fmt::format_string<const Args&...> format, const Args&... arguments)
      : Error(kExitStatus, format, fmt::make_format_args(arguments...)) {}
};

using Failure = ErrorWithStatus<1>;     // something broke while running
using BadInput = ErrorWithStatus<2>;    // a flag, file or argument is wrong
using DoesNotFit = ErrorWithStatus<3>;  // the model needs more memory than there is

}  // namespace volley
