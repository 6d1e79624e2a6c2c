#include "base/error.h"

#include <fmt/format.h>

namespace volley {

Error::Error(int exit_status, fmt::string_view format, fmt::format_args arguments)
    : std::runtime_error(fmt::vformat(format, arguments)), exit_status_(exit_status) {}

}  // namespace volley
