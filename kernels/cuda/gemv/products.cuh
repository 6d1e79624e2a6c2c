// The arithmetic of a GEMV's warp. multiply() takes the weights of a step, whose inputs lie `place` bytes into their
// rows in shared memory. flush() stores a tile's sums as [input row][16 outputs], and starts again from zero.
// store_inputs() puts four or eight inputs into the row at `offset`, which has `cols`; a whole warp calls it if they do
// not end there.
#pragma once

#include <type_traits>

#include "kernels/cuda/gemv/tile.cuh"

namespace volley::cuda {

__device__ inline void keep_sums(float* row, int pair, float2 sums, bool adds) {
  float2& kept = reinterpret_cast<float2*>(row)[pair];
  kept = adds ? float2{kept.x + sums.x, kept.y + sums.y} : sums;
}

// kHalves is 2 for more than eight input rows.
template <class Reader, int kHalves>
class RowsProduct {
 public:
  // The inputs start at `offset`. Lanes past the last row repeat it, and feed sums that nobody reads.
  __device__ RowsProduct(int offset, int stride, int rows) : rows_(rows) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      inputs_[half] = offset + min(TileSums::pair() + half * kMmaColumns, rows - 1) * stride +
                      input_place(TileSums::slab() * Reader::kChunks * kChunkWeights);
    }
  }

  template <class Piece>
  __device__ static void store_inputs(int offset, uint32_t col, int /*cols*/, Piece pairs) {
    *shared_at<Piece>(offset + input_place(col)) = pairs;
  }

  __device__ __forceinline__ void multiply(const Reader& reader, const typename Reader::Raw& raw, int place) {
#pragma unroll
    for (int chunk = 0; chunk < Reader::kChunks; ++chunk) {
      Chunk weights[2];
      reader.decode(raw, chunk, weights);
#pragma unroll
      for (int j = 0; j < 2 * kHalves; ++j)
        add_eight(sums_[j % kHalves], weights, j / kHalves,
                  shared_at<uint4>(inputs_[j % kHalves] + place)[2 * chunk + j / kHalves]);
    }
  }

  __device__ __forceinline__ void flush(float* target, bool adds) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums_[half].for_each(rows_ - half * kMmaColumns, [&](int column, int pair, float2 sums) {
        keep_sums(target + (half * kMmaColumns + column) * kGemvTile, pair, sums, adds);
      });
      sums_[half] = {};
    }
  }

 private:
  int rows_;
  int inputs_[kHalves];
  TileSums sums_[kHalves];
};

// Where a single row keeps the sum of the chunk at `col`: in the gap after its 64 inputs.
constexpr int chunk_sum_place(uint32_t col) {
  return input_place(col / 64 * 64) + static_cast<int>(64 * sizeof(Half) + col % 64 / kChunkWeights * sizeof(float));
}

// With a single input row, each lane can have the sums of its own levels, and scale those. That saves the one or two
// FP16 instructions for each pair of weights that would otherwise set the pace.
template <class Reader>
class OneRowProduct {
  static constexpr int kPlaces = Reader::kPlaces;
  static constexpr int kMapChunks = Reader::kMapChunks;

 public:
  __device__ OneRowProduct(int offset, int /*stride*/, int /*rows*/)
      : inputs_(offset + input_place(TileSums::slab() * Reader::kChunks * kChunkWeights)),
        chunk_sums_(offset + chunk_sum_place(TileSums::slab() * Reader::kChunks * kChunkWeights)) {}

