// Compiled once for each instruction set, by simd.cc.
#if defined(VOLLEY_SIMD_ELEMENTWISE) == defined(HWY_TARGET_TOGGLE)
#ifdef VOLLEY_SIMD_ELEMENTWISE
#undef VOLLEY_SIMD_ELEMENTWISE
#else
#define VOLLEY_SIMD_ELEMENTWISE
#endif

#include <hwy/contrib/math/math-inl.h>

#include <limits>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace volley::cpu::HWY_NAMESPACE {

// The same part of any array: a whole vector, or the fewer values at the end.
template <bool kWhole>
struct Part {
  size_t first;
  size_t count;

  HWY_INLINE Vector load(const float* values) const {
    return kWhole ? hn::LoadU(kFloats, values + first) : hn::LoadN(kFloats, values + first, count);
  }
  HWY_INLINE Vector load_or_ones(const float* values) const { return values ? load(values) : hn::Set(kFloats, 1.0F); }
  HWY_INLINE void store(Vector v, float* values) const {
    kWhole ? hn::StoreU(v, kFloats, values + first) : hn::StoreN(v, kFloats, values + first, count);
  }
  HWY_INLINE Vector fill_rest(Vector v, float filler) const {
    return kWhole ? v : hn::IfThenElse(hn::FirstN(kFloats, count), v, hn::Set(kFloats, filler));
  }
};

template <class Body>
HWY_INLINE void for_each_part(size_t size, const Body& body) {
  size_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(Part<true>{first, kLanes});
  if (first < size) body(Part<false>{first, size - first});
}

// For x <= 0. Unlike Highway's own, it keeps a NaN and gives no subnormal numbers, which are very slow to multiply.
HWY_INLINE Vector exp_of_negative(Vector x) {
  const Vector least = hn::Set(kFloats, -87.0F);
  const Vector power = hn::IfThenZeroElse(hn::Lt(x, least), hn::Exp(kFloats, hn::Max(x, least)));
  return hn::IfThenElse(hn::IsNaN(x), x, power);
}

HWY_INLINE Vector logistic(Vector x) {
  const Vector one = hn::Set(kFloats, 1.0F);
  const Vector small = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), small, one), hn::Add(one, small));
}

inline float dot(std::span<const float> a, const float* b) {
  Vector sum = hn::Zero(kFloats);
  for_each_part(a.size(), [&](auto part) HWY_ATTR { sum = hn::MulAdd(part.load(a.data()), part.load(b), sum); });
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
}

inline void scale(std::span<const float> x, float factor, const float* weights, float* out) {
  for_each_part(x.size(), [=](auto part) HWY_ATTR {
    part.store(hn::Mul(hn::Mul(part.load(x.data()), hn::Set(kFloats, factor)), part.load_or_ones(weights)), out);
  });
}

inline void accumulate(std::span<const float> x, float factor, const float* weights, float* sum) {
  for_each_part(x.size(), [=](auto part) HWY_ATTR {
    const Vector weight = hn::Mul(hn::Set(kFloats, factor), part.load_or_ones(weights));
    part.store(hn::MulAdd(part.load(x.data()), weight, part.load(sum)), sum);
  });
}

HWY_FLATTEN inline void sigmoid(std::span<float> x, float factor) {
  for_each_part(x.size(), [=](auto part) HWY_ATTR {
    part.store(logistic(hn::Mul(part.load(x.data()), hn::Set(kFloats, factor))), x.data());
  });
}

HWY_FLATTEN inline void silu(std::span<float> x, float factor) {
  for_each_part(x.size(), [=](auto part) HWY_ATTR {
    const Vector scaled = hn::Mul(part.load(x.data()), hn::Set(kFloats, factor));
    part.store(hn::Mul(scaled, logistic(scaled)), x.data());
  });
}

inline float largest(std::span<const float> x) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Vector top = hn::Set(kFloats, kLowest);
  for_each_part(x.size(),
                [&](auto part) HWY_ATTR { top = hn::Max(top, part.fill_rest(part.load(x.data()), kLowest)); });
  return hn::GetLane(hn::MaxOfLanes(kFloats, top));
}

HWY_FLATTEN inline float exponentiate(std::span<const float> x, float top, float* out) {
  Vector sum = hn::Zero(kFloats);
  for_each_part(x.size(), [&](auto part) HWY_ATTR {
    const Vector power = exp_of_negative(part.fill_rest(hn::Sub(part.load(x.data()), hn::Set(kFloats, top)), 0));
    part.store(power, out);
    sum = hn::Add(sum, part.fill_rest(power, 0));
  });
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
}

}  // namespace volley::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
