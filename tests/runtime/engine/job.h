#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/diagnostics/score.h"
#include "runtime/engine/generate.h"

namespace volley {

// The most that a lossless setting may move the mean log probability.
inline constexpr double kLossless = 0.005;

// A small model in tests/data/models, or at an absolute path, with what transformers made of it.
struct RecordedModel {
  explicit RecordedModel(const std::string& name);

  std::unique_ptr<WeightSource> weights;
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<int32_t> argmax;
  std::vector<std::vector<int32_t>> drafts;  // [i] follow tokens[i + 1], where there is an MTP head
};

// What the ranks of all jobs have sent on a channel since the last call.
size_t take_sent_bytes(Channel channel);

double mean_difference(std::span<const float> got, std::span<const float> want);

// The parameter is "cpu" or "cuda". CPU ranks are threads of the test; a GPU job here has one rank.
class EngineTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  static bool on_gpu() { return GetParam() == "cuda"; }
  static Plan plan_job(const WeightSource& weights, const Settings& settings);
  // Plans and starts a job, and calls `drive` on rank 0.
  static void run_job(const WeightSource& weights, const Settings& settings, const std::function<void(Engine&)>& drive,
                      const CacheOptions& cache = {});
  static void run_plan(const WeightSource& weights, const Plan& plan, const std::function<void(Engine&)>& drive,
                       const CacheOptions& cache = {}, const ParkingOptions& parking = {});
  static Scores score_with(const WeightSource& weights, const Settings& settings, std::span<const int32_t> tokens);
};

}  // namespace volley
