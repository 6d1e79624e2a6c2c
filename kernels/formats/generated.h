#pragma once

#include <bit>
#include <cstdint>

#include "base/anywhere.h"
#include "base/half.h"
#include "base/random.h"
#include "kernels/formats/expert.h"
#include "kernels/formats/matrix.h"

// Random weights written straight in their resident format, one independent piece at a time, so that the host and a
// GPU generate the same bytes. All are uniform with mean zero and the given standard deviation.
namespace volley {

inline constexpr float kUniformBound = 1.7320508F;  // of a uniform distribution of deviation one

constexpr float generated_weight(uint64_t key, uint64_t index, float deviation) {
  return (2 * unit_interval(random_bits(key, index)) - 1) * (kUniformBound * deviation);
}

// A piece of a matrix is one element of its padded rows.
constexpr size_t generated_pieces(const Matrix& matrix) {
  return static_cast<size_t>(matrix.rows) * MatrixFormat::padded(matrix.cols);
}

VOLLEY_ANYWHERE inline void generate_piece(const Matrix& matrix, size_t piece, uint64_t key, float deviation) {
  const bool padding = piece % MatrixFormat::padded(matrix.cols) >= static_cast<size_t>(matrix.cols);
  const float weight = padding ? 0 : generated_weight(key, piece, deviation);
  void* codes = matrix.codes;
  if (matrix.format.encoding == MatrixEncoding::kF32) {
    static_cast<float*>(codes)[piece] = weight;
  } else if (matrix.format.encoding == MatrixEncoding::kF16) {
    static_cast<Half*>(codes)[piece] = to_half(weight);
  } else {
    const float step = kUniformBound * deviation / 127.5F;
    static_cast<int8_t*>(codes)[piece] = static_cast<int8_t>(weight / step);
    if (piece < matrix.scale_count())
      matrix.scales[piece] = step * (0.75F + unit_interval(random_bits(~key, piece)) / 2);
  }
}

// A piece of an AWQ matrix is one word of codes.
constexpr size_t generated_pieces(const AwqMatrix& matrix) { return matrix.code_bytes() / 4; }

VOLLEY_ANYWHERE inline void generate_piece(const AwqMatrix& matrix, std::byte* slot, size_t piece, uint64_t key,
                                           float deviation) {
  constexpr float kCodeDeviation = 4.64F;  // of q - z, with q uniform in 0..15 and z 7 or 8
  const uint64_t bits = random_bits(key, piece);
  void* codes = slot + matrix.codes_offset;
  static_cast<uint32_t*>(codes)[piece] = static_cast<uint32_t>(bits);
  if (piece * matrix.metadata_bytes >= matrix.metadata_size()) return;
  const Half scale = to_half(deviation / kCodeDeviation * (0.75F + unit_interval(bits) / 2));
  const uint32_t zero = 7 + ((bits >> 32) & 1);
  const uint32_t rest = matrix.metadata_bytes == 3 ? zero : to_half(-static_cast<float>(zero) * to_float(scale)).bits;
  const uint32_t record = scale.bits | (rest << 16);
  for (int byte = 0; byte < matrix.metadata_bytes; ++byte) {
    slot[matrix.metadata_offset + piece * matrix.metadata_bytes + byte] = static_cast<std::byte>(record >> (8 * byte));
  }
}

struct ExpertDeviations {
  float gate_up;
  float down;
};

constexpr size_t generated_pieces(const ExpertLayout& layout) {
  if (layout.format.encoding == ExpertEncoding::kAwq) {
    return generated_pieces(layout.awq_gate_up()) + generated_pieces(layout.awq_down());
  }
  return size_t{2} * layout.width * MatrixFormat::padded(layout.hidden) +
         static_cast<size_t>(layout.hidden) * MatrixFormat::padded(layout.width);
}

VOLLEY_ANYWHERE inline void generate_piece(const ExpertPool& pool, int slot, size_t piece, uint64_t key,
                                           ExpertDeviations deviations) {
  const ExpertLayout& layout = pool.layout;
  std::byte* bytes = pool.slot(slot).data();
  const bool awq = layout.format.encoding == ExpertEncoding::kAwq;
  const size_t first = awq ? generated_pieces(layout.awq_gate_up()) : generated_pieces(layout.dense_gate_up(bytes));
  const bool down = piece >= first;
  const uint64_t matrix_key = random_bits(key, 2 * slot + (down ? 1 : 0));
  const float deviation = down ? deviations.down : deviations.gate_up;
  if (down) piece -= first;
  if (awq) {
    generate_piece(down ? layout.awq_down() : layout.awq_gate_up(), bytes, piece, matrix_key, deviation);
  } else {
    generate_piece(down ? layout.dense_down(bytes) : layout.dense_gate_up(bytes), piece, matrix_key, deviation);
  }
}

}  // namespace volley
