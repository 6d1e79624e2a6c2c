// Dequantizers for the GEMV kernels, one for each resident format. A decoder turns one chunk of a matrix row into FP16
// tensor-core operands. fetch() and decode() are separate, so that a kernel can keep several loads in flight. The GEMMs
// for many rows share this arithmetic, so decode and prefill see the same weights.
// move_rows() steps to another row, which must be a whole number of row groups away.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/chunk.cuh"
#include "kernels/cuda/common/low_bit.cuh"
#include "kernels/cuda/common/packed.cuh"
#include "kernels/formats/records.h"

namespace volley::cuda {

constexpr int row_chunks(const Matrix& matrix) { return static_cast<unsigned>(matrix.cols - 1) / kChunkWeights + 1; }

struct F16Decoder {
  static constexpr int kFetchRegisters = 8;
  struct Raw {
    uint4 low, high;
  };

  __device__ F16Decoder(const Matrix& matrix, int row)
      : row_(reinterpret_cast<const uint4*>(matrix.codes + row * matrix.row_bytes())) {}
  __device__ void move_rows(const Matrix& matrix, int count) { row_ += int64_t{count} * (2 * row_chunks(matrix)); }
  // Through L1: the two loads share a sector.
  __device__ Raw fetch(int chunk) const { return {load_weights(row_ + 2 * chunk), load_weights(row_ + 2 * chunk + 1)}; }
  __device__ static Chunk decode(const Raw& raw) {
    return {{raw.low.x, raw.low.y, raw.low.z, raw.low.w, raw.high.x, raw.high.y, raw.high.z, raw.high.w}};
  }

 private:
  const uint4* row_;
};

// four_at(i) gives values 4i to 4i + 3.
template <class FourAt>
__device__ __forceinline__ Chunk round_chunk(FourAt four_at) {
  Chunk result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 values = four_at(i);
    result.pairs[2 * i] = pack_weights(values.x, values.y);
    result.pairs[2 * i + 1] = pack_weights(values.z, values.w);
  }
  return result;
}

struct F32Decoder {
  static constexpr int kFetchRegisters = 16;
  using Raw = Chunk;

  __device__ F32Decoder(const Matrix& matrix, int row)
      : row_(reinterpret_cast<const float4*>(matrix.codes + row * matrix.row_bytes())) {}
  __device__ void move_rows(const Matrix& matrix, int count) { row_ += int64_t{count} * (4 * row_chunks(matrix)); }
  __device__ Raw fetch(int chunk) const { return fetch_at(row_ + 4 * chunk); }
  __device__ static Raw fetch_at(const float4* chunk) {
    return round_chunk([&](int i) { return load_weights(chunk + i); });
  }
  __device__ static Chunk decode(const Raw& raw) { return raw; }

 private:
  const float4* row_;
};

struct Int8Decoder {
  static constexpr int kFetchRegisters = 5;
  struct Raw {
    uint4 codes;
    float scale;
  };

  __device__ Int8Decoder(const Matrix& matrix, int row)
      : row_(reinterpret_cast<const uint4*>(matrix.codes + row * matrix.row_bytes())),
        scales_(matrix.scales + int64_t{row} * matrix.scales_per_row()),
        group_of_(matrix.format.group) {}
  __device__ Raw fetch(int chunk) const {
    return {load_streaming(row_ + chunk), load_weights(scales_ + group_of_(chunk))};
  }
  // The weight is (code / 128) * h(128 * scale): that factor is about the group's largest weight, so it is a normal
  // FP16 number where the scale itself would be subnormal.
  __device__ static uint32_t factor_of(float scale) { return pack_weights(128 * scale, 128 * scale); }
  __device__ static Chunk decode(const Raw& raw) { return decode(raw.codes, factor_of(raw.scale)); }
  __device__ static Chunk decode(uint4 codes, uint32_t factor) {
    const __half2 nine = as_half2(0x48804880U);
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    Chunk result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The FP16 pattern 0x4800 | b is 8 + b / 128, and b is the code plus 128.
      const uint32_t biased = __byte_perm(words[i / 2] ^ 0x80808080U, 0x48484848U, i % 2 == 0 ? 0x4140 : 0x4342);
      result.pairs[i] = as_bits(__hmul2(__hsub2(as_half2(biased), nine), as_half2(factor)));
    }
    return result;
  }
  __device__ void move_rows(const Matrix& matrix, int count) {
    row_ += int64_t{count} * row_chunks(matrix);
    scales_ += int64_t{count} * (group_of_(row_chunks(matrix) - 1) + 1);
  }

 private:
  const uint4* row_;
  const float* scales_;
  GroupOfChunk group_of_;
};

