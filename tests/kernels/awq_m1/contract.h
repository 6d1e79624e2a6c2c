#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// The AWQ M1 contract of docs/kernels.md, written again in FP64 and with none of the project's layout code.
namespace volley::contract {

// To the nearest FP16 value, ties to even.
double h(double value);

// Codes are [input][output]; zero points and scales are [group][output].
struct Quantized {
  int inputs = 0;
  int outputs = 0;
  int group = 0;
  std::vector<uint8_t> codes;
  std::vector<uint8_t> zero_points;
  std::vector<double> scales;

  // Inputs of deviation one give outputs of about the same.
  static Quantized random(int inputs, int outputs, int group, uint64_t key);

  // Every `step`-th output from the first, and a range of the inputs, in groups of `new_group`.
  Quantized outputs_from(int first, int count, int step) const;
  Quantized inputs_from(int first, int count, int new_group) const;

  std::vector<double> times(std::span<const double> x) const;

  // As the operator wants them.
  std::vector<std::byte> tiled_codes() const;
  std::vector<std::byte> metadata(int record_bytes) const;
};

// Rows of `values` as an AWQ GEMM checkpoint packs them, eight outputs to a word.
std::vector<uint32_t> gemm_words(std::span<const uint8_t> values);

struct Expert {
  Quantized w13;
  Quantized w2;

  static Expert random(int hidden, int width, int group, uint64_t key);
  Expert shard(int rank, int ranks, int down_group) const;

  // SiLU is multiplied by `silu_factor` before it is rounded, to find what its own error may change.
  std::vector<double> intermediate(std::span<const double> x, double silu_factor = 1) const;
};

struct Result {
  std::vector<double> intermediate;  // [route][channel]
  std::vector<double> output;
};

// A null expert is an invalid route.
Result evaluate(std::span<const double> x, const std::vector<const Expert*>& routes, std::span<const float> weights,
                int width);

// FP16 values, uniform within `bound` of zero.
std::vector<double> random_input(int size, double bound, uint64_t key);

}  // namespace volley::contract
