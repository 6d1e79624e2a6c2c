#pragma once

#include <cstdint>
#include <span>

#include "base/rows.h"
#include "kernels/gemv_shape.h"
#include "kernels/ops/batch.h"
#include "kernels/ops/sampling.h"

// What the passes of an MTP head need beside a layer's operators.
namespace volley {

// Each run of `width` values in a row is normalised alone.
struct StreamNorm {
  Rows<const float> in;  // [rows, streams * width], as is `out`
  std::span<const float> weights;
  Rows<float> out;
};

struct DraftNorms {
  int width = 0;
  float epsilon = 0;
  StreamNorm hidden;
  StreamNorm embedding;  // as many rows
};

// The drafts of one sequence. They go on from the first row of a window whose sample is not the next guess, or else
// from its last row.
struct DraftChain {
  static constexpr int kMostGuesses = kFewRows - 1;

  int32_t first_output;    // the window's first, among the step's samples
  int32_t first_position;  // of that row
  int32_t slot;
  int32_t next_draft;  // the sample that receives its next draft
  int32_t guess_count;
  int32_t guesses[kMostGuesses];
};

// Row i of a pass belongs to chain i. These operators write the next pass's Batch, so on a GPU no kernel overlaps them.
struct DraftChains {
  std::span<DraftChain> chains;
  std::span<Sample> samples;           // the step's, and after them room for the drafts
  Rows<const RowShifts> shifts_ahead;  // [chain, position - first_position]; empty if `shifts` is
  std::span<BatchRow> rows;
  std::span<Segment> segments;
  std::span<RowShifts> shifts;
  std::span<SampleRequest> requests;

  constexpr void move_to(int index, int32_t token, int32_t position) const {
    rows[index] = {token, position, index};
    segments[index] = {index, 1, position, chains[index].slot};
    requests[index].position = position + 1;
    if (!shifts.empty()) shifts[index] = shifts_ahead[index][position - chains[index].first_position];
  }

  // Takes a pass's sample as the chain's next draft and next token. A chain that has failed stays so.
  constexpr void advance(int index, Sample guess) const {
    if (rows[index].token == kNoToken) guess.token = kNoToken;
    samples[chains[index].next_draft++] = guess;
    move_to(index, guess.token, rows[index].position + 1);
  }
};

// Finds where each chain starts, and makes the inputs of the first pass.
struct DraftStart {
  DraftChains pass;
  std::span<const SampleRequest> requests;  // the step's
  History history;                          // of the model's hidden states
  Rows<float> hidden;                       // [chains, history.width]

  constexpr int accepted(int index) const {
    const DraftChain& chain = pass.chains[index];
    int count = 0;
    while (count < chain.guess_count && pass.samples[chain.first_output + count].token == chain.guesses[count]) ++count;
    return count;
  }

  constexpr const float* hidden_of(int index, int accepted_count) const {
    return history.at(pass.chains[index].slot, pass.chains[index].first_position + accepted_count);
  }

  // The head samples with the request's own noise, so it draws the model's token wherever their logits are close.
  constexpr void start(int index, int accepted_count) const {
    const DraftChain& chain = pass.chains[index];
    const int output = chain.first_output + accepted_count;
    pass.requests[index] = {.settings = requests[output].settings, .seen = requests[output].seen};
    pass.move_to(index, pass.samples[output].token, chain.first_position + accepted_count);
  }
};

// Puts the logits of a short vocabulary at their tokens' ids, and -infinity at all others.
struct LogitSpread {
  Rows<const float> in;  // [rows, kRowGroupSize * first_tokens.size()]
  // The first of the consecutive tokens of each row group of columns, or kNoToken. No token is in two groups.
  std::span<const int32_t> first_tokens;
  Rows<float> out;  // [rows, vocabulary]
};

}  // namespace volley
