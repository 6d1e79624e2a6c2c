#include "base/deadline.h"

#include <algorithm>
#include <thread>

#include "base/error.h"

namespace volley {

void wait_until(const std::function<bool()>& done, Seconds timeout, std::string_view what) {
  // Longer than a decode step on a GPU, which a sleep would delay.
  constexpr Seconds kEager{0.02};
  constexpr Seconds kLongestSleep{0.005};
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) throw Failure("gave up after {:g} s of waiting for {}", timeout.count(), what);
    if (waited < kEager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 200, kLongestSleep));
    }
  }
}

}  // namespace volley
