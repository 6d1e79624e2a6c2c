#pragma once

#include <chrono>
#include <functional>
#include <string_view>

namespace volley {

using Seconds = std::chrono::duration<double>;

inline constexpr Seconds kDefaultTimeout{300};

// Polls until `done` holds, or throws a Failure that names `what` was awaited. It yields at first, for latency, and
// then sleeps, so that ranks may outnumber cores.
void wait_until(const std::function<bool()>& done, Seconds timeout, std::string_view what);

}  // namespace volley
