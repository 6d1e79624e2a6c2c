// Weight fragments, one class for each format. A fragment is one lane's view of a weight matrix: four adjacent outputs,
// read kChunks chunks of inputs at a time. fetch() loads them and decode() dequantizes them to FP16, and that is all
// that the expert GEMV and the GEMMs know of a format. Outputs past the end of the matrix repeat valid ones.
// kRegisters is about what one fetch holds. prefetch(chunk) brings a later fetch into L2, and all lanes of a warp must
// call it.
//
// A fragment that names its packing, as kKnown, also gives a chunk's levels() in LevelForm::kBiased, and the maps()
// that take them to weights. next_tile() moves it kWarpOutputs outputs on, which must all exist.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/decoders.cuh"
#include "kernels/formats/packings.h"
#include "kernels/ops/awq_m1.h"

namespace volley::cuda {

inline constexpr int kFragmentOutputs = 4;
// A warp holds eight fragments, and four lanes share the inputs of each.
inline constexpr int kWarpOutputs = 32;
inline constexpr int kWarpFragments = kWarpOutputs / kFragmentOutputs;
inline constexpr int kLanesPerFragment = 4;

struct FragmentChunk {
  Chunk outputs[kFragmentOutputs];
};

// A matrix whose PackedMatrix is computed on the host. As a kernel argument that costs no registers.
struct FragmentMatrix {
  Matrix plain;
  PackedMatrix packed;

  constexpr FragmentMatrix(const Matrix& matrix = {}) : plain(matrix), packed(matrix) {}
};

// The fragment of an F16, F32 or int8 matrix. It keeps 32-bit row numbers, since a decoder for each output would take
// twice the registers.
template <class Decoder>
class MatrixFragment {
 public:
  static constexpr int kChunks = 1;
  static constexpr int kRegisters = kFragmentOutputs * Decoder::kFetchRegisters;
  struct Raw {
    typename Decoder::Raw outputs[kFragmentOutputs];
  };

  __device__ MatrixFragment(const FragmentMatrix& matrix, int first_output)
      : MatrixFragment(matrix.plain, first_output, false) {}
  // If `interleaved`, outputs alternate between the two halves of the matrix.
  __device__ MatrixFragment(const Matrix& matrix, int first_output, bool interleaved)
      : matrix_(matrix),
        row_chunks_(ceil_div(matrix.cols, kChunkWeights)),
        row_scales_(matrix.scales_per_row()),
        group_of_(matrix.format.group) {
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
      const int output = min(first_output + i, matrix.rows - 1);
      rows_[i] = interleaved ? output / 2 + output % 2 * (matrix.rows / 2) : output;
    }
  }

  __device__ Raw fetch(int chunk) const {
    // Otherwise the compiler takes the products out of the caller's loop, and keeps a register for each.
    uint32_t row_chunks = row_chunks_;
    uint32_t row_scales = row_scales_;
    asm volatile("" : "+r"(row_chunks), "+r"(row_scales));
    Raw raw;
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
      const uint32_t position = rows_[i] * row_chunks + chunk;
      if constexpr (std::is_same_v<Decoder, Int8Decoder>) {
        raw.outputs[i] = {load_streaming(reinterpret_cast<const uint4*>(matrix_.codes) + position),
                          load_weights(matrix_.scales + (rows_[i] * row_scales + group_of_(chunk)))};
      } else {
        raw.outputs[i] = Decoder(matrix_, 0).fetch(position);
      }
    }
    return raw;
  }
  // Does nothing: with four separate addresses, prefetching was measured to cost more than it gains.
  __device__ void prefetch(int /*chunk*/) const {}
  __device__ FragmentChunk decode(const Raw& raw, int /*chunk*/) const {
    FragmentChunk result;
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) result.outputs[i] = Decoder::decode(raw.outputs[i]);
    return result;
  }

 protected:
  Matrix matrix_;
  uint32_t row_chunks_;
  uint32_t row_scales_;
  GroupOfChunk group_of_;
  uint32_t rows_[kFragmentOutputs];
};

