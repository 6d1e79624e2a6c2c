#include "launch/stop_signals.h"

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace volley {
namespace {

std::atomic<int> caught_signal = 0;

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // One that is ignored, as under nohup, stays so.
    if (std::signal(number, [](int caught) { caught_signal = caught; }) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

bool stop_signal_caught() { return caught_signal != 0; }

void raise_stop_signal() {
  std::signal(caught_signal, SIG_DFL);
  std::raise(caught_signal);
}

}  // namespace volley
