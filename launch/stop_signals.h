#pragma once

namespace volley {

// From now on SIGINT, SIGTERM and SIGHUP are only noted, so that the process can tidy up before it ends.
void catch_stop_signals();
bool stop_signal_caught();
// Ends the process by the signal that was caught.
void raise_stop_signal();

}  // namespace volley
