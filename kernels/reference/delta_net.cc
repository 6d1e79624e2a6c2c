#include "kernels/reference/delta_net.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/arithmetic.h"
#include "kernels/reference/convolution.h"
#include "kernels/reference/reference_backend.h"

namespace volley {
namespace reference {
namespace {

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

void scale_to_length(std::span<float> x, float length) {
  constexpr float kEpsilon = 1e-6F;  // the model's definition fixes it
  const float factor = length / std::sqrt(dot(x, x.data()) + kEpsilon);
  for (float& value : x) value *= factor;
}

void normalize_queries_and_keys(const DeltaNetShape& shape, std::span<float> row) {
  for (int first = 0; first < shape.key_width(); first += shape.key_dim) {
    scale_to_length(row.subspan(first, shape.key_dim), 1 / std::sqrt(static_cast<float>(shape.key_dim)));
    scale_to_length(row.subspan(shape.key_width() + first, shape.key_dim), 1);
  }
}

void apply_gated_norm(const DeltaNet& op, int row, int head) {
  const DeltaNetShape& shape = op.shape;
  const std::span<float> out = op.out.row(row).subspan(head * shape.value_dim, shape.value_dim);
  const float* z = op.z[row] + head * shape.value_dim;
  normalize(out, op.parameters.norm.data(), shape.epsilon, out.data());
  for (int i = 0; i < shape.value_dim; ++i) out[i] *= shape.gate == GateActivation::kSilu ? silu(z[i]) : sigmoid(z[i]);
}

}  // namespace

DeltaStep delta_step(const DeltaNet& op, Rows<const float> mixed, int row, int head) {
  const DeltaNetShape& shape = op.shape;
  const int key_start = head / (shape.value_heads / shape.key_heads) * shape.key_dim;
  const int value_start = head * shape.value_dim;
  const float rate = std::exp(op.parameters.a_log[head]);
  return {.query = mixed.row(row).subspan(key_start, shape.key_dim),
          .key = mixed.row(row).subspan(shape.key_width() + key_start, shape.key_dim),
          .value = mixed.row(row).subspan(2 * shape.key_width() + value_start, shape.value_dim),
          .out = op.out.row(row).subspan(value_start, shape.value_dim),
          .decay = std::exp(-rate * softplus(op.a[row][head] + op.parameters.dt_bias[head])),
          .beta = sigmoid(op.b[row][head])};
}

Rows<float> starting_state(const DeltaNet& op, const Segment& segment, int head) {
  const DeltaNetShape& shape = op.shape;
  float* data = op.state.matrices + segment.slot * shape.state_size() + head * shape.key_dim * shape.value_dim;
  const Rows<float> state{data, shape.key_dim, shape.value_dim, shape.value_dim};
  if (segment.first_position == 0) std::ranges::fill(state.flat(), 0.0F);
  return state;
}

}  // namespace reference

void ReferenceBackend::apply_delta_rule(const DeltaNet& op, const Segment& segment, int head, Rows<const float> mixed) {
  const Rows<float> state = reference::starting_state(op, segment, head);
  std::vector<float> surprise(state.cols);
  for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
    const reference::DeltaStep step = reference::delta_step(op, mixed, row, head);
    for (float& value : state.flat()) value *= step.decay;
    std::ranges::copy(step.value, surprise.begin());
    for (int i = 0; i < state.rows; ++i) reference::add_scaled(-step.key[i], state.row(i), surprise.data());
    std::ranges::fill(step.out, 0.0F);
    for (int i = 0; i < state.rows; ++i) {
      reference::add_scaled(step.key[i] * step.beta, surprise, state[i]);
      reference::add_scaled(step.query[i], state.row(i), step.out.data());
    }
  }
}

void ReferenceBackend::delta_net(const Batch& batch, const DeltaNet& op) {
  note_kernel("delta_net");
  const Rows<float> mixed = mixed_.take(batch.size(), op.shape.channels());
  const reference::Convolution convolution{op.parameters.conv, op.shape.taps, 1, op.state.conv, op.qkv, mixed};
  for_each(convolution.parts(), [&](int part) { convolve_part(batch, convolution, part); });
  for_each(batch.size(), [&](int row) { reference::normalize_queries_and_keys(op.shape, mixed.row(row)); });
  for_each(op.shape.value_heads, [&](int head) {
    for (const Segment& segment : batch.segments) {
      if (segment.rows == 0) continue;
      apply_delta_rule(op, segment, head, mixed);
      for (int i = 0; i < segment.rows; ++i) reference::apply_gated_norm(op, segment.first_row + i, head);
    }
  });
}

}  // namespace volley
