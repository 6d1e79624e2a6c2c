#pragma once

#include <string>

namespace volley {

// The message of the `Kind` that `action` throws, for matching; "nothing was thrown" if it returns.
template <class Kind, class Action>
std::string message_of(const Action& action) {
  try {
    action();
  } catch (const Kind& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace volley