// The same for int8 whose groups are whole steps of four chunks, with a fragment's lanes side by side. Each lane loads
// the scale of one output, since the scales' loads would otherwise cost L1 as much as the codes'.
class Int8StepFragment : public MatrixFragment<Int8Decoder> {
 public:
  struct Raw {
    uint4 codes[kFragmentOutputs];
    float scale;
  };

  __device__ Int8StepFragment(const FragmentMatrix& matrix, int first_output)
      : MatrixFragment(matrix, first_output),
        scales_(matrix_.scales + min(first_output + lane_index() % kLanesPerFragment, matrix_.rows - 1) * row_scales_) {
  }

  __device__ Raw fetch(int chunk) const {
    Raw raw;
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i)
      raw.codes[i] = load_streaming(reinterpret_cast<const uint4*>(matrix_.codes) + (rows_[i] * row_chunks_ + chunk));
    raw.scale = load_weights(scales_ + group_of_(chunk));
    return raw;
  }
  __device__ FragmentChunk decode(const Raw& raw, int /*chunk*/) const {
    const uint32_t own = Int8Decoder::factor_of(raw.scale);
    FragmentChunk result;
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i)
      result.outputs[i] = Int8Decoder::decode(raw.codes[i], __shfl_sync(kAllLanes, own, i, kLanesPerFragment));
    return result;
  }

 private:
  const float* scales_;
};

// The fragment of a packed matrix: one row group, whose code records have kWords words. The MX types need kMx, since
// their branch would cost the other packings registers.
template <int kWords, bool kMx = false>
class PackedFragment {
 public:
  static_assert(kFragmentOutputs == kRowGroupSize);
  static constexpr int kChunks = 1;
  static constexpr int kRegisters = 4 * kWords + 16;  // with those that describe the packing
  struct Raw {
    uint4 codes[kWords];
    uint2 extras[2];
    uint32_t factors[2];
    uint2 scales[2];
  };

  // `grid` has the code's grid_words, if it has any.
  __device__ PackedFragment(const PackedMatrix& matrix, const std::byte* row_group, const uint32_t* grid)
      : matrix_(matrix), row_group_(row_group), grid_(grid) {}
  __device__ PackedFragment(const PackedMatrix& matrix, int first_output, const uint32_t* grid)
      : PackedFragment(matrix, matrix.row_group_of(first_output), grid) {}
  __device__ PackedFragment(const FragmentMatrix& matrix, int first_output)
      : PackedFragment(matrix.packed, first_output, global_grid(matrix.packed.packing.code)) {}

  __device__ Raw fetch(int chunk) const {
    Raw raw{};
    // They go through L1 only if the loads share sectors.
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      raw.codes[i] = kWords == 1 ? load_streaming(codes(chunk)) : load_weights(codes(chunk) + i);
    load(extras(chunk), extra_stride(), raw.extras);
    load(factors(chunk), matrix_.factor_stride, raw.factors);
    load(scales(chunk), matrix_.scale_stride, raw.scales);
    return raw;
  }

  __device__ void next_tile() { row_group_ += kWarpFragments * matrix_.row_group.bytes; }

  __device__ void prefetch(int chunk) const {
#pragma unroll
    for (int i = 0; i < kWords; i += 2) prefetch_to_l2(codes(chunk) + i);
    prefetch_to_l2(scales(chunk));
    if (matrix_.factor_stride > 0) prefetch_to_l2(factors(chunk));
    if (extra_stride() > 0) prefetch_to_l2(extras(chunk));
  }

