// The GEMV's readers, one for each format. A lane has two adjacent matrix rows, and takes a slab of kChunks chunks of
// both at a time. move() goes to an even row of a slot, fetch() starts the loads of a slab, and decode() gives one
// chunk of each row in FP16, with the arithmetic that the GEMMs for many rows use.
//
// For a single input row it is quicker to scale the sums than the weights. decode_levels() then gives a chunk before
// its scale, and weights are slope * level + offset by maps(), which kMapChunks chunks share. Pair i of the levels is
// too large by the factor 2^(8 * (i % kPlaces) / kPlaces).
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/decoders.cuh"
#include "kernels/gemv_plan.h"

namespace volley::cuda {

// A matrix, or two of one shape and format in slots 0 and 1.
struct Weights {
  PackedMatrix matrix = Matrix{};     // in any format it has the codes, the sizes and the scale groups
  const std::byte* scales = nullptr;  // of int8
  int64_t code_stride = 0;            // bytes between the slots
  int64_t scale_stride = 0;
  uint32_t row_bytes = 0;
  uint32_t scale_row_bytes = 0;
  WeightReader reader = WeightReader::kF16;

  Weights() = default;
  Weights(const Matrix& plain, WeightReader chosen)
      : matrix(plain),
        scales(reinterpret_cast<const std::byte*>(plain.scales)),
        row_bytes(static_cast<uint32_t>(plain.row_bytes())),
        scale_row_bytes(static_cast<uint32_t>(plain.scales_per_row() * sizeof(float))),
        reader(chosen) {}
};

template <class T>
__device__ inline T* shared_at(int offset) {
  extern __shared__ uint4 gemv_memory[];
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(gemv_memory) + offset);
}

template <int kBytes>
struct Words {
  uint32_t at[kBytes < 4 ? 1 : kBytes / 4];
};

// Weights are read once, so they are marked to leave the caches first. The loads are volatile to keep them ahead of the
// wait.
#if __CUDA_ARCH__ >= 800
#define VOLLEY_LOAD_ONCE(type, targets, address, policy) \
  "ld.global.nc.L2::cache_hint.L2::128B." type " " targets ", [" address "], " policy ";"
#elif __CUDA_ARCH__ >= 750
#define VOLLEY_LOAD_ONCE(type, targets, address, policy) "ld.global.cs.nc.L2::128B." type " " targets ", [" address "];"
#else
#define VOLLEY_LOAD_ONCE(type, targets, address, policy) "ld.global.cs.nc." type " " targets ", [" address "];"
#endif

template <int kBytes>
__device__ __forceinline__ Words<kBytes> load_once(const std::byte* address) {
  Words<kBytes> words{};
  uint32_t* at = words.at;
  if constexpr (kBytes >= 16) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4) {
      asm volatile(VOLLEY_LOAD_ONCE("v4.u32", "{%0, %1, %2, %3}", "%4", "%5")
                   : "=r"(at[i]), "=r"(at[i + 1]), "=r"(at[i + 2]), "=r"(at[i + 3])
                   : "l"(address + 4 * i), "l"(read_once_policy()));
    }
  } else if constexpr (kBytes == 8) {
    asm volatile(VOLLEY_LOAD_ONCE("v2.u32", "{%0, %1}", "%2", "%3")
                 : "=r"(at[0]), "=r"(at[1])
                 : "l"(address), "l"(read_once_policy()));
  } else if constexpr (kBytes == 4) {
    asm volatile(VOLLEY_LOAD_ONCE("u32", "%0", "%1", "%2") : "=r"(at[0]) : "l"(address), "l"(read_once_policy()));
  } else if constexpr (kBytes == 2) {
    asm volatile(VOLLEY_LOAD_ONCE("u16", "%0", "%1", "%2") : "=r"(at[0]) : "l"(address), "l"(read_once_policy()));
  } else if constexpr (kBytes == 1) {
    asm volatile(VOLLEY_LOAD_ONCE("u8", "%0", "%1", "%2") : "=r"(at[0]) : "l"(address), "l"(read_once_policy()));
  }
  return words;
}

#undef VOLLEY_LOAD_ONCE