  template <class Piece>
  __device__ static void store_inputs(int offset, uint32_t col, int cols, const Piece& piece) {
    constexpr int kPairs = sizeof(Piece) / sizeof(uint32_t);
    const uint32_t first_pair = col % kChunkWeights / 2;
    auto* chunk = shared_at<uint32_t>(offset + input_place(col - 2 * first_pair));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t pair = reinterpret_cast<const uint32_t*>(&piece)[i];
      chunk[place_of_pair(first_pair + i)] = pair;
      sum += __low2float(as_half2(pair)) + __high2float(as_half2(pair));
    }
    if constexpr (Reader::kHasOffset) {
      const uint32_t lanes = __funnelshift_lc(kAllLanes, 0, (cols - col) / (2 * kPairs) + lane_index());
#pragma unroll
      for (int other = 1; other < kChunkPairs / kPairs; other *= 2) sum += __shfl_xor_sync(lanes, sum, other);
      if (first_pair == 0) *shared_at<float>(offset + chunk_sum_place(col)) = sum;
    }
  }

  __device__ __forceinline__ void multiply(const Reader& reader, const typename Reader::Raw& raw, int place) {
#pragma unroll
    for (int first = 0; first < Reader::kChunks; first += kMapChunks) {
      TileSums sums[kPlaces];
#pragma unroll
      for (int chunk = first; chunk < first + kMapChunks; ++chunk) {
        Chunk levels[2];
        reader.decode_levels(raw, chunk, levels);
        if (TileSums::supplies_one_row()) x_ = *shared_at<AlignedChunk>(inputs_ + place + chunk * sizeof(Chunk));
#pragma unroll
        for (int i = 0; i < kChunkPairs; ++i) {
          if (i / kPlaces % 2 == 0)
            sums[i % kPlaces].add(levels, i, i + kPlaces, x_.pairs[place_of_pair(i)], x_.pairs[place_of_pair(i) + 1]);
        }
      }
      float2 own = sums[0].own();
#pragma unroll
      for (int i = 1; i < kPlaces; ++i) {
        const float unit = 1.0F / (1 << 8 * i / kPlaces);
        own = {fmaf(unit, sums[i].own().x, own.x), fmaf(unit, sums[i].own().y, own.y)};
      }
      Affine maps[2];
      reader.maps(raw, first, maps);
      total_ = {fmaf(maps[0].slope, own.x, total_.x), fmaf(maps[1].slope, own.y, total_.y)};
      if constexpr (Reader::kHasOffset) {
        const float sum = input_sum(chunk_sums_ + place + first * sizeof(float));
        total_ = {fmaf(maps[0].offset, sum, total_.x), fmaf(maps[1].offset, sum, total_.y)};
      }
    }
  }

  __device__ __forceinline__ void flush(float* target, bool adds) {
    const float2 sums{TileSums::over_slabs(total_.x), TileSums::over_slabs(total_.y)};
    if (TileSums::slab() == 0) keep_sums(target, TileSums::pair(), sums, adds);
    total_ = {};
  }

 private:
  struct alignas(16) AlignedChunk : Chunk {};

  // The two pairs that an MMA takes have the same factor, and their inputs lie side by side.
  __device__ static constexpr uint32_t place_of_pair(uint32_t i) {
    return i / (2 * kPlaces) * (2 * kPlaces) + i % kPlaces * 2 + i / kPlaces % 2;
  }

  __device__ static float input_sum(int place) {
    if (kMapChunks == 1) return *shared_at<float>(place);
    const float2 both = *shared_at<float2>(place);
    return both.x + both.y;
  }

  int inputs_;
  int chunk_sums_;
  AlignedChunk x_{};
  float2 total_{};
};

// For up to kRows input rows.
template <class Reader, int kRows>
using Product =
    std::conditional_t<kRows == 1, OneRowProduct<Reader>, RowsProduct<Reader, ceil_div(kRows, kMmaColumns)>>;

// A warp's weights go straight into registers, a batch of steps at a time. There is room for two batches.
template <class Reader>
class WeightBatch {
 public:
  static constexpr int kSteps = std::clamp(22 / Reader::kRegisters, 1, kMostBatchSteps);
  static constexpr int kSlabCols = Reader::kChunks * kChunkWeights;
  static constexpr int kStepCols = kRowLanes * kSlabCols;
  static constexpr int kCols = kSteps * kStepCols;

  __device__ explicit WeightBatch(const Weights& weights) : weights_(weights), reader_(weights) {}

  __device__ __forceinline__ void move(bool second, int first_row, int end_row) {
    reader_.move(weights_, second, row_of_lane(first_row, end_row));
  }

  // Starts the loads. From `end_col` on a lane keeps its earlier weights, which are multiplied by zeros or not at all.
  // They share a scoreboard with those of any other batch: waiting for the oldest waits for the newest.
  __device__ __forceinline__ void fetch(uint32_t first_col, int end_col) {
    const uint32_t slab = first_col / kSlabCols + TileSums::slab();
    const int left = end_col - static_cast<int>(slab * kSlabCols);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i * kStepCols < left) reader_.fetch(slab, i * kRowLanes, steps_[i]);
    }
  }

  // Multiplies by the inputs from column `col` on, as far as `cols` of them go.
  template <class AnyProduct>
  __device__ __forceinline__ void multiply(AnyProduct& product, uint32_t col, int cols) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i > 0 && i * kStepCols >= cols) break;
      product.multiply(reader_, steps_[i], col / 64 * input_place(64) + input_place(i * kStepCols));
    }
  }

 private:
  const Weights& weights_;
  Reader reader_;
  typename Reader::Raw steps_[kSteps] = {};
};

}  // namespace volley::cuda
