#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

// The cost model is linear: a step takes the sum, over kinds of work, of the amount times a constant of the device.
namespace volley {

// Where a token's time goes.
enum class Part : uint8_t {
  kHyperConnections,
  kProjections,
  kExperts,
  kRecurrence,
  kAttention,
  kHead,
  kLaunches,
  kCollectives,
  kHops,
  kMisses,
};
inline constexpr size_t kParts = 10;

// "hyper_connections", "stage_hops".
std::string_view part_name(Part part);

// In seconds.
struct Times {
  std::array<double, kParts> seconds{};

  double& operator[](Part part) { return seconds[static_cast<size_t>(part)]; }
  double operator[](Part part) const { return seconds[static_cast<size_t>(part)]; }
  double total() const;
  Part largest() const;
  void add(const Times& other, double factor = 1);
};

enum class Cost : uint8_t {
  kStep,
  kLaunch,
  kBlocksLaunch,
  kHyperBytes,
  kDenseBytes,
  kDenseUnpack,
  kDenseBlocks,
  kDenseBlockPlanes,
  kDenseBlockBytes,
  kHeadBytes,
  kHeadBlocks,
  kHeadBlockBytes,
  kExpertBytes,
  kExpertUnpack,
  kExpertBlocks,
  kExpertGrids,
  kExpertDp4a,
  kStateBytes,
  kKvBytes,
  kIndexBytes,
  kPlainLaunch,  // plain: in a model with one residual stream, which has no short kernels to read weights behind
  kPlainBytes,
  kPlainBlocks,
  kPlainBlockBytes,
  kPlainKvBytes,
  kDraftPass,
  kPrefillRow,
  kPrefillLaunch,
  kPrefillResidual,
  kPrefillDenseBytes,
  kPrefillDenseFlops,
  kPrefillDenseBlocks,
  kPrefillExpertBytes,
  kPrefillExpertUnpack,
  kPrefillExpertBlocks,
  kPrefillExpertGrids,
  kPrefillExpertFlops,
  kPrefillScanRow,
  kPrefillScanFlops,
  kPrefillAttentionFlops,
  kPrefillIndexFlops,
  kPrefillDenseUnpack,
  kPrefillPlainFlops,
  kPrefillUnselectedFlops,
  kPrefillStreamedFlops,
  kPrefillShortFlops,
  kPrefillExpertTiles,
  kBatchStep,
  kBatchRow,
  kBatchDraftPass,
  kBatchLogitBytes,
  kBatchResidualBytes,
  kBatchExpertBytes,
  kBatchExpertUnpack,
  kBatchExpertBlocks,
  kBatchExpertGrids,
  kBatchExpertQ2,
  kBatchExpertFlops,
  kBatchStateBytes,
  kBatchKvBytes,
  kBatchPlainKvBytes,
  kBatchIndexBytes,
  kGuessStateBytes,
  kGuessKvBytes,
  kFewLaunch,
  kNinthRowLaunch,
  kFewPlainLaunch,
  kFewHyperFlops,
  kFewDenseBytes,
  kFewDenseBlocks,
  kFewDenseUnpack,
  kFewBlockPlanes,
  kFewDenseFlops,
  kFewBlockFlops,
  kManyLaunch,
  kManyPlainLaunch,
  kManyDenseBytes,
  kManyDenseBlocks,
  kManyDenseFlops,
  kFurtherDenseFlops,
  kPrefillCpuFlops,
  kPrefillStep,
  kPromptStateBytes,
  kPrefillExpertSlowTiles,
  kPrefillExpertStarts,
  kBatchExpertStarts,
  kWindowStateBytes,
};
inline constexpr size_t kCosts = 87;

// What an amount counts. A constant for events is in microseconds; the others multiply the time at the device's peak.
enum class Unit : uint8_t { kEvents, kBytes, kTensorFlops, kFp32Flops };

// The steps in which a kind of work occurs, and what its amount is multiplied by there.
enum class Scale : uint8_t {
  kOneRow,
  kPrefill,
  kFurtherPrompt,  // each that a step has beyond its first
  kBatch,          // once in a decode step of several rows, to which the rest belong too
  kRow,
  kSequence,
  kGuess,
  kWindow,  // each sequence that verifies guesses
  kExpert,  // the distinct ones that a layer uses
  kFew,     // once, in a step of up to kFewRows
  kFewRow,
  kNinthRow,  // once, in such a step whose rows take two MMAs
  kMany,
  kManyRow,  // up to kLargeTileRows
  kFurtherRow,
};
// From this many rows on, a GEMM takes the large tiles and costs less for each.
inline constexpr int kLargeTileRows = 128;
inline constexpr size_t kScales = 15;

struct CostInfo {
  std::string_view name;  // in a device file
  Unit unit;
  Part part;
  double start;  // its value before a fit, which it keeps if the measurements say nothing about it
  Scale scale = Scale::kOneRow;
};

const CostInfo& info(Cost cost);
inline bool for_one_row(Cost cost) { return info(cost).scale == Scale::kOneRow; }
inline bool for_prefill(Cost cost) { return info(cost).scale == Scale::kPrefill; }

// A GPU pads a prompt's rows to whole tiles and pays for filling them. A CPU multiplies just the rows.
bool occurs_on(Cost cost, bool gpu);

// A number for each kind of work: amounts, or a device's constants.
struct ByCost {
  std::array<double, kCosts> values{};

  double& operator[](Cost cost) { return values[static_cast<size_t>(cost)]; }
  double operator[](Cost cost) const { return values[static_cast<size_t>(cost)]; }
  friend bool operator==(const ByCost&, const ByCost&) = default;
};

ByCost starting_constants();
// A CPU runs the same loops for every family. So of a constant and its plain form, one that is `known` serves for both.
void share_among_families(ByCost& constants, const std::function<bool(Cost)>& known);

inline constexpr std::array<Cost, kCosts> kAllCosts = [] {
  std::array<Cost, kCosts> costs{};
  for (size_t index = 0; index < kCosts; ++index) costs[index] = static_cast<Cost>(index);
  return costs;
}();

}  // namespace volley
