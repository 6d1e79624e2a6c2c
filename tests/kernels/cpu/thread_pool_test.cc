#include "kernels/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>
#include <limits>

#include "base/error.h"

namespace volley::cpu {
namespace {

constexpr int64_t kMuchWork = std::numeric_limits<int64_t>::max();

TEST(ThreadPool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(static_cast<int>(std::thread::hardware_concurrency()) + 3);
  for (int job = 0; job < 3000; ++job) {
    std::vector<int> calls(job % 23);
    pool.run(job % 23, kMuchWork, [&](int task) { ++calls[task]; });
    ASSERT_EQ(calls, std::vector<int>(job % 23, 1)) << "job " << job;
  }
}

TEST(ThreadPool, WakesSleepingWorkersAndWaitsForThem) {
  using namespace std::chrono_literals;
  ThreadPool pool(3);
  std::this_thread::sleep_for(20ms);
  const std::thread::id caller = std::this_thread::get_id();
  std::mutex mutex;
  std::condition_variable arrival;
  int arrived = 0;
  std::atomic<int> met = 0;
  pool.run(3, kMuchWork, [&](int /*task*/) {
    std::unique_lock lock(mutex);
    ++arrived;
    arrival.notify_all();
    if (!arrival.wait_for(lock, 60s, [&] { return arrived == 3; })) return;
    if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(5ms);
    ++met;
  });
  EXPECT_EQ(met, 3);
}

TEST(ThreadPool, RunsEachTaskOnceAsItsThreadsComeAndGo) {
  ThreadPool pool(5);
  for (int job = 0; job < 700; ++job) {
    pool.use_threads(job / 10 % 7);
    EXPECT_EQ(pool.threads(), std::clamp(job / 10 % 7, 1, 5));
    std::vector<int> calls(9);
    pool.run(9, kMuchWork, [&](int task) { ++calls[task]; });
    ASSERT_EQ(calls, std::vector<int>(9, 1)) << "job " << job;
  }
}

TEST(ThreadPool, KeepsSmallJobsOnTheCaller) {
  ThreadPool pool(4);
  std::vector<std::thread::id> threads(100000);
  pool.run(static_cast<int>(threads.size()), 1, [&](int task) { threads[task] = std::this_thread::get_id(); });
  EXPECT_TRUE(threads == std::vector(threads.size(), std::this_thread::get_id()));
}

TEST(ThreadPool, PassesOnAnErrorAndStillWorks) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.run(8, kMuchWork, [](int task) { throw Failure("task {}", task); }), Failure);
  std::atomic<int> calls = 0;
  pool.run(8, kMuchWork, [&](int /*task*/) { ++calls; });
  EXPECT_EQ(calls, 8);
}

TEST(ThreadPool, NeedsAThread) { EXPECT_THROW(ThreadPool(0), BadInput); }

}  // namespace
}  // namespace volley::cpu
