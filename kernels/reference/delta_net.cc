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

// The head's matrix as the segment finds it: cleared if the sequence starts here, and a `copy` if it is tentative.
Rows<float> starting_state(const DeltaNet& op, const Segment& segment, int head, std::vector<float>& copy) {
  const DeltaNetShape& shape = op.shape;
  float* data = op.state.matrices + segment.slot * shape.state_size() + head * shape.key_dim * shape.value_dim;
  Rows<float> state{data, shape.key_dim, shape.value_dim, shape.value_dim};
  if (segment.tentative != 0) {
    copy.assign(state.flat().begin(), state.flat().end());
    state.data = copy.data();
  }
  if (segment.first_position == 0) std::ranges::fill(state.flat(), 0.0F);
  return state;
}

void keep_gates(const DeltaNet& op, const Segment& segment) {
  for (int offset = 0; offset < segment.rows; ++offset) {
    float* kept = op.state.gates.at(segment.slot, segment.first_position + offset);
    std::ranges::copy(op.a.row(segment.first_row + offset), kept);
    std::ranges::copy(op.b.row(segment.first_row + offset), kept + op.shape.value_heads);
  }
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

}  // namespace reference

void ReferenceBackend::apply_delta_rule(const DeltaNet& op, const Segment& segment, int head, Rows<const float> mixed,
                                        Rows<float> state) {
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
    std::vector<float> copy;
    for (const Segment& segment : batch.segments) {
      if (segment.rows == 0) continue;
      apply_delta_rule(op, segment, head, mixed, reference::starting_state(op, segment, head, copy));
      for (int i = 0; i < segment.rows; ++i) reference::apply_gated_norm(op, segment.first_row + i, head);
    }
  });
  for (const Segment& segment : batch.segments) {
    if (segment.tentative != 0) reference::keep_gates(op, segment);
  }
}

// Runs the operator again on the saved inputs, this time updating the state, and discards its output.
void ReferenceBackend::replay_delta_net(const DeltaNetReplay& op) {
  note_kernel("replay_delta_net");
  const int channels = op.shape.channels();
  const int heads = op.shape.value_heads;
  const int width = op.shape.value_width();
  for (const Segment& kept : op.segments) {
    const Rows<float> all = replayed_.take(kept.rows, channels + 2 * heads + 2 * width);
    const Rows<float> qkv = all.columns(0, channels);
    const Rows<float> gates = all.columns(channels, 2 * heads);
    const Rows<float> z = all.columns(channels + 2 * heads, width);
    std::ranges::fill(all.flat(), 0.0F);
    std::vector<BatchRow> rows(kept.rows);
    for (int row = 0; row < kept.rows; ++row) rows[row].position = kept.first_position + row;
    const Segment segment{0, kept.rows, kept.first_position, kept.slot};
    for (const auto& [parameters, state] : op.layers) {
      for (int row = 0; row < kept.rows; ++row) {
        std::copy_n(state.conv.at(kept.slot, rows[row].position), qkv.cols, qkv[row]);
        std::copy_n(state.gates.at(kept.slot, rows[row].position), gates.cols, gates[row]);
      }
      delta_net({rows, {&segment, 1}}, {op.shape, parameters, state, qkv, z, gates.columns(0, heads),
                                        gates.columns(heads, heads), all.columns(all.cols - width, width)});
    }
  }
}

}  // namespace volley
