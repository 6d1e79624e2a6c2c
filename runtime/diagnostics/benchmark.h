#pragma once

#include <optional>

#include "planner/cost/routing.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/scheduler/request_output.h"

namespace volley {

struct BenchmarkOptions {
  static constexpr int kDecodeTokens = 64;

  int runs = 5;
  SamplingSettings sampling;
  int alternatives = 0;  // as in Request
  int sequences = 1;
  bool profile = false;
  Routing routing = Routing::kUsual;  // for the predictions
};

// Speeds are medians over the runs, and count all sequences together.
struct BenchmarkResult {
  int prompt_tokens = 0;  // of each sequence
  double prefill_tokens_per_second = 0;
  double decode_tokens_per_second = 0;
  double floor_tokens_per_second = 0;  // if every round took `floor`
  Seconds round{};                     // from one decode step of a sequence to its next
  Seconds predicted_round{};
  double predicted_prefill = 0;  // of these prompts, which may share their chunks
  Seconds floor{};               // of a round that did nothing but read its bytes
  DraftCounts drafts;            // of all runs
  double decode_hit_rate = 1;
  int launches_per_token = 0;        // on the first rank of each stage, summed
  double distinct_experts_step = 0;  // used by an average layer in one decode step
  double distinct_experts_4 = 0;     // in four steps
  double distinct_experts_64 = 0;    // in all decode steps of a run
  std::optional<Seconds> image;  // with a vision tower: to encode a screenshot of 1920 x 1080 pixels, once it is scaled
  // If asked for: of a decode step without its drafting, and of the last of the prompts' largest chunks.
  std::vector<ClassProfile> profile;
  std::vector<ClassProfile> prefill_profile;  // without bytes
};

// The median seconds that a prompt for each sequence takes, without decoding.
double time_prefill(Engine& engine, const BenchmarkOptions& options, int prompt_tokens);

// Each run prefills different random tokens for every sequence, then decodes the kDecodeTokens that fill the context.
// BadInput if the context is too short for that; a Failure if the logits are not finite.
BenchmarkResult benchmark(Engine& engine, const BenchmarkOptions& options);

}  // namespace volley