// F16, F32 and int8.
template <MatrixEncoding kEncoding>
class RowReader {
 public:
  static constexpr bool kInt8 = kEncoding == MatrixEncoding::kInt8;
  static constexpr int kChunkBytes = MatrixFormat{kEncoding}.row_bytes(kChunkWeights);
  static constexpr int kChunks = 1;
  static constexpr int kMapChunks = 1;
  static constexpr int kPlaces = 1;
  static constexpr bool kHasOffset = kInt8;
  static constexpr int kRegisters = 2 * (kChunkBytes / 4 + (kInt8 ? 1 : 0));
  struct Raw {
    Words<kChunkBytes> codes[2];
    Words<4> scales[2];
  };

  __device__ explicit RowReader(const Weights& weights) : scale_of_(weights.matrix.scale_of) {}
  __device__ static void prepare() {}

  __device__ void move(const Weights& weights, bool second, uint32_t row) {
    const std::byte* codes = weights.matrix.row_groups + (second ? weights.code_stride : 0);
    const std::byte* scales = weights.scales + (second ? weights.scale_stride : 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t own = min(row + i, weights.matrix.rows - 1);
      codes_[i] = codes + uint64_t{own} * weights.row_bytes;
      scales_[i] = scales + uint64_t{own} * weights.scale_row_bytes;
    }
  }

  __device__ __forceinline__ void fetch(uint32_t slab, int ahead, Raw& raw) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      raw.codes[i] = load_once<kChunkBytes>(codes_[i] + uint64_t{slab} * kChunkBytes + ahead * kChunkBytes);
      if (kInt8) raw.scales[i] = load_once<4>(scales_[i] + uint64_t{scale_of_(slab + ahead)} * sizeof(float));
    }
  }

  __device__ __forceinline__ void decode(const Raw& raw, int /*chunk*/, Chunk (&out)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t* words = raw.codes[i].at;
      if constexpr (kInt8) {
        out[i] = Int8Decoder::decode({{words[0], words[1], words[2], words[3]}, __uint_as_float(raw.scales[i].at[0])});
      } else {
#pragma unroll
        for (int j = 0; j < kChunkPairs; ++j) {
          if constexpr (kEncoding == MatrixEncoding::kF16) {
            out[i].pairs[j] = words[j];
          } else {
            // Weights were checked at load to be within FP16's range.
            out[i].pairs[j] =
                as_bits(__floats2half2_rn(__uint_as_float(words[2 * j]), __uint_as_float(words[2 * j + 1])));
          }
        }
      }
    }
  }

  __device__ __forceinline__ void decode_levels(const Raw& raw, int chunk, Chunk (&out)[2]) const {
    if constexpr (kInt8) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        levels::bare_bytes(raw.codes[i / 4].at[i % 4] ^ 0x80808080U, out[i / 4].pairs + 2 * (i % 4));
    } else {
      decode(raw, chunk, out);
    }
  }
  __device__ __forceinline__ void maps(const Raw& raw, int /*chunk*/, Affine (&out)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = __uint_as_float(raw.scales[i].at[0]);
      out[i] = kInt8 ? Affine{scale / kBareUnit, -128 * scale} : Affine{1, 0};
    }
  }

 private:
  GroupOfChunk scale_of_;
  const std::byte* codes_[2] = {};
  const std::byte* scales_[2] = {};
};

// One chunk's records of two rows of a packed matrix, in the form that packed.cuh and low_bit.cuh decode.
struct PairRecords {
  uint32_t codes[2][4];
  uint32_t extras[2];
  uint32_t factors[2];
  uint32_t scales[2];

  template <int>
  __device__ uint32_t code(int row, int word) const {
    return codes[row][word];
  }
  __device__ uint32_t indices(int row) const { return codes[row][0]; }
  __device__ static bool upper(int /*row*/) { return false; }
  __device__ uint32_t short_extra(int row) const { return extras[row]; }
  __device__ uint32_t word_extra(int row) const { return extras[row]; }
  __device__ uint32_t extra(int row) const { return extras[row]; }
  __device__ uint32_t factor(int row) const { return factors[row]; }
  __device__ uint32_t scale(int row) const { return scales[row]; }

  // Whatever is constant in `packing` takes its branches away.
  __device__ __forceinline__ void decode(Packing packing, uint32_t gains, const uint32_t* grid, Chunk (&out)[2]) const {
    if (packing.low_bit()) return decode_low_bit(packing.code, gains, grid, *this, out);
    __half2 maps[2];
    decode_maps</*kMx=*/true>(packing, gains, *this, maps);
    levels<LevelForm::kExact>(packing, grid, out);
    apply_maps(maps, out);
  }

