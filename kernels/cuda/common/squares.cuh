// Multiplies 16 x 16 tiles ("squares") in one warp, with one interface for Volta and later cards. A result can be the
// left operand of the next MMA without leaving the registers, as attention and the chunked delta rule need. Operands in
// shared memory have 16-byte aligned rows.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/mma.cuh"

namespace volley::cuda {

inline constexpr int kSquare = 16;
// Padding for a row of FP16 values in shared memory, which avoids bank conflicts.
inline constexpr int kSkew = 8;

// On Volta the four quadpairs take the four quarters of the result, and those on the right start at k = 8.
struct Quarter {
  __device__ static int top() { return (lane_index() & 4) * 2; }
  __device__ static int left() { return lane_index() & 8; }
};

namespace detail {

inline constexpr int kOperandPairs = kVoltaCode ? 8 : 4;

// On Volta a lane supplies a whole row, and loads all 16 of its values.
__device__ inline void load_line(const Half* line, uint32_t* pairs) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4 loaded = *reinterpret_cast<const uint4*>(line + (8 * i ^ Quarter::left()));
    pairs[4 * i] = loaded.x;
    pairs[4 * i + 1] = loaded.y;
    pairs[4 * i + 2] = loaded.z;
    pairs[4 * i + 3] = loaded.w;
  }
}

}  // namespace detail

struct LeftSquare {
  uint32_t pairs[detail::kOperandPairs];

  // Loads a square that is stored as [row, k].
  __device__ static LeftSquare load(const Half* square, int pitch) {
    const int lane = lane_index();
    LeftSquare result;
    if constexpr (kVoltaCode) {
      detail::load_line(square + (Quarter::top() + Quadpair::position(lane)) * pitch, result.pairs);
    } else {
      load_matrices(square + lane % 16 * pitch + lane / 16 * 8, result.pairs);
    }
    return result;
  }
};

enum class Stored { kColumnByK, kKByColumn };

template <Stored kStored>
struct RightSquare {
  uint32_t pairs[detail::kOperandPairs];

  __device__ RightSquare(const Half* square, int pitch) {
    const int lane = lane_index();
    if constexpr (!kVoltaCode && kStored == Stored::kColumnByK) {
      load_matrices(square + (lane % 8 + lane / 16 * 8) * pitch + (lane & 8), pairs);
    } else if constexpr (!kVoltaCode) {
      load_matrices_transposed(square + lane % 16 * pitch + lane / 16 * 8, pairs);
    } else if constexpr (kStored == Stored::kColumnByK) {
      detail::load_line(square + (Quarter::left() + Quadpair::position(lane)) * pitch, pairs);
    } else {
#pragma unroll
      for (int i = 0; i < detail::kOperandPairs; i += 2) {
        const int k = (2 * i ^ Quarter::left()) + lane % 4;
        const uint2 loaded = *reinterpret_cast<const uint2*>(square + k * pitch + Quarter::left() + lane / 16 * 4);
        pairs[i] = loaded.x;
        pairs[i + 1] = loaded.y;
      }
    }
  }
};

// A lane holds four columns of each of two rows. Values i and i + 1 are neighbours for even i.
struct SquareSums {
  static constexpr int kValues = 8;
  float values[kValues] = {};

  // Which of the lane's two rows holds value i.
  __device__ static constexpr int side(int i) { return i / 2 % 2; }
  __device__ static int side_row(int side) {
    const int lane = lane_index();
    return kVoltaCode ? Quarter::top() + Quadpair::sum_row(lane, 2 * side) : lane / 4 + 8 * side;
  }
  __device__ static int row(int i) { return side_row(side(i)); }
  __device__ static int column(int i) {
    const int lane = lane_index();
    return kVoltaCode ? Quarter::left() + Quadpair::sum_column(lane, i) : lane % 4 * 2 + i / 4 * 8 + i % 2;
  }

  // These two reduce over the four lanes that hold a row.
  __device__ static float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
    return fmaxf(x, __shfl_xor_sync(kAllLanes, x, kVoltaCode ? 8 : 1));
  }
  __device__ static float row_sum(float x) {
    x += __shfl_xor_sync(kAllLanes, x, 2);
    return x + __shfl_xor_sync(kAllLanes, x, kVoltaCode ? 8 : 1);
  }

  template <Stored kStored>
  __device__ void add(const LeftSquare& left, const RightSquare<kStored>& right) {
    const uint32_t* a = left.pairs;
    const uint32_t* b = right.pairs;
    if constexpr (kVoltaCode) {
#pragma unroll
      for (int i = 0; i < detail::kOperandPairs; i += 2) {
        if constexpr (kStored == Stored::kColumnByK) {
          mma_m8n8k4(values, a[i], a[i + 1], b[i], b[i + 1]);
        } else {
          mma_m8n8k4_by_rows(values, a[i], a[i + 1], b[i], b[i + 1]);
        }
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float d[4] = {values[4 * half], values[4 * half + 1], values[4 * half + 2], values[4 * half + 3]};
        mma_m16n8k16(d, a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[4 * half + i] = d[i];
      }
    }
  }

  // kInRange promises that FP16 holds the values, which saves the step that makes an overflow NaN.
  template <bool kInRange = false>
  __device__ LeftSquare rounded() const {
    uint32_t own[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own[i] = kInRange ? as_bits(__floats2half2_rn(values[2 * i], values[2 * i + 1]))
                        : pack_operands(values[2 * i], values[2 * i + 1]);
    }
    LeftSquare result;
    if constexpr (kVoltaCode) {
      // A lane supplies one whole row: it trades its other row for more of this one, then takes the other quarter's.
      const bool second = (lane_index() & 2) != 0;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t traded = __shfl_xor_sync(kAllLanes, second ? own[i] : own[i + 1], 2);
        result.pairs[i] = second ? traded : own[i];
        result.pairs[i + 1] = second ? own[i + 1] : traded;
      }
#pragma unroll
      for (int i = 4; i < detail::kOperandPairs; ++i)
        result.pairs[i] = __shfl_xor_sync(kAllLanes, result.pairs[i - 4], 8);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.pairs[i] = own[i];
    }
    return result;
  }
};

}  // namespace volley::cuda
