#include "planner/cost/costs.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace volley {

std::string_view part_name(Part part) {
  constexpr std::array<std::string_view, kParts> kNames{"hyper_connections", "projections",  "experts",  "recurrence",
                                                        "attention",         "output_head",  "launches", "collectives",
                                                        "stage_hops",        "expert_misses"};
  return kNames[static_cast<size_t>(part)];
}

double Times::total() const { return std::accumulate(seconds.begin(), seconds.end(), 0.0); }

Part Times::largest() const { return static_cast<Part>(std::ranges::max_element(seconds) - seconds.begin()); }

void Times::add(const Times& other, double factor) {
  for (size_t part = 0; part < kParts; ++part) seconds[part] += factor * other.seconds[part];
}

const CostInfo& info(Cost cost) {
  using enum Unit;
  using enum Part;
  using enum Scale;
  static constexpr std::array<CostInfo, kCosts> kInfo{{
      {"step_us", kEvents, kLaunches, 100},
      {"launch_us", kEvents, kLaunches, 3},
      {"blocks_launch_us", kEvents, kLaunches, 1},
      {"hyper_bytes", kBytes, kHyperConnections, 1.2},
      {"dense_bytes", kBytes, kProjections, 1.2},
      {"dense_unpack", kFp32Flops, kProjections, 4},
      {"dense_blocks", kFp32Flops, kProjections, 15},
      {"dense_block_planes", kFp32Flops, kProjections, 4},
      {"dense_block_bytes", kBytes, kProjections, 1.2},
      {"head_bytes", kBytes, kHead, 1.1},
      {"head_blocks", kFp32Flops, kHead, 30},
      {"head_block_bytes", kBytes, kHead, 0.6},
      {"expert_bytes", kBytes, kExperts, 1.2},
      {"expert_unpack", kFp32Flops, kExperts, 4},
      {"expert_blocks", kFp32Flops, kExperts, 4},
      {"expert_grids", kFp32Flops, kExperts, 1},
      {"expert_dp4a", kFp32Flops, kExperts, 4},
      {"state_bytes", kBytes, kRecurrence, 1.5},
      {"kv_bytes", kBytes, kAttention, 3},
      {"index_bytes", kBytes, kAttention, 6},
      {"plain_launch_us", kEvents, kLaunches, 3},
      {"plain_bytes", kBytes, kProjections, 1.2},
      {"plain_blocks", kFp32Flops, kProjections, 15},
      {"plain_block_bytes", kBytes, kProjections, 1.2},
      {"plain_kv_bytes", kBytes, kAttention, 3},
      {"draft_pass_us", kEvents, kLaunches, 50},
      {"prefill_row_us", kEvents, kLaunches, 5, kPrefill},
      {"prefill_launch_us", kEvents, kLaunches, 5, kPrefill},
      {"prefill_residual_bytes", kBytes, kHyperConnections, 1.5, kPrefill},
      {"prefill_dense_bytes", kBytes, kProjections, 1, kPrefill},
      {"prefill_dense_flops", kTensorFlops, kProjections, 3, kPrefill},
      {"prefill_dense_blocks", kTensorFlops, kProjections, 0.5, kPrefill},
      {"prefill_expert_bytes", kBytes, kExperts, 1, kPrefill},
      {"prefill_expert_unpack", kFp32Flops, kExperts, 4, kPrefill},
      {"prefill_expert_blocks", kFp32Flops, kExperts, 4, kPrefill},
      {"prefill_expert_grids", kFp32Flops, kExperts, 6, kPrefill},
      {"prefill_expert_flops", kTensorFlops, kExperts, 3, kPrefill},
      {"prefill_scan_row_us", kEvents, kRecurrence, 0.1, kPrefill},
      {"prefill_scan_flops", kFp32Flops, kRecurrence, 3, kPrefill},
      {"prefill_attention_flops", kTensorFlops, kAttention, 10, kPrefill},
      {"prefill_index_flops", kTensorFlops, kAttention, 10, kPrefill},
      {"prefill_dense_unpack", kFp32Flops, kProjections, 2, kPrefill},
      {"prefill_plain_flops", kTensorFlops, kProjections, 3, kPrefill},
      {"prefill_unselected_flops", kTensorFlops, kAttention, 10, kPrefill},
      {"prefill_streamed_flops", kTensorFlops, kProjections, 2, kPrefill},
      {"prefill_short_flops", kTensorFlops, kProjections, 1, kPrefill},
      {"prefill_expert_tiles", kFp32Flops, kExperts, 2, kPrefill},
      {"batch_step_us", kEvents, kLaunches, 100, kBatch},
      {"batch_row_us", kEvents, kLaunches, 0.3, kRow},
      {"batch_draft_pass_us", kEvents, kLaunches, 50, kBatch},
      {"batch_logit_bytes", kBytes, kHead, 4, kRow},
      {"batch_residual_bytes", kBytes, kHyperConnections, 2, kRow},
      {"batch_expert_bytes", kBytes, kExperts, 1.2, kExpert},
      {"batch_expert_unpack", kFp32Flops, kExperts, 2, kExpert},
      {"batch_expert_blocks", kFp32Flops, kExperts, 4, kExpert},
      {"batch_expert_grids", kFp32Flops, kExperts, 5, kExpert},
      {"batch_expert_q2", kFp32Flops, kExperts, 4, kExpert},
      {"batch_expert_flops", kTensorFlops, kExperts, 3, kRow},
      {"batch_state_bytes", kBytes, kRecurrence, 1.2, kSequence},
      {"batch_kv_bytes", kBytes, kAttention, 2, kSequence},
      {"batch_plain_kv_bytes", kBytes, kAttention, 1.2, kSequence},
      {"batch_index_bytes", kBytes, kAttention, 3, kRow},
      {"guess_state_bytes", kBytes, kRecurrence, 0.3, kGuess},
      {"guess_kv_bytes", kBytes, kAttention, 1, kGuess},
      {"few_launch_us", kEvents, kLaunches, 4, kFew},
      {"ninth_row_launch_us", kEvents, kLaunches, 1, kNinthRow},
      {"few_plain_launch_us", kEvents, kLaunches, 4, kFew},
      {"few_hyper_flops", kTensorFlops, kHyperConnections, 50, kFewRow},
      {"few_dense_bytes", kBytes, kProjections, 1.1, kFew},
      {"few_dense_blocks", kFp32Flops, kProjections, 4, kFew},
      {"few_dense_unpack", kFp32Flops, kProjections, 2, kFew},
      {"few_block_planes", kFp32Flops, kProjections, 2, kFew},
      {"few_dense_flops", kTensorFlops, kProjections, 3, kFewRow},
      {"few_block_flops", kTensorFlops, kProjections, 3, kFewRow},
      {"many_launch_us", kEvents, kLaunches, 4, kMany},
      {"many_plain_launch_us", kEvents, kLaunches, 4, kMany},
      {"many_dense_bytes", kBytes, kProjections, 1.1, kMany},
      {"many_dense_blocks", kFp32Flops, kProjections, 4, kMany},
      {"many_dense_flops", kTensorFlops, kProjections, 3, kManyRow},
      {"further_dense_flops", kTensorFlops, kProjections, 2, kFurtherRow},
      {"prefill_cpu_flops", kTensorFlops, kProjections, 3, kPrefill},
      {"prefill_step_us", kEvents, kLaunches, 200, kPrefill},
      {"prompt_state_bytes", kBytes, kRecurrence, 1, kFurtherPrompt},
      {"prefill_expert_slow_tiles", kFp32Flops, kExperts, 8, kPrefill},
      {"prefill_expert_start_us", kEvents, kExperts, 1e-3, kPrefill},
      {"batch_expert_start_us", kEvents, kExperts, 1e-3, kExpert},
      {"window_state_bytes", kBytes, kRecurrence, 1, kWindow},
  }};
  return kInfo[static_cast<size_t>(cost)];
}