  template <LevelForm kForm>
  __device__ __forceinline__ void levels(Packing packing, const uint32_t* grid, Chunk (&out)[2]) const {
    if (packing.code_bytes() == 4) {
      decode_levels<1, kForm>(packing, grid, *this, out);
    } else if (packing.code_bytes() == 8) {
      decode_levels<2, kForm>(packing, grid, *this, out);
    } else {
      decode_levels<4, kForm>(packing, grid, *this, out);
    }
  }
};

__device__ inline const uint32_t* grid_of(CodeType code) {
  return Packing{code}.low_bit() ? global_low_bit_grid(code) : global_grid(code);
}

template <int kIndex>
class PackedReader {
  static constexpr CompiledPacking kCompiled = kCompiledPackings[kIndex];
  static constexpr bool kExact = kCompiled.exact;
  static constexpr CodeType kCode = kCompiled.packing.code;
  static constexpr FactorType kFactor = kCompiled.packing.factor;
  static constexpr ScaleType kScale = kCompiled.packing.scale;
  static constexpr uint8_t kZero = kCompiled.packing.zero;
  static constexpr int kFactorGroup = kCompiled.packing.factor_group;
  static constexpr uint32_t kGains = PackedMatrix::gains_of(kCompiled.packing);
  // The bytes of one record of both rows.
  static constexpr int kCodeBytes = 2 * kCompiled.packing.code_bytes();
  static constexpr int kExtraBytes = 2 * kCompiled.packing.extra_bytes();
  static constexpr int kFactorBytes = kCompiled.packing.factor_stride() / 2;
  static constexpr int kScaleBytes = kExact ? 2 * kCompiled.packing.scale_bytes() : 8;
  static constexpr bool kUsesGrid = kCompiled.uses_grid();
  static constexpr bool kLowBit = kCompiled.packing.low_bit();
  static constexpr bool kNumbers = kCode <= CodeType::kBits8;

 public:
  static constexpr int kChunks = kCompiled.chunks();
  static constexpr int kFactors = kFactorGroup == kChunkWeights ? kChunks : 1;
  static constexpr int kMapChunks = kChunks / kFactors;
  static constexpr int kPlaces = kCode <= CodeType::kBits3 ? 4 : kCode <= CodeType::kBits6 ? 2 : 1;
  static constexpr bool kHasOffset = kNumbers || !kExact;
  static constexpr int kRegisters =
      kChunks * (kCodeBytes / 4 + (kExtraBytes + 3) / 4) + (kFactorBytes > 0 ? kFactors : 0) + kScaleBytes / 4;
  struct Raw {
    Words<kCodeBytes> codes[kChunks];
    Words<kExtraBytes> extras[kChunks];
    Words<kFactorBytes> factors[kFactors];
    Words<kScaleBytes> scales;
  };

  __device__ explicit PackedReader(const Weights& weights)
      : scale_of_(weights.matrix.scale_of),
        factor_of_(weights.matrix.factor_of),
        gains_(kExact ? kGains : weights.matrix.gains),
        zero_(kExact ? kZero : weights.matrix.packing.zero),
        scale_(kExact ? kScale : weights.matrix.packing.scale) {}

  // Scattered reads of a grid are quicker from shared memory than from L1.
  __device__ static void prepare() {
    if constexpr (kUsesGrid) {
      constexpr int kWords = Packing{kCode}.low_bit() ? low_bit_grid(kCode).words : grid_words(kCode).count;
      static_assert(kWords * sizeof(uint32_t) <= kGridBytes);
      const auto* grid = reinterpret_cast<const uint4*>(grid_of(kCode));
#pragma unroll 2
      for (int i = threadIdx.x; i < kWords / 4; i += blockDim.x) shared_at<uint4>(0)[i] = grid[i];
    }
  }

  __device__ void move(const Weights& weights, bool second, uint32_t row) {
    const RowGroupLayout& planes = weights.matrix.row_group;
    const std::byte* row_group = weights.matrix.row_groups + (second ? weights.code_stride : 0) +
                                 uint64_t{row / kRowGroupSize} * uint32_t(planes.bytes);
    const uint32_t half = row / 2 % 2;
    codes_ = row_group + half * kCodeBytes;
    extras_ = row_group + (planes.extras + half * kExtraBytes);
    factors_ = row_group + (planes.factors + half * kFactorBytes);
    scales_ = row_group + (planes.scales + half * scale_bytes());
  }

