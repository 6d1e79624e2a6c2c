#include <algorithm>
#include <limits>

#include "kernels/reference/arithmetic.h"
#include "kernels/reference/reference_backend.h"

namespace volley {

void ReferenceBackend::norm_draft_inputs(const DraftNorms& op) {
  note_kernel("norm_draft_inputs");
  for_each(op.hidden.in.rows, [&](int row) {
    for (const auto& [in, weights, out] : {op.hidden, op.embedding}) {
      for (int first = 0; first < in.cols; first += op.width) {
        reference::normalize(in.row(row).subspan(first, op.width), &weights[first], op.epsilon, out[row] + first);
      }
    }
  });
}

void ReferenceBackend::start_drafts(const DraftStart& op) {
  note_kernel("start_drafts");
  for (int index = 0; index < std::ssize(op.pass.chains); ++index) {
    const int accepted = op.accepted(index);
    op.start(index, accepted);
    std::copy_n(op.hidden_of(index, accepted), op.hidden.cols, op.hidden[index]);
  }
}

void ReferenceBackend::advance_drafts(const DraftChains& pass, std::span<const Sample> guesses) {
  note_kernel("advance_drafts");
  for (int index = 0; index < std::ssize(pass.chains); ++index) pass.advance(index, guesses[index]);
}

void ReferenceBackend::spread_logits(const LogitSpread& op) {
  note_kernel("spread_logits");
  for_each(op.in.rows, [&](int row) {
    std::ranges::fill(op.out.row(row), -std::numeric_limits<float>::infinity());
    for (int group = 0; group < std::ssize(op.first_tokens); ++group) {
      const int32_t first = op.first_tokens[group];
      if (first != kNoToken) std::copy_n(op.in[row] + group * kRowGroupSize, kRowGroupSize, op.out[row] + first);
    }
  });
}

}  // namespace volley
