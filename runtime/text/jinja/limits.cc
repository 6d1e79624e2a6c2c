#include "runtime/text/jinja/limits.h"

#include "base/error.h"

namespace volley::jinja {
namespace {

thread_local size_t steps_spent = 0;
thread_local size_t bytes_spent = 0;

}  // namespace

void reset_work() {
  steps_spent = 0;
  bytes_spent = 0;
}

void spend_steps(size_t count) {
  if (count > kMaxSteps - steps_spent) throw BadInput("the template takes more than the limit of {} steps", kMaxSteps);
  steps_spent += count;
}

void spend_bytes(size_t count) {
  if (count > kMaxBytesHandled - bytes_spent) {
    throw BadInput("the template handles more text than the limit of {}", format_bytes(kMaxBytesHandled));
  }
  bytes_spent += count;
}

DepthGuard::DepthGuard(int& depth, int limit, const char* what) : depth_(depth) {
  if (depth >= limit) throw BadInput("{} is deeper than the limit of {}", what, limit);
  ++depth_;
}

}  // namespace volley::jinja