// Reads every packing but the low-bit ones with the same four loads, each of the aligned words that hold one of the
// row's records.
class PackedDecoder {
 public:
  static constexpr int kFetchRegisters = 8;  // with a share of those that address the planes
  struct Raw {
    uint2 codes;
    uint2 more;  // the rest of the codes, or the extras
    uint32_t factors;
    uint32_t scales;
  };

  __device__ PackedDecoder(const PackedMatrix& matrix, int row)
      : row_group_(matrix.row_group_of(row)),
        row_group_bytes_(matrix.row_group.bytes),
        packing_(matrix.packing),
        gains_(matrix.gains),
        row_(row % kRowGroupSize),
        codes_(0, packing_.code_bytes(), row_, sizeof(uint2)),
        more_(packing_.code_bytes() == 16
                  ? Plane(sizeof(uint2), 16, row_, sizeof(uint2))
                  : Plane(matrix.row_group.extras, packing_.extra_bytes(), row_, sizeof(uint2))),
        factors_(matrix.row_group.factors, packing_.factor_bytes(), row_, sizeof(uint32_t)),
        scales_(matrix.row_group.scales, packing_.scale_bytes(), row_, sizeof(uint32_t)),
        factor_of_(matrix.factor_of),
        scale_of_(matrix.scale_of) {}

  __device__ Raw fetch(int chunk) const {
    return {load<uint2>(codes_, chunk), load<uint2>(more_, chunk), load<uint32_t>(factors_, factor_of_(chunk)),
            load<uint32_t>(scales_, scale_of_(chunk))};
  }
  __device__ __forceinline__ Chunk decode(const Raw& raw) const {
    Chunk result[] = {levels(raw)};
    __half2 map[1];
    decode_maps</*kMx=*/true>(packing_, gains_, records(raw), map);
    apply_maps(map, result);
    return result[0];
  }

  __device__ void move_rows(const Matrix& /*matrix*/, int count) {
    row_group_ += int64_t{count / kRowGroupSize} * row_group_bytes_;
  }

  // The levels before scaling. With exact_map() they give weights that are not rounded to FP16.
  __device__ __forceinline__ Chunk levels(const Raw& raw) const {
    Chunk result[1];
    if (codes_.stride == kRowGroupSize * 16) {
      decode_levels<4>(packing_, nullptr, records(raw), result);
    } else if (codes_.stride == kRowGroupSize * 8) {
      decode_levels<2>(packing_, nullptr, records(raw), result);
    } else {
      decode_levels<1>(packing_, global_grid(packing_.code), records(raw), result);
    }
    return result[0];
  }
  __device__ Affine exact_map(const Raw& raw) const {
    return weight_map(packing_, records(raw).scale(0), records(raw).factor(0));
  }

 private:
  // A plane that has no records reads the start of the next one, so that fetch() needs no branch.
  struct Plane {
    uint32_t offset;
    uint32_t stride;

    __device__ Plane(int start, int record_bytes, int row, int load_bytes)
        : offset(start + (row * record_bytes & -load_bytes)), stride(kRowGroupSize * record_bytes) {}
  };

  struct Records {
    Raw raw;
    int row;
    uint32_t factor_selector;
    uint32_t scale_selector;

    template <int kWords>
    __device__ uint32_t code(int /*chunk*/, int word) const {
      if (kWords == 1) return row % 2 == 0 ? raw.codes.x : raw.codes.y;
      return word == 0 ? raw.codes.x : word == 1 ? raw.codes.y : word == 2 ? raw.more.x : raw.more.y;
    }
    __device__ uint32_t short_extra(int /*chunk*/) const {
      return __byte_perm(raw.more.x, raw.more.y, 0x10 + 0x22 * row);
    }
    __device__ uint32_t word_extra(int /*chunk*/) const { return row % 2 == 0 ? raw.more.x : raw.more.y; }
    __device__ uint32_t factor(int /*chunk*/) const { return __byte_perm(raw.factors, 0, factor_selector); }
    __device__ uint32_t scale(int /*chunk*/) const { return __byte_perm(raw.scales, 0, scale_selector); }
  };

