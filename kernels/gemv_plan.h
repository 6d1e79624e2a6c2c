#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/architecture.h"
#include "kernels/formats/matrix.h"
#include "kernels/formats/packings.h"

// The choices of the GPU's GEMV for 1 to 16 rows (kernels/cuda/gemv), as pure functions of sizes, format and
// architecture: which code reads the weights, and which block and warp take which of them.
namespace volley {

// A warp multiplies a tile of this many matrix rows. Four lanes share the columns of each two of them.
inline constexpr int kGemvTile = 16;
inline constexpr int kRowLanes = 4;
// The input rows that one MMA takes.
inline constexpr int kMmaColumns = 8;
// The steps whose weights a warp fetches at once, if its registers hold them.
inline constexpr int kMostBatchSteps = 2;
// Room for the largest grid of an IQ type.
inline constexpr int kGridBytes = 8 << 10;

// A packing that a reader is compiled for. Unless it is exact, only its types of code and factor are constants.
struct CompiledPacking {
  Packing packing;
  bool exact = true;

  // The consecutive chunks of a row that a lane decodes at a time. Short codes come in twos, which share their scales.
  constexpr int chunks() const { return packing.code_bytes() == 16 ? 1 : 2; }
  constexpr bool uses_grid() const { return packing.code >= CodeType::kIq3S; }
};

inline constexpr auto kCompiledPackings = std::to_array<CompiledPacking>({
    {kQ8ZeroPacking},
    {kQ4KPacking},
    {kQ6KPacking},
    {kQ2ZeroPacking},
    {kQ5KPacking},
    {kQ3KPacking},
    {kQ2KPacking},
    {kIq4NlPacking},
    {kIq4XsPacking},
    {kIq3SPacking},
    {kIq3XxsPacking},
    {kIq2SPacking},
    {kIq2XsPacking},
    {kIq2XxsPacking},
    {kIq1MPacking},
    {kIq1SPacking},
    {kNvfp4Packing},
    {kMxfp4Packing},
    {kMxfp8Packing},
    {{.code = CodeType::kBits4}, false},
    {{.code = CodeType::kBits4, .factor = FactorType::kBytePair}, false},
    {{.code = CodeType::kBits5}, false},
    {{.code = CodeType::kBits8}, false},
    {{.code = CodeType::kBits8, .factor = FactorType::kBytePair}, false},
    {{.code = CodeType::kE4m3}, false},
});

// The code that reads a matrix. kCompiled + i is for kCompiledPackings[i]. kAnyPacking is slow, and is left with the
// packed rows and groups that are not whole pairs of chunks.
enum class WeightReader : uint8_t { kF16, kF32, kInt8, kAnyPacking, kCompiled };

// For a matrix whose rows are multiplied `cols` columns at a time.
WeightReader choose_reader(MatrixFormat format, int cols);

// A gap after every 64 inputs spreads the loads of a row's lanes over the banks.
constexpr int input_place(uint32_t col) { return static_cast<int>(2 * col + col / 64 * 16); }

// The bytes between rows of `cols` inputs in shared memory, which put the lanes that load together in different banks.
int input_stride(const Architecture& architecture, WeightReader reader, int cols);

// Volta's sums, and those of a second MMA's rows, take further registers.
constexpr int most_gemv_warps(bool volta, int rows) { return 20 - (volta ? 4 : 0) - (rows > kMmaColumns ? 4 : 0); }

struct GemvMatrixShape {
  WeightReader reader;
  int rows;
  size_t row_bytes;  // of all slots
  int slots = 1;     // 2 for a gate and its up matrix, whose rows a block takes together
};

// A block takes some rows of one matrix, and keeps a window of the input columns in shared memory. Each warp of a team
// multiplies its own slice of the window by one tile after another, and the teams take the tiles in turn.
struct GemvPlan {
  std::vector<int> block_rows;  // of each matrix: whole row groups
  int teams = 0;
  int parts = 0;  // the warps of a team
  int slice_cols = 0;
  int windows = 0;
  // In bytes. The grid of an IQ type comes first, then the inputs, then each part's sums.
  int input_offset = 0;
  int input_stride = 0;
  int sums_offset = 0;
  int shared_bytes = 0;
  int shared_percent = 0;  // of an SM's
};

// For matrices of `cols` columns, none of them empty, and `rows` input rows.
GemvPlan plan_gemv(const Architecture& architecture, std::span<const GemvMatrixShape> matrices, int cols, int rows);

}  // namespace volley