  __device__ __forceinline__ void fetch(uint32_t slab, int ahead, Raw& raw) const {
    // Record i of those that follow from the slab's on, in a plane with `count` of them for a slab.
    const auto record = [&](const std::byte* plane, int bytes, int count, int i) {
      return plane + uint64_t{slab} * (2 * bytes * count) + 2 * bytes * (count * ahead + i);
    };
    const uint32_t chunk = kChunks * (slab + ahead);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      raw.codes[i] = load_once<kCodeBytes>(record(codes_, kCodeBytes, kChunks, i));
      raw.extras[i] = load_once<kExtraBytes>(record(extras_, kExtraBytes, kChunks, i));
    }
#pragma unroll
    for (int i = 0; i < kFactors; ++i) {
      raw.factors[i] = load_once<kFactorBytes>(kFactorGroup * kFactors == kChunks * kChunkWeights
                                                   ? record(factors_, kFactorBytes, kFactors, i)
                                                   : factors_ + uint64_t{factor_of_(chunk)} * (2 * kFactorBytes));
    }
    const std::byte* scales = scales_ + uint64_t{scale_of_(chunk)} * (2 * scale_bytes());
    if constexpr (kExact) {
      raw.scales = load_once<kScaleBytes>(scales);
    } else {
      raw.scales.at[0] = load_once<4>(scales).at[0];
      raw.scales.at[1] = load_once<4>(scales + (scale_bytes() - 4)).at[0];
    }
  }

  __device__ __forceinline__ void decode(const Raw& raw, int chunk, Chunk (&out)[2]) const {
    records_of(raw, chunk).decode(packing(), gains_, shared_at<uint32_t>(0), out);
  }

  __device__ __forceinline__ void decode_levels(const Raw& raw, int chunk, Chunk (&out)[2]) const {
    if constexpr (kLowBit) {
      decode(raw, chunk, out);
    } else {
      records_of(raw, chunk).template levels<LevelForm::kBare>(packing(), shared_at<uint32_t>(0), out);
    }
  }
  __device__ __forceinline__ void maps(const Raw& raw, int chunk, Affine (&out)[2]) const {
    __half2 rounded[2];
    decode_maps</*kMx=*/true>(packing(), gains_, records_of(raw, chunk), rounded);
    const bool shifts = !kExact || kFactor == FactorType::kBytePair;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float slope = __low2float(rounded[i]);
      const float offset = shifts ? __high2float(rounded[i]) : -0.0F;
      constexpr float kDivisor = level_divisor(kCode);
      if constexpr (kNumbers) {
        out[i] = {slope * (1 / kDivisor / kBareUnit),
                  kExact && kZero == 0 ? offset : fmaf(slope, zero_ / -kDivisor, offset)};
      } else {
        out[i] = {kLowBit ? 1 : kUsesGrid ? slope / kBareUnit : slope, offset};
      }
    }
  }

 private:
  __device__ Packing packing() const { return {kCode, zero_, scale_, kFactor}; }

  __device__ __forceinline__ PairRecords records_of(const Raw& raw, int chunk) const {
    PairRecords records;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int word = 0; word < (kCodeBytes + 7) / 8; ++word)
        records.codes[row][word] = own(raw.codes[chunk], row, word);
      records.extras[row] = own(raw.extras[chunk], row);
      records.factors[row] = own(raw.factors[chunk % kFactors], row);
      const uint32_t scales = raw.scales.at[kScaleBytes == 8 ? row : 0];
      records.scales[row] = __byte_perm(scales, 0, scale_bytes() == 8 ? 0x3210 : row == 0 ? 0x1010 : 0x3232);
    }
    return records;
  }

  // A row's half of a record of both. Bits above it are undefined.
  template <int kBytes>
  __device__ static uint32_t own(const Words<kBytes>& both, int row, int word = 0) {
    return kBytes >= 8 ? both.at[row * (kBytes / 8) + word] : both.at[0] >> (row * 4 * kBytes % 32);
  }
  __device__ uint32_t scale_bytes() const { return 2 * Packing{.scale = scale_}.scale_bytes(); }

  GroupOfChunk scale_of_, factor_of_;
  uint32_t gains_;
  uint8_t zero_;
  ScaleType scale_;
  const std::byte* codes_;
  const std::byte* extras_;
  const std::byte* factors_;
  const std::byte* scales_;
};

