#include "tests/kernels/awq_m1/contract.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/half.h"
#include "base/random.h"

namespace volley::contract {
namespace {

void append(std::vector<std::byte>& bytes, uint32_t value, int count) {
  for (int i = 0; i < count; ++i) bytes.push_back(static_cast<std::byte>(value >> (8 * i)));
}

uint16_t bits_of(double exact) { return to_half(static_cast<float>(exact)).bits; }

}  // namespace

double h(double value) {
  const int spacing = std::max(value == 0 ? 0 : std::ilogb(value), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(value, -spacing)), spacing);
}

Quantized Quantized::random(int inputs, int outputs, int group, uint64_t key) {
  constexpr double kLevelDeviation = 6.5;
  Quantized matrix{inputs, outputs, group};
  for (int i = 0; i < inputs * outputs; ++i) matrix.codes.push_back(random_bits(key, i) % 16);
  for (int i = 0; i < inputs / group * outputs; ++i) {
    const uint64_t bits = random_bits(~key, i);
    matrix.zero_points.push_back(bits % 16);
    matrix.scales.push_back(h((0.5 + unit_interval(bits)) / kLevelDeviation / std::sqrt(inputs)));
  }
  return matrix;
}

Quantized Quantized::outputs_from(int first, int count, int step) const {
  Quantized part{inputs, count, group};
  for (int k = 0; k < inputs; ++k) {
    for (int n = first; n < first + count * step; n += step) {
      part.codes.push_back(codes[k * outputs + n]);
      if (k % group != 0) continue;
      part.zero_points.push_back(zero_points[k / group * outputs + n]);
      part.scales.push_back(scales[k / group * outputs + n]);
    }
  }
  return part;
}

Quantized Quantized::inputs_from(int first, int count, int new_group) const {
  Quantized part{count, outputs, new_group};
  for (int k = first; k < first + count; ++k) {
    for (int n = 0; n < outputs; ++n) {
      part.codes.push_back(codes[k * outputs + n]);
      if ((k - first) % new_group != 0) continue;
      part.zero_points.push_back(zero_points[k / group * outputs + n]);
      part.scales.push_back(scales[k / group * outputs + n]);
    }
  }
  return part;
}

std::vector<double> Quantized::times(std::span<const double> x) const {
  std::vector<double> sums(outputs);
  for (int k = 0; k < inputs; ++k) {
    if (x[k] == 0) continue;
    for (int n = 0; n < outputs; ++n) {
      const int record = k / group * outputs + n;
      sums[n] += x[k] * h(codes[k * outputs + n] * scales[record] + h(-scales[record] * zero_points[record]));
    }
  }
  for (double& sum : sums) sum = h(sum);
  return sums;
}

std::vector<std::byte> Quantized::tiled_codes() const {
  constexpr std::array kInputOfNibble{0, 2, 4, 6, 1, 3, 5, 7};
  std::vector<std::byte> bytes;
  for (int tile = 0; tile < outputs; tile += 32) {
    for (int k = 0; k < inputs; k += 8) {
      for (int n = tile; n < tile + 32; ++n) {
        uint32_t word = 0;
        for (int i = 0; i < 8; ++i) word |= uint32_t{codes[(k + kInputOfNibble.at(i)) * outputs + n]} << (4 * i);
        append(bytes, word, 4);
      }
    }
  }
  return bytes;
}

std::vector<std::byte> Quantized::metadata(int record_bytes) const {
  std::vector<std::byte> bytes;
  for (size_t i = 0; i < scales.size(); ++i) {
    append(bytes, bits_of(scales[i]), 2);
    append(bytes, record_bytes == 3 ? zero_points[i] : bits_of(h(-scales[i] * zero_points[i])), record_bytes - 2);
  }
  return bytes;
}

std::vector<uint32_t> gemm_words(std::span<const uint8_t> values) {
  constexpr std::array kNibbleOfOutput{0, 4, 1, 5, 2, 6, 3, 7};
  std::vector<uint32_t> words(values.size() / 8);
  for (size_t i = 0; i < values.size(); ++i) words[i / 8] |= uint32_t{values[i]} << (4 * kNibbleOfOutput.at(i % 8));
  return words;
}

Expert Expert::random(int hidden, int width, int group, uint64_t key) {
  return {Quantized::random(hidden, 2 * width, group, random_bits(key, 0)),
          Quantized::random(width, hidden, group, random_bits(key, 1))};
}

Expert Expert::shard(int rank, int ranks, int down_group) const {
  const int width = w2.inputs / ranks;
  return {w13.outputs_from(2 * width * rank, 2 * width, 1), w2.inputs_from(width * rank, width, down_group)};
}

std::vector<double> Expert::intermediate(std::span<const double> x, double silu_factor) const {
  const std::vector<double> sums = w13.times(x);
  std::vector<double> channels;
  for (size_t gate = 0; gate < sums.size(); gate += 2) {
    channels.push_back(h(h(silu_factor * sums[gate] / (1 + std::exp(-sums[gate]))) * sums[gate + 1]));
  }
  return channels;
}

Result evaluate(std::span<const double> x, const std::vector<const Expert*>& routes, std::span<const float> weights,
                int width) {
  Result result{{}, std::vector<double>(x.size())};
  for (size_t route = 0; route < routes.size(); ++route) {
    const Expert* expert = routes[route];
    const std::vector<double> channels = expert != nullptr ? expert->intermediate(x) : std::vector<double>(width);
    result.intermediate.insert(result.intermediate.end(), channels.begin(), channels.end());
    if (expert == nullptr) continue;
    const std::vector<double> y = expert->w2.times(channels);
    for (size_t n = 0; n < y.size(); ++n) result.output[n] += weights[route] * y[n];
  }
  for (double& sum : result.output) sum = h(sum);
  return result;
}

std::vector<double> random_input(int size, double bound, uint64_t key) {
  std::vector<double> x(size);
  for (int k = 0; k < size; ++k) x[k] = h(bound * (2 * unit_interval(random_bits(key, k)) - 1));
  return x;
}

}  // namespace volley::contract