bool occurs_on(Cost cost, bool gpu) {
  using enum Cost;
  constexpr std::array kOfTiles{kPrefillDenseFlops,      kPrefillPlainFlops,   kPrefillStreamedFlops,
                                kPrefillShortFlops,      kPrefillDenseUnpack,  kPrefillExpertTiles,
                                kPrefillExpertSlowTiles, kPrefillExpertStarts, kPrefillStep};
  return gpu ? cost != kPrefillCpuFlops : std::ranges::count(kOfTiles, cost) == 0;
}

void share_among_families(ByCost& constants, const std::function<bool(Cost)>& known) {
  using enum Cost;
  for (const auto& [plain, usual] : {std::pair{kPlainLaunch, kLaunch},
                                     {kPlainBytes, kDenseBytes},
                                     {kPlainBlocks, kDenseBlocks},
                                     {kPlainBlockBytes, kDenseBlockBytes},
                                     {kPlainKvBytes, kKvBytes},
                                     {kPrefillCpuFlops, kPrefillDenseFlops},
                                     {kPrefillUnselectedFlops, kPrefillAttentionFlops}}) {
    if (known(usual) && !known(plain)) constants[plain] = constants[usual];
    if (known(plain) && !known(usual)) constants[usual] = constants[plain];
  }
}

ByCost starting_constants() {
  ByCost constants;
  for (const Cost cost : kAllCosts) constants[cost] = info(cost).start;
  return constants;
}

}  // namespace volley