  __device__ __forceinline__ FragmentChunk decode(const Raw& raw, int /*chunk*/) const {
    __half2 own[kFragmentOutputs];
    decode_maps<kMx>(matrix_.packing, matrix_.gains, Records{raw, matrix_}, own);
    FragmentChunk result = levels<LevelForm::kExact>(raw);
    apply_maps(own, result.outputs);
    return result;
  }
  template <LevelForm kForm = LevelForm::kBiased>
  __device__ __forceinline__ FragmentChunk levels(const Raw& raw) const {
    FragmentChunk result;
    decode_levels<kWords, kForm>(matrix_.packing, grid_, Records{raw, matrix_}, result.outputs);
    return result;
  }
  __device__ __forceinline__ void maps(const Raw& raw, Affine (&out)[kFragmentOutputs]) const {
    const Packing& packing = matrix_.packing;
    if (packing.factor == FactorType::kNone && packing.scale == ScaleType::kHalf) {
      return for_each_index<kFragmentOutputs>([&](int i) {
        const __half2 two = as_half2(Records::at(raw.scales, i / 2));
        out[i] = {level_divisor(packing.code) * (i % 2 == 0 ? __low2float(two) : __high2float(two))};
      });
    }
    __half2 own[kFragmentOutputs];
    decode_maps<kMx>(packing, matrix_.gains, Records{raw, matrix_}, own);
    for_each_index<kFragmentOutputs>([&](int i) { out[i] = {__low2float(own[i]), __high2float(own[i])}; });
  }

 private:
  struct Records {
    const Raw& raw;
    const PackedMatrix& matrix;

    __device__ static uint32_t at(const uint2 (&words)[2], int i) {
      return i % 2 == 0 ? words[i / 2].x : words[i / 2].y;
    }

    template <int>
    __device__ uint32_t code(int output, int word) const {
      const int i = kWords * output + word;
      const uint4 four = raw.codes[i / 4];
      return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
    }
    __device__ uint32_t short_extra(int output) const { return at(raw.extras, output / 2) >> (output % 2 * 16); }
    __device__ uint32_t word_extra(int output) const { return at(raw.extras, output); }
    __device__ uint32_t factor(int output) const {
      return levels::permute(raw.factors[0], raw.factors[1],
                             0x10 + 0x11 * output * (matrix.factor_stride / kFragmentOutputs));
    }
    __device__ uint32_t scale(int output) const {
      const uint32_t selector = matrix.scale_stride == 4 * kFragmentOutputs ? 0x7654
                                : output % 2 == 0                           ? 0x1010
                                                                            : 0x3232;
      return levels::permute(at(raw.scales, output / 2), at(raw.scales, output), selector);
    }
  };

  // The four records fill none, one or both of `parts`.
  template <class T>
  __device__ static void load(const std::byte* records, uint32_t bytes, T (&parts)[2]) {
    struct alignas(2 * sizeof(T)) Both {
      T first, second;
    };
    if (bytes > sizeof(T)) {
      const Both both = load_weights(reinterpret_cast<const Both*>(records));
      parts[0] = both.first;
      parts[1] = both.second;
    } else if (bytes > 0) {
      parts[0] = load_weights(reinterpret_cast<const T*>(records));
    }
  }

  __device__ uint32_t extra_stride() const { return kWords == 4 ? 0 : matrix_.extra_stride; }
  __device__ const uint4* codes(uint32_t chunk) const {
    return reinterpret_cast<const uint4*>(row_group_) + kWords * chunk;
  }
  __device__ const std::byte* extras(uint32_t chunk) const {
    return row_group_ + (matrix_.row_group.extras + chunk * extra_stride());
  }
  __device__ const std::byte* factors(int chunk) const {
    return row_group_ + (matrix_.row_group.factors + matrix_.factor_of(chunk) * matrix_.factor_stride);
  }
  __device__ const std::byte* scales(int chunk) const {
    return row_group_ + (matrix_.row_group.scales + matrix_.scale_of(chunk) * matrix_.scale_stride);
  }

  PackedMatrix matrix_;
  const std::byte* row_group_;
  const uint32_t* grid_;
};

// The fragment of a matrix in a low-bit packing: one row group.
class LowBitFragment {
 public:
  static constexpr int kChunks = 1;
  static constexpr int kRegisters = 12;
  struct Raw {
    uint2 indices;
    uint32_t extras[2];  // records of one byte fill only the first
    uint32_t factors;
    uint2 scales;
  };

