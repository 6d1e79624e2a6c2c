#include "launch/stop_signals.h"

#include <array>
#include <atomic>
#include <csignal>

namespace volley {
namespace {

constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP, SIGPIPE};
std::atomic<int> caught_signal = 0;

}  // namespace

void catch_stop_signals() {
  for (const int number : kStopSignals) {
    // One that is ignored, as under nohup, stays so.
    if (std::signal(number, [](int caught) { caught_signal = caught; }) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

bool stop_signal_caught() { return caught_signal != 0; }

void raise_stop_signal() {
  std::signal(caught_signal, SIG_DFL);
  std::raise(caught_signal);
}

void release_stop_signals() {
  for (const int number : kStopSignals) {
    if (std::signal(number, SIG_DFL) == SIG_IGN) std::signal(number, SIG_IGN);
  }
  if (stop_signal_caught()) raise_stop_signal();
}

}  // namespace volley
