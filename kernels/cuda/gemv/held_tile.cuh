// For small matrices and up to eight input rows: a warp decodes all its weights into registers before the wait.
#pragma once

#include "kernels/cuda/gemv/tile.cuh"

namespace volley::cuda {

inline constexpr int kHeldStepCols = kRowLanes * kChunkWeights;
// F16, F32, int8 and Q8_0. Other packings take the slow reader.
inline constexpr int kHeldReaders = static_cast<int>(WeightReader::kCompiled) + 1;
static_assert(kCompiledPackings[0].packing == kQ8ZeroPacking);

inline Weights held_weights(const Matrix& matrix) {
  const WeightReader reader = choose_reader(matrix.format, matrix.cols);
  return {matrix, reader > WeightReader::kCompiled ? WeightReader::kAnyPacking : reader};
}

// A warp's weights: kSteps steps of one tile, with zeros from `end_col` on.
template <int kSteps>
struct HeldTile {
  Chunk steps[kSteps][2];

  __device__ __forceinline__ HeldTile(const Weights& weights, int first_row, int spacing, uint32_t first_col,
                                      int end_col) {
    with_reader<kHeldReaders>(weights.reader, [&]<class Reader>(std::type_identity<Reader>) {
      static_assert(Reader::kChunks == 1);
      constexpr int kTogether = Reader::kRegisters <= 2 * kChunkPairs ? kSteps : 1;
      Reader reader(weights);
      reader.move(weights, false, row_of_lane(first_row, weights.matrix.rows, spacing));
      const uint32_t slab = first_col / kChunkWeights + TileSums::slab();
#pragma unroll
      for (int first = 0; first < kSteps; first += kTogether) {
        typename Reader::Raw raw[kTogether] = {};
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (static_cast<int>(slab) * kChunkWeights + (first + i) * kHeldStepCols < end_col)
            reader.fetch(slab, (first + i) * kRowLanes, raw[i]);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) reader.decode(raw[i], 0, steps[first + i]);
      }
    });
  }

  // inputs[2 * step] and the next are the lane's chunk of a step. It stores the sums as [input row][16 outputs].
  __device__ __forceinline__ void multiply(const uint4 (&inputs)[2 * kSteps], int rows, float* target) const {
    TileSums sums;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) add_eight(sums, steps[i / 2], i % 2, inputs[i]);
    sums.for_each(rows, [&](int row, int pair, float2 both) {
      reinterpret_cast<float2*>(target + row * kGemvTile)[pair] = both;
    });
  }

  // The same for `rows` rows of `cols` inputs in shared memory, from column `first_col` on.
  __device__ __forceinline__ void multiply(int offset, int stride, int rows, int first_col, int cols,
                                           float* target) const {
    const auto* x = shared_at<uint4>(offset + min(TileSums::pair(), rows - 1) * stride +
                                     input_place(first_col + TileSums::slab() * kChunkWeights));
    uint4 inputs[2 * kSteps];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      inputs[i] = first_col + i / 2 * kHeldStepCols < cols
                      ? x[input_place(i / 2 * kHeldStepCols) / sizeof(uint4) + i % 2]
                      : uint4{};
    }
    multiply(inputs, rows, target);
  }
};

}  // namespace volley::cuda