  // `grid` has the code's low_bit_grid.
  __device__ LowBitFragment(const PackedMatrix& matrix, const std::byte* row_group, const uint32_t* grid)
      : matrix_(matrix), row_group_(row_group), grid_(grid) {}
  // Reads the grid from global memory.
  __device__ LowBitFragment(const PackedMatrix& matrix, const std::byte* row_group)
      : LowBitFragment(matrix, row_group, global_low_bit_grid(matrix.packing.code)) {}
  __device__ LowBitFragment(const FragmentMatrix& matrix, int first_output)
      : LowBitFragment(matrix.packed, matrix.packed.row_group_of(first_output)) {}

  __device__ Raw fetch(int chunk) const {
    Raw raw{};
    raw.indices = load_weights(indices(chunk));
    raw.extras[0] = load_weights(extras(chunk));
    if (matrix_.extra_stride > sizeof(uint32_t)) raw.extras[1] = load_weights(extras(chunk) + 1);
    raw.factors = load_short_weights(factors(chunk));
    raw.scales = load_weights(scales(chunk));
    return raw;
  }

  __device__ void next_tile() { row_group_ += kWarpFragments * matrix_.row_group.bytes; }

  __device__ void prefetch(int chunk) const {
    prefetch_to_l2(indices(chunk));
    prefetch_to_l2(extras(chunk));
    prefetch_to_l2(factors(chunk));
    prefetch_to_l2(scales(chunk));
  }

  __device__ __forceinline__ FragmentChunk decode(const Raw& raw, int /*chunk*/) const {
    FragmentChunk result;
    const CodeType code = matrix_.packing.code;
    decode_low_bit(code, matrix_.gains, grid_, Records{raw, code == CodeType::kIq1}, result.outputs);
    return result;
  }

 protected:
  struct Records {
    const Raw& raw;
    bool byte_extras;

    __device__ uint32_t indices(int output) const { return output < 2 ? raw.indices.x : raw.indices.y; }
    __device__ static bool upper(int output) { return output % 2 != 0; }
    __device__ uint32_t extra(int output) const {
      return byte_extras ? raw.extras[0] >> (8 * output) : raw.extras[output / 2];
    }
    __device__ uint32_t factor(int output) const { return nibble_factor(raw.factors, output); }
    __device__ uint32_t scale(int output) const {
      return __byte_perm(raw.scales.x, raw.scales.y, 0x1010 + 0x2222 * output);
    }
  };

  __device__ const uint2* indices(uint32_t chunk) const { return reinterpret_cast<const uint2*>(row_group_) + chunk; }
  __device__ const uint32_t* extras(uint32_t chunk) const {
    return reinterpret_cast<const uint32_t*>(row_group_ + (matrix_.row_group.extras + chunk * matrix_.extra_stride));
  }
  __device__ const std::byte* factors(int chunk) const {
    return row_group_ + (matrix_.row_group.factors + matrix_.factor_of(chunk) * 2);
  }
  __device__ const uint2* scales(int chunk) const {
    return reinterpret_cast<const uint2*>(row_group_ + (matrix_.row_group.scales + matrix_.scale_of(chunk) * 8));
  }

  PackedMatrix matrix_;
  const std::byte* row_group_;
  const uint32_t* grid_;
};

// The same with the code as a constant.
template <CodeType kCode>
struct KnownLowBitFragment : LowBitFragment {
  static constexpr Packing kKnown{kCode, 0, ScaleType::kHalf, FactorType::kNibble};
  static constexpr int kRegisters = 5 + kKnown.extra_bytes();

  __device__ KnownLowBitFragment(const PackedMatrix& matrix, const std::byte* row_group, const uint32_t* grid)
      : LowBitFragment(matrix.knowing(Packing{kCode, 0, ScaleType::kHalf, FactorType::kNibble}), row_group, grid) {}

