// Compiled once for each instruction set, by simd.cc.
#if defined(VOLLEY_SIMD_TWO_BIT) == defined(HWY_TARGET_TOGGLE)
#ifdef VOLLEY_SIMD_TWO_BIT
#undef VOLLEY_SIMD_TWO_BIT
#else
#define VOLLEY_SIMD_TWO_BIT
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

#include "kernels/cpu/simd/two_bit_tables-inl.h"
#include "kernels/cpu/simd/vectors-inl.h"

// Two-bit weights times a few rows, as for a cache miss of Q2_0. Expanding them to bytes would take longer than the
// products, so a vector holds the code records as they lie: each block of four lanes is a chunk of a band's rows.
HWY_BEFORE_NAMESPACE();
namespace volley::cpu::HWY_NAMESPACE {

// Each pass decodes the weights again.
inline constexpr int kMostTwoBitRows = 3;

// Block c has x[16c] to x[16c + 3].
template <class D>
HWY_INLINE hn::Vec<D> load_chunk_quads(D d, const float* x) {
  if constexpr (hn::MaxLanes(d) == 4) {
    return hn::LoadU(d, x);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_chunk_quads(half, x + 4 * hn::MaxLanes(half)), load_chunk_quads(half, x));
  }
}

// Every block has the four.
template <class D>
HWY_INLINE hn::Vec<D> load_band_scales(D d, const std::byte* halves) {
  uint64_t bits = 0;
  std::memcpy(&bits, halves, sizeof(bits));
  const hn::Rebind<hwy::float16_t, D> narrow;
  return hn::PromoteTo(d, hn::BitCast(narrow, hn::Set(hn::Repartition<uint64_t, decltype(narrow)>(), bits)));
}

template <int kBands, class D>
void dot_two_bit_bands(D d, const Matrix& weights, int first_band, const float* x, std::span<float> out) {
  const hn::RebindToSigned<D> ints;
  constexpr int kStep = 4 * hn::MaxLanes(d);  // weights of a row in a vector of records
  // Weight k stays at bit 2 * (k / 2) of its half of the record, and its input is scaled down to match.
  alignas(16) static constexpr float kDown[kChunkWeights] = {1,       1,       0x1p-2,  0x1p-2, 0x1p-4,  0x1p-4,
                                                             0x1p-6,  0x1p-6,  0x1p-8,  0x1p-8, 0x1p-10, 0x1p-10,
                                                             0x1p-12, 0x1p-12, 0x1p-14, 0x1p-14};
  const BandLayout layout = weights.format.band(weights.cols);
  const std::byte* bands = weights.codes + int64_t{first_band} * layout.bytes;
  const std::byte* scales = bands + layout.scales;
  const auto minus_zero = hn::Set(d, -static_cast<float>(weights.format.packing.zero));
  hn::Vec<D> totals[kBands];
  VOLLEY_UNROLL for (int band = 0; band < kBands; ++band) totals[band] = hn::Zero(d);
  for (int k = 0, group_end = weights.format.group; k < weights.cols; k += kStep) {
    if (k == group_end) scales += kBandRows * sizeof(Half), group_end += weights.format.group;
    hn::Vec<decltype(ints)> even[kBands];
    hn::Vec<decltype(ints)> odd[kBands];
    hn::Vec<D> sums[kBands][2];
    VOLLEY_UNROLL for (int band = 0; band < kBands; ++band) {
      const std::byte* records = bands + band * layout.bytes + k;
      hwy::Prefetch(records + kBands * layout.bytes);
      even[band] = hn::LoadU(ints, reinterpret_cast<const int32_t*>(records));
      odd[band] = hn::ShiftRight<16>(even[band]);
      sums[band][0] = sums[band][1] = hn::Zero(d);
    }
    auto input_sum = hn::Zero(d);
    VOLLEY_UNROLL for (int first = 0; first < kChunkWeights; first += 4) {
      const auto quads = load_chunk_quads(d, x + k + first);
      input_sum = hn::Add(input_sum, quads);
      const auto scaled = hn::Mul(quads, hn::LoadDup128(d, kDown + first));
      const hn::Vec<D> inputs[] = {hn::Broadcast<0>(scaled), hn::Broadcast<1>(scaled), hn::Broadcast<2>(scaled),
                                   hn::Broadcast<3>(scaled)};
      VOLLEY_UNROLL for (int i = 0; i < 4; ++i) {
        const auto mask = hn::Set(ints, 3 << two_bit_field(first + i) % 16);
        VOLLEY_UNROLL for (int band = 0; band < kBands; ++band) {
          const auto code = hn::ConvertTo(d, hn::And(i % 2 == 0 ? even[band] : odd[band], mask));
          sums[band][i % 2] = hn::MulAdd(code, inputs[i], sums[band][i % 2]);
        }
      }
    }
    input_sum = hn::Add(input_sum, hn::Shuffle1032(input_sum));
    input_sum = hn::Add(input_sum, hn::Shuffle2301(input_sum));
    VOLLEY_UNROLL for (int band = 0; band < kBands; ++band) {
      const auto levels = hn::MulAdd(minus_zero, input_sum, hn::Add(sums[band][0], sums[band][1]));
      totals[band] = hn::MulAdd(levels, load_band_scales(d, scales + band * layout.bytes), totals[band]);
    }
  }
  VOLLEY_UNROLL for (int band = 0; band < kBands; ++band) {
    const std::span<float> rest = out.subspan(static_cast<size_t>(first_band + band) * kBandRows);
    hn::StoreN(add_quads(d, totals[band]), Quad(), rest.data(), std::min<size_t>(rest.size(), kBandRows));
  }
}

// False, with nothing done, unless the weights are two-bit codes with FP16 scales whose groups suit a vector.
template <class D = Floats>
bool multiply_two_bit(const Matrix& weights, Rows<const float> x, Rows<float> out, D d = {}) {
  const MatrixFormat format = weights.format;
  const Packing plain{.code = CodeType::kBits2, .zero = format.packing.zero};
  if (!format.packed() || format.packing != plain || format.group == 0 || x.rows > kMostTwoBitRows) return false;
  if constexpr (hn::MaxLanes(d) == kTableEntries) {
    multiply_by_tables(d, weights, x, out);
  } else {
    constexpr int kStep = 4 * hn::MaxLanes(d);
    if (format.group % kStep != 0 || weights.cols % kStep != 0) return false;
    for_each_tile<3>(ceil_div(weights.rows, kBandRows), [&]<int kBands>(int band) HWY_ATTR {
      for (int row = 0; row < x.rows; ++row) dot_two_bit_bands<kBands>(d, weights, band, x[row], out.row(row));
    });
  }
  return true;
}

}  // namespace volley::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
