#include "tests/kernels/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include "base/half.h"

namespace volley {
namespace {

template <class T>
T load(const std::byte* row, int col) {
  T value;
  std::memcpy(&value, row + col * sizeof(T), sizeof(T));
  return value;
}

double value_at(Element element, const std::byte* row, int col) {
  switch (element) {
    case Element::kByte:
      return load<uint8_t>(row, col);
    case Element::kHalf:
      return to_float(load<Half>(row, col));
    case Element::kFloat:
      return load<float>(row, col);
    case Element::kInt32:
      return load<int32_t>(row, col);
    case Element::kUint64:
      break;
  }
  return static_cast<double>(load<uint64_t>(row, col));
}

double root_mean_square(const Geometry& geometry, const std::byte* row) {
  double squares = 0;
  for (int col = 0; col < geometry.cols; ++col) {
    const double value = value_at(geometry.element, row, col);
    if (std::isfinite(value)) squares += value * value;
  }
  return std::sqrt(squares / geometry.cols);
}

struct Miss {
  int64_t index;  // with the rows side by side
  double got;
  double want;
  double allowed;

  double excess() const {
    const double ratio = std::abs(got - want) / allowed;
    return std::isnan(ratio) ? std::numeric_limits<double>::infinity() : ratio;
  }
};

std::vector<Miss> find_misses(const Geometry& geometry, const std::byte* got, const std::byte* want,
                              Tolerance tolerance) {
  std::vector<Miss> misses;
  for (int row = 0; row < geometry.rows; ++row) {
    const size_t start = (geometry.offset + static_cast<size_t>(row) * geometry.stride) * geometry.element_bytes();
    if (std::memcmp(got + start, want + start, geometry.cols * geometry.element_bytes()) == 0) continue;
    const double scale = std::max(tolerance.least_scale, root_mean_square(geometry, want + start));
    for (int col = 0; col < geometry.cols; ++col) {
      const double x = value_at(geometry.element, got + start, col);
      const double y = value_at(geometry.element, want + start, col);
      if (x == y || (std::isnan(x) && std::isnan(y))) continue;
      const double allowed = tolerance.noise * (std::abs(y) + scale) + tolerance.rounding * std::abs(y);
      if (std::isfinite(y) && std::abs(x - y) <= allowed) continue;
      misses.push_back({int64_t{row} * geometry.cols + col, x, y, allowed});
    }
  }
  return misses;
}

int64_t coordinate(int64_t index, const std::vector<Axis>& axes, size_t axis) {
  for (size_t later = axes.size() - 1; later > axis; --later) index /= axes[later].size;
  return axis == 0 ? index : index % axes[axis].size;
}

std::string describe(const Miss& miss, const std::vector<Axis>& axes) {
  std::string text;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    text += fmt::format("{} {}, ", axes[axis].name, coordinate(miss.index, axes, axis));
  }
  return text + fmt::format("got {:.8g}, want {:.8g} +- {:.2g}", miss.got, miss.want, miss.allowed);
}

// "0-7 16-23 ...": the pattern of the wrong elements often points at the fault.
std::string describe_runs(const std::set<int64_t>& values) {
  constexpr int kMostRuns = 8;
  std::string text;
  auto at = values.begin();
  for (int run = 0; run < kMostRuns && at != values.end(); ++run) {
    const int64_t first = *at;
    int64_t last = first;
    for (++at; at != values.end() && *at == last + 1; ++at) ++last;
    text += first == last ? fmt::format(" {}", first) : fmt::format(" {}-{}", first, last);
  }
  return at == values.end() ? text : fmt::format("{} ... {} ({} in all)", text, *values.rbegin(), values.size());
}

std::string describe(const std::vector<Miss>& misses, const Geometry& geometry, const std::vector<Axis>& axes) {
  std::string text = fmt::format(
      "{} of {} elements are wrong ({} NaN, {} zero, {} where NaN belongs)\n    worst: {}\n    first: {}\n   ",
      misses.size(), int64_t{geometry.rows} * geometry.cols,
      std::ranges::count_if(misses, [](const Miss& miss) { return std::isnan(miss.got); }),
      std::ranges::count(misses, 0.0, &Miss::got),
      std::ranges::count_if(misses, [](const Miss& miss) { return std::isnan(miss.want); }),
      describe(std::ranges::max(misses, {}, &Miss::excess), axes), describe(misses.front(), axes));
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    std::set<int64_t> values;
    for (const Miss& miss : misses) values.insert(coordinate(miss.index, axes, axis));
    text += fmt::format(" {}:{};", axes[axis].name, describe_runs(values));
  }
  return text + "\n";
}

std::string describe_stray_writes(const Geometry& geometry, const std::byte* got, const std::byte* want) {
  const size_t size = geometry.element_bytes();
  if (std::memcmp(got, want, geometry.offset * size) != 0) return "written before the first row\n";
  for (int row = 0; row < geometry.rows; ++row) {
    const size_t end = (geometry.offset + static_cast<size_t>(row) * geometry.stride + geometry.cols) * size;
    if (std::memcmp(got + end, want + end, (geometry.stride - geometry.cols) * size) != 0) {
      return fmt::format("written past the end of row {}\n", row);
    }
  }
  return {};
}

}  // namespace

size_t Geometry::element_bytes() const {
  if (element == Element::kByte) return 1;
  if (element == Element::kHalf) return 2;
  return element == Element::kUint64 ? 8 : 4;
}

std::string describe_differences(const Geometry& geometry, const std::byte* got, const std::byte* want,
                                 Tolerance tolerance, const std::vector<Axis>& axes) {
  if (std::memcmp(got, want, geometry.bytes()) == 0) return {};
  std::string stray = describe_stray_writes(geometry, got, want);
  const std::vector<Miss> misses = find_misses(geometry, got, want, tolerance);
  if (misses.empty()) return stray;
  return stray + describe(misses, geometry, axes.empty() ? std::vector<Axis>{{"row"}, {"col", geometry.cols}} : axes);
}

}  // namespace volley