  __device__ __forceinline__ FragmentChunk levels(const Raw& raw) const {
    FragmentChunk result;
    decode_low_bit_levels<kCode, LevelForm::kBiased>(grid_, Records{raw, kCode == CodeType::kIq1}, result.outputs);
    return result;
  }
  // Two outputs share the instructions of decode_maps().
  __device__ __forceinline__ void maps(const Raw& raw, Affine (&out)[kFragmentOutputs]) const {
    const __half2 unit = __low2half2(as_half2(matrix_.gains));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t nibbles = __byte_perm(raw.factors << 1, raw.factors >> 3, 0x4400 + 0x1111 * i);
      const uint32_t factors =
          levels::less(insert_field<0x001E001EU>(nibbles, levels::base(0) + levels::kBothHalves), levels::base(0));
      const __half2 slopes = __hmul2(__hmul2(as_half2(factors), unit), as_half2(i == 0 ? raw.scales.x : raw.scales.y));
      out[2 * i] = {__low2float(slopes)};
      out[2 * i + 1] = {__high2float(slopes)};
    }
  }
};

// A packed fragment whose packing is a compile-time constant, for the MX types, and for the commonest others in kernels
// that dequantizing limits.
template <const Packing& kPacking>
struct KnownFragment : PackedFragment<kPacking.code_bytes() / 4, kPacking.mx()> {
  using Base = PackedFragment<kPacking.code_bytes() / 4, kPacking.mx()>;
  static constexpr Packing kKnown = kPacking;
  static constexpr int kRegisters =
      kPacking.code_bytes() + kPacking.extra_bytes() + kPacking.factor_bytes() + kPacking.scale_bytes();

  __device__ KnownFragment(const PackedMatrix& matrix, int first_output, const uint32_t* grid = nullptr)
      : Base(matrix.knowing(kKnown), first_output, grid) {}
  __device__ KnownFragment(const FragmentMatrix& matrix, int first_output)
      : KnownFragment(matrix.packed, first_output) {}
};

// Calls `visit` with the tag of the fragment that is made from a FragmentMatrix in `format` and its first output,
// in a kernel or to choose one.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ void with_fragment(MatrixFormat format, Visitor&& visit) {
  switch (format.encoding) {
    case MatrixEncoding::kF16:
      return visit(std::type_identity<MatrixFragment<F16Decoder>>{});
    case MatrixEncoding::kF32:
      return visit(std::type_identity<MatrixFragment<F32Decoder>>{});
    case MatrixEncoding::kInt8:
      return visit(std::type_identity<MatrixFragment<Int8Decoder>>{});
    case MatrixEncoding::kPacked:
      if (format.packing.low_bit()) return visit(std::type_identity<LowBitFragment>{});
      if (format.packing.mx()) {
        if (format.packing.code == CodeType::kE2m1) return visit(std::type_identity<KnownFragment<kMxfp4Packing>>{});
        return visit(std::type_identity<KnownFragment<kMxfp8Packing>>{});
      }
      if (format.packing.code_bytes() == 4) return visit(std::type_identity<PackedFragment<1>>{});
      if (format.packing.code_bytes() == 8) return visit(std::type_identity<PackedFragment<2>>{});
      return visit(std::type_identity<PackedFragment<4>>{});
  }
}

#pragma nv_exec_check_disable
template <const Packing& kPacking, class Visitor>
__host__ __device__ __forceinline__ bool with_known(MatrixFormat format, Visitor& visit) {
  constexpr Packing kKnown = kPacking;
  if (!format.packed() || format.packing != kKnown) return false;
  visit(std::type_identity<KnownFragment<kPacking>>{});
  return true;
}

// The same, with the packing as a constant for the commonest types of dense matrices.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ void with_common_fragment(MatrixFormat format, Visitor&& visit) {
  if (!with_known<kQ8ZeroPacking>(format, visit) && !with_known<kQ4KPacking>(format, visit) &&
      !with_known<kQ5KPacking>(format, visit) && !with_known<kQ6KPacking>(format, visit)) {
    with_fragment(format, visit);
  }
}