// Any packing. It only prefetches ahead, and loads the records when it decodes them.
class AnyPackingReader {
 public:
  static constexpr int kChunks = 1;
  static constexpr int kMapChunks = 1;
  static constexpr int kPlaces = 1;
  static constexpr bool kHasOffset = false;
  static constexpr int kRegisters = 64;  // so that a batch is one step, which keeps the code short
  struct Raw {
    const std::byte* row_group;  // null until a chunk is fetched
    uint32_t row;
    uint32_t chunk;
  };

  __device__ explicit AnyPackingReader(const Weights& weights) : matrix_(weights.matrix) {}
  __device__ static void prepare() {}

  __device__ void move(const Weights& weights, bool second, int row) {
    row_group_ = matrix_.row_group_of(row) + (second ? weights.code_stride : 0);
    row_ = row % kRowGroupSize;
  }

  __device__ void fetch(uint32_t slab, int ahead, Raw& raw) const {
    raw = {row_group_, row_, slab + ahead};
    prefetch_to_l2(row_group_ + (kRowGroupSize * raw.chunk + row_) * matrix_.packing.code_bytes());
  }

  __device__ __forceinline__ void decode(const Raw& raw, int /*chunk*/, Chunk (&out)[2]) const {
    const Packing packing = matrix_.packing;
    const RowGroupLayout& planes = matrix_.row_group;
    // The bits from `bit` to the end of their word. A plane without records gives the start of the next.
    const auto bits = [&](int plane, uint32_t bit) {
      return raw.row_group == nullptr ? 0 : load_once<4>(raw.row_group + plane + bit / 32 * 4).at[0] >> bit % 32;
    };
    PairRecords records;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto first_bit = [&](uint32_t record, uint32_t stride) {
        return (kRowGroupSize * record + raw.row + i) * 2 * stride;
      };
      const uint32_t code_stride = kRowGroupSize * packing.code_bytes();
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        records.codes[i][word] =
            4 * word < packing.code_bytes() ? bits(4 * word, first_bit(raw.chunk, code_stride)) : 0;
      }
      records.extras[i] = bits(planes.extras, first_bit(raw.chunk, matrix_.extra_stride));
      records.factors[i] = bits(planes.factors, first_bit(matrix_.factor_of(raw.chunk), matrix_.factor_stride));
      const uint32_t scale = bits(planes.scales, first_bit(matrix_.scale_of(raw.chunk), matrix_.scale_stride));
      records.scales[i] = packing.scale_bytes() == 4 ? scale : __byte_perm(scale, 0, 0x1010);
    }
    records.decode(packing, matrix_.gains, grid_of(packing.code), out);
  }
  __device__ __forceinline__ void decode_levels(const Raw& raw, int chunk, Chunk (&out)[2]) const {
    decode(raw, chunk, out);
  }
  __device__ static void maps(const Raw& /*raw*/, int /*chunk*/, Affine (&out)[2]) { out[0] = out[1] = {1, 0}; }

 private:
  const PackedMatrix& matrix_;
  const std::byte* row_group_;
  uint32_t row_;  // within the row group
};

template <WeightReader kReader>
constexpr auto reader_tag() {
  using enum WeightReader;
  if constexpr (kReader == kF16) {
    return std::type_identity<RowReader<MatrixEncoding::kF16>>{};
  } else if constexpr (kReader == kF32) {
    return std::type_identity<RowReader<MatrixEncoding::kF32>>{};
  } else if constexpr (kReader == kInt8) {
    return std::type_identity<RowReader<MatrixEncoding::kInt8>>{};
  } else if constexpr (kReader == kAnyPacking) {
    return std::type_identity<AnyPackingReader>{};
  } else {
    return std::type_identity<PackedReader<static_cast<int>(kReader) - static_cast<int>(kCompiled)>>{};
  }
}

inline constexpr int kReaders = static_cast<int>(WeightReader::kCompiled) + kCompiledPackings.size();

// Calls `visit` with the tag of `reader`, which it finds among those from kFirst to kEnd by halving.
template <int kEnd = kReaders, int kFirst = 0, class Visitor>
__device__ __forceinline__ void with_reader(WeightReader reader, Visitor&& visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst == kMiddle) {
    visit(reader_tag<static_cast<WeightReader>(kFirst)>());
  } else if (static_cast<int>(reader) < kMiddle) {
    with_reader<kMiddle, kFirst>(reader, visit);
  } else {
    with_reader<kEnd, kMiddle>(reader, visit);
  }
}

}  // namespace volley::cuda
