#pragma once

#include <string>
#include <string_view>
#include <thread>

#include "base/deadline.h"

namespace volley {

// Prints `message` and ends the process with status 1, for a fault that no exception can carry to the main thread.
[[noreturn]] void end_process(std::string_view message);

// The deadline of a library call that can be neither polled nor cancelled: if the watchdog still lives after `timeout`,
// it ends the process with a message that names `what` was awaited.
class Watchdog {
 public:
  Watchdog(Seconds timeout, std::string what);

 private:
  std::jthread thread_;
};

// Returns early, and false, once a stop is requested.
bool sleep_unless_stopped(const std::stop_token& stop, Seconds time);

// Polls until `done` holds or `time` has passed, and says which. For waits that need not be prompt.
bool holds_within(const std::function<bool()>& done, Seconds time);

}  // namespace volley
