#pragma once

#include <cstddef>
#include <functional>

namespace volley {

// Runs the tasks below `count` in rising order, on the caller, which is thread 0, and on new threads up to `threads` in
// all. After an exception no further task starts, and the first is rethrown when all threads have ended.
void share_tasks(size_t count, int threads, const std::function<void(size_t task, int thread)>& run);

}  // namespace volley
