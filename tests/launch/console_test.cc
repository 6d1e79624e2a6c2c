#include "launch/console.h"

#include <gtest/gtest.h>

#include "parallel/activity.h"

namespace volley {
namespace {

TEST(Console, ADownloadOrLoadCountsAsTheRanksProgress) {
  const uint64_t before = current_activity().progress;
  ProgressDisplay().callback()("loading", 1, 2);
  EXPECT_GT(current_activity().progress, before);
}

}  // namespace
}  // namespace volley