  template <class T>
  __device__ T load(Plane plane, uint32_t record) const {
    return load_weights(reinterpret_cast<const T*>(row_group_ + (plane.offset + record * plane.stride)));
  }
  __device__ Records records(const Raw& raw) const {
    return {raw, row_, 0x10U + 0x11U * (row_ * packing_.factor_bytes() % 4),
            packing_.scale_bytes() == 4 ? 0x3210U : 0x1010U + 0x2222U * (row_ % 2)};
  }

  const std::byte* row_group_;
  int row_group_bytes_;
  Packing packing_;
  uint32_t gains_;
  int row_;  // within the row group
  Plane codes_, more_, factors_, scales_;
  GroupOfChunk factor_of_, scale_of_;
};

// Reads a low-bit packing with a load of two bytes from each plane.
class LowBitDecoder {
 public:
  static constexpr int kFetchRegisters = 8;  // with a share of those that address the planes
  struct Raw {
    uint32_t indices, extras, factors, scale;
  };

  __device__ LowBitDecoder(const PackedMatrix& matrix, int row)
      : matrix_(matrix), row_group_(matrix.row_group_of(row)), row_(row % kRowGroupSize) {}

  __device__ Raw fetch(int chunk) const {
    const RowGroupLayout& planes = matrix_.row_group;
    return {load(2 * (kRowGroupSize * chunk + row_)),
            load(planes.extras + chunk * matrix_.extra_stride + (extra_offset() & ~1)),
            load(planes.factors + matrix_.factor_of(chunk) * 2),
            load(planes.scales + 2 * (kRowGroupSize * matrix_.scale_of(chunk) + row_))};
  }
  __device__ __forceinline__ Chunk decode(const Raw& raw) const {
    Chunk result[1];
    decode_low_bit(code(), matrix_.gains, global_low_bit_grid(code()), records(raw), result);
    return result[0];
  }

  __device__ void move_rows(const Matrix& /*matrix*/, int count) {
    row_group_ += int64_t{count / kRowGroupSize} * matrix_.row_group.bytes;
  }

  // These two are as in PackedDecoder.
  __device__ __forceinline__ Chunk levels(const Raw& raw) const {
    Chunk result[1];
    decode_low_bit_levels(code(), global_low_bit_grid(code()), records(raw), result);
    return result[0];
  }
  __device__ Affine exact_map(const Raw& raw) const {
    return weight_map(matrix_.packing, raw.scale, records(raw).factor(0));
  }

 private:
  struct Records {
    Raw raw;
    int row;
    int extra_shift;

    __device__ uint32_t indices(int /*chunk*/) const { return raw.indices; }
    __device__ static bool upper(int /*chunk*/) { return false; }
    __device__ uint32_t extra(int /*chunk*/) const { return raw.extras >> extra_shift; }
    __device__ uint32_t factor(int /*chunk*/) const { return nibble_factor(raw.factors, row); }
    __device__ uint32_t scale(int /*chunk*/) const { return __byte_perm(raw.scale, 0, 0x1010); }
  };

  __device__ CodeType code() const { return matrix_.packing.code; }
  __device__ int extra_offset() const { return row_ * (matrix_.extra_stride / kRowGroupSize); }
  __device__ uint32_t load(uint32_t offset) const { return load_short_weights(row_group_ + offset); }
  __device__ Records records(const Raw& raw) const { return {raw, row_, 8 * (extra_offset() & 1)}; }

  PackedMatrix matrix_;
  const std::byte* row_group_;
  int row_;  // within the row group
};

template <class Decoder>
struct DecoderTag {
  using Type = Decoder;
};

// Calls `visit` with the tag of the decoder for `format`, in a kernel or to choose one.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ void with_decoder(MatrixFormat format, Visitor&& visit) {
  switch (format.encoding) {
    case MatrixEncoding::kF16:
      return visit(DecoderTag<F16Decoder>{});
    case MatrixEncoding::kF32:
      return visit(DecoderTag<F32Decoder>{});
    case MatrixEncoding::kInt8:
      return visit(DecoderTag<Int8Decoder>{});
    case MatrixEncoding::kPacked:
      if (format.packing.low_bit()) return visit(DecoderTag<LowBitDecoder>{});
      return visit(DecoderTag<PackedDecoder>{});
  }
}

}  // namespace volley::cuda