// A chunk of an AWQ matrix from its two words. A `packed` record has three bytes, and what is above them is ignored.
__device__ __forceinline__ Chunk decode_awq(uint32_t low, uint32_t high, uint32_t record, bool packed) {
  using levels::base;
  using levels::less;
  constexpr uint32_t kMinusOne = 0xBC00U;
  const __half2 scale = as_half2(__byte_perm(record, 0, 0x1010));
  // -z times the scale, or -bias times -1: the same instructions serve both forms of record.
  const uint32_t negated = less(packed ? base(0) : 0, __byte_perm(record, base(0), packed ? 0x5252 : 0x3232));
  const __half2 bias =
      __hmul2_rn(as_half2(negated), as_half2(__byte_perm(record, kMinusOne, packed ? 0x1010 : 0x5454)));
  Chunk result;
  levels::from_fields<4, 0>({low, high}, 0, 0, result);
#pragma unroll
  for (uint32_t& pair : result.pairs) pair = as_bits(__hfma2(as_half2(pair), scale, bias));
  return result;
}

// The fragment of an AWQ matrix. It reads one or two chunks, aligned to their size so that they lie in one scale group.
template <int kChunkCount>
class AwqFragment {
 public:
  static constexpr int kChunks = kChunkCount;
  static constexpr int kRegisters = 8 * kChunks + kFragmentOutputs;
  struct Raw {
    uint4 codes[2 * kChunks];            // eight inputs of the four outputs in each
    uint32_t records[kFragmentOutputs];  // the last word is unused where records have three bytes
  };

  __device__ AwqFragment(const AwqBank& bank, GroupOfChunk group_of, int slot, int output)
      : packed_(bank.matrix.metadata_bytes == 3),
        group_words_(bank.matrix.outputs / kFragmentOutputs * bank.matrix.metadata_bytes),
        group_of_(group_of) {
    output = min(output, bank.matrix.outputs - kFragmentOutputs);
    codes_ = reinterpret_cast<const uint32_t*>(bank.codes + slot * bank.code_stride) + bank.matrix.word(0, output);
    records_ = reinterpret_cast<const uint32_t*>(bank.metadata + slot * bank.metadata_stride) +
               output / kFragmentOutputs * bank.matrix.metadata_bytes;
  }

  __device__ Raw fetch(uint32_t chunk) const {
    Raw raw;
    const uint32_t* codes = codes_ + size_t{chunk} * (2 * AwqMatrix::kTile);
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) raw.codes[i] = load_streaming(codes + i * AwqMatrix::kTile);
    const uint32_t* records = records_ + group_of_(chunk) * group_words_;
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) raw.records[i] = i == 3 && packed_ ? 0 : load_weights(records + i);
    return raw;
  }

  // Two fragments share a sector in each of a chunk's two rows of words.
  __device__ void prefetch(int chunk) const {
    prefetch_to_l2(codes_ + (2 * chunk + lane_index() / kLanesPerFragment % 2) * AwqMatrix::kTile);
    prefetch_to_l2(records_ + group_of_(chunk) * group_words_);
  }

  __device__ FragmentChunk decode(const Raw& raw, int chunk) const {
    const uint4 low = raw.codes[2 * chunk];
    const uint4 high = raw.codes[2 * chunk + 1];
    return {{decode_awq(low.x, high.x, record(raw, 0), packed_), decode_awq(low.y, high.y, record(raw, 1), packed_),
             decode_awq(low.z, high.z, record(raw, 2), packed_), decode_awq(low.w, high.w, record(raw, 3), packed_)}};
  }

 private:
  // A three-byte record i starts i bytes before word i.
  __device__ uint32_t record(const Raw& raw, int i) const {
    if (i == 0) return raw.records[0];
    return __byte_perm(raw.records[i - 1], raw.records[i], packed_ ? 0x7654 - 0x1111 * i : 0x7654);
  }

  bool packed_;
  uint32_t group_words_;
  GroupOfChunk group_of_;
  const uint32_t* codes_;
  const uint32_t* records_;
};

}  // namespace volley::cuda
