#include "runtime/engine/head_pass.h"

#include <algorithm>
#include <array>

#include "parallel/activity.h"
#include "runtime/engine/batches.h"

namespace volley {

HeadPass::HeadPass(const StageMemory& memory, const Head& head, Operators& ops, Communicator& communicator,
                   const Batch& batch)
    : memory_(memory),
      head_(head),
      ops_(ops),
      communicator_(communicator),
      batch_(batch),
      x_(memory.activations.block_in.first(batch.size())) {}

void HeadPass::make_own_logits(Rows<const float> inputs, Rows<float> logits) {
  ops_.linear(inputs, std::array{Gemm{head_.matrix, logits.columns(head_.first_token, head_.matrix.rows)}});
}

void HeadPass::sample(int first, Rows<float> logits) {
  const int count = logits.rows;
  ops_.sample({logits.columns(0, head_.vocabulary), head_.requests.subspan(first, count), head_.seen,
               head_.samples.subspan(first, count), head_.masks, head_.ranked.subspan(first, count)});
}

// A rank gets the logits of its own rows alone, and the ranks then exchange their samples.
void HeadPass::sample_in_shares(int first, Rows<float> logits) {
  const int each = ceil_div(logits.rows, head_.ranks);
  communicator_.gather_columns(logits, each);
  if (const auto [start, count] = row_share(logits.rows, head_.ranks, head_.rank); count > 0)
    sample(first + start, logits.slice(start, count));
  communicator_.all_gather(std::as_writable_bytes(head_.samples.subspan(first, each * head_.ranks)));
  communicator_.all_gather(std::as_writable_bytes(head_.ranked.subspan(first, each * head_.ranks)));
}

void HeadPass::choose_tokens(int outputs, const LogitsObserver& observe) {
  for (int first = 0; first < outputs; first += head_.logits.rows) {
    note_operation("the head");
    const int count = std::min(head_.logits.rows, outputs - first);
    const Rows<float> inputs = head_.inputs.first(count);
    const Rows<float> logits = head_.logits.first(count);
    ops_.gather_rows(x_, head_.output_rows.subspan(first, count), inputs);
    make_own_logits(inputs, logits);
    if (!observe && shares_samples(head_.ranks, count) &&
        first + round_up(count, head_.ranks) <= std::ssize(head_.ranked)) {
      sample_in_shares(first, logits);
      continue;
    }
    communicator_.all_gather_columns(logits);
    sample(first, logits);
    if (observe) observe(first, logits.columns(0, head_.vocabulary));
  }
}

// An MTP head continues from all the streams, or from the only one once it is normalised.
void HeadPass::hand_over(const DraftHead& draft) {
  const Rows<float> hidden = memory_.residual.streams == 1 ? x_ : memory_.activations.residual.first(batch_.size());
  ops_.gather_rows(hidden, draft.from_step.first(batch_.size()), draft.hidden);
  ops_.gather_rows(draft.history_rows, draft.from_history.first(batch_.size()), draft.hidden);
  ops_.keep_history(batch_, hidden, draft.history);
}

void HeadPass::join_inputs(const DraftHead& draft) {
  const auto [width, streams, low_rank, epsilon] = memory_.residual;
  const Rows<float> hidden = draft.hidden.first(batch_.size());
  const Rows<float> normed = memory_.activations.residual.first(batch_.size());
  const Rows<float> y = memory_.activations.block_out.first(batch_.size());
  ops_.embed(batch_, draft.embedding, y);
  communicator_.all_reduce(y.flat());
  ops_.norm_draft_inputs({width, epsilon, {hidden, draft.hidden_norm, normed}, {y, draft.embedding_norm, x_}});
  const auto by_stream = [](Rows<float> rows, int count, int cols) {
    return Rows<float>{rows.data, rows.rows * count, cols, cols};
  };
  ops_.linear(by_stream(normed, streams, width),
              std::array{Gemm{draft.from_hidden, by_stream(hidden, streams, width)}});
  ops_.linear(x_, std::array{Gemm{draft.from_embedding, y}});
}

// They are spread over the whole vocabulary, because noise, penalties and biases go by a token's id.
void HeadPass::make_short_logits(const ShortHead& head, Rows<const float> inputs, Rows<float> logits) {
  const Rows<float> few = head.logits.first(inputs.rows);
  ops_.linear(inputs, std::array{Gemm{head.common, few.columns(head.first_column, head.common.rows)},
                                 Gemm{head.own, few.columns(head.first_column + head.common.rows, head.own.rows)}});
  communicator_.all_gather_columns(few);
  ops_.spread_logits({few, head.first_tokens, logits});
}

void HeadPass::guess_tokens(const DraftHead& draft) {
  const int rows = batch_.size();
  if (memory_.residual.streams == 1) ops_.gather_rows(x_, head_.output_rows.first(rows), draft.hidden.first(rows));
  for (int first = 0; first < rows; first += head_.logits.rows) {
    note_operation("the drafts");
    const int count = std::min(head_.logits.rows, rows - first);
    const Rows<float> logits = head_.logits.first(count);
    if (draft.short_head) {
      make_short_logits(*draft.short_head, x_.slice(first, count), logits.columns(0, head_.vocabulary));
    } else {
      make_own_logits(x_.slice(first, count), logits);
      communicator_.all_gather_columns(logits);
    }
    ops_.sample({logits.columns(0, head_.vocabulary), draft.requests.subspan(first, count), head_.seen,
                 draft.guesses.subspan(first, count), head_.masks});
  }
  ops_.advance_drafts(device_chains(memory_.activations, head_, draft, rows), draft.guesses);
}

}  // namespace volley
