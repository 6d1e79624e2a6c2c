#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/operators.h"
#include "model/memory/stage_memory.h"
#include "runtime/engine/distribution.h"
#include "runtime/image/prompt_image.h"

namespace volley {

// A sequence's tokens and its place in the ranks' memory.
struct Sequence {
  std::vector<int32_t> tokens;
  int processed = 0;  // the tokens that have been through the model
  int slot = 0;
  std::vector<int32_t> pages;       // at least those of the tokens to be processed
  std::vector<PromptImage> images;  // in order
  int32_t image_pad = 0;            // the token that the model gets for each of theirs
  int offered = 0;                  // the tokens that have been in a step's draft_tokens

  // Replaces the pad tokens of each image by negative ids that are made from its content. So wherever sequences are
  // compared by their tokens, as in the prefix cache, two images differ.
  void take_images(std::vector<PromptImage> prompt_images);
  int32_t model_token(int position) const {
    return tokens[position] < kNoToken && !images.empty() ? image_pad : tokens[position];
  }
};

struct StateCopy {
  int32_t from_slot;
  int32_t to_slot;
};

struct PageCopy {
  int32_t from_page;
  int32_t to_page;
};

struct DraftRequest {
  int32_t segment = 0;
  int32_t first_output = 0;  // the first of the outputs that decide where drafting starts
  int32_t count = 0;
  std::optional<int32_t> next_page;  // the sequence's next KV page, which drafts may reach
};

// An image of the sequence in a state slot.
struct ImagePlace {
  int32_t slot;
  int32_t first_token;
  PatchGrid grid;
};

// A part of encoding one image: see run_tower.
struct TowerWork {
  PatchGrid grid;
  Range pieces;
  std::vector<uint8_t> pixels;  // all of the image's patches, with its first piece
};

// One pass through the model. It is complete in itself: between steps a rank keeps only KV pages, state slots, the
// image in its vision tower and the MTP head's short vocabulary.
struct Step {
  // Enough for any n-gram that PLE hashes.
  static constexpr int kPrecedingTokens = 7;

  std::vector<StateCopy> copies;      // made before the rows run; they save and restore recurrent state
  std::vector<PageCopy> page_copies;  // made before the rows too; each list is made in order
  std::vector<BatchRow> rows;
  std::vector<Segment> segments;
  std::vector<int32_t> pages;      // each segment's, up to its last position
  std::vector<int32_t> preceding;  // kPrecedingTokens for each segment, aligned to the end
  std::vector<int32_t> output_rows;
  std::vector<SampleRequest> requests;  // one for each output row
  std::vector<SeenToken> seen;
  std::vector<uint32_t> masks;
  std::vector<int32_t> ranked;   // outputs whose likeliest tokens are wanted, in rising order
  bool describe = false;         // keeps a Distribution of each output
  std::vector<int32_t> buckets;  // for those distributions: none, or bucket_tokens for each output
  std::vector<DraftRequest> drafts;
  std::vector<int32_t> draft_tokens;  // new ones of those sequences, for the MTP head's short vocabulary
  std::vector<ImagePlace> images;     // all of each segment's, in order. Its rows may lie only in the one in the tower.
  TowerWork tower;                    // done before the rows

  // Adds the next `count` unprocessed tokens of `sequence`, and counts them as processed. Returns their first row.
  int add(Sequence& sequence, int count);
  // Adds a speculative window: the sequence's one unprocessed token, now counted as processed, and then `guesses`.
  // Returns its first row. The next segment in this slot, or in a copy of it, starts after the last accepted row.
  int verify(Sequence& sequence, std::span<const int32_t> guesses);
  // Asks for the token after `row`; `seen_tokens` matters only to penalties.
  void sample(int row, const SamplingSettings& settings, std::span<const SeenToken> seen_tokens = {});
  // Limits the latest output to the tokens of a mask (see mask_allows); at most StageShard::decode_rows() of them.
  void restrict_to(std::span<const uint32_t> mask);
  // Asks for the kMaxAlternatives likeliest tokens of the latest output.
  void rank_alternatives() { ranked.push_back(static_cast<int32_t>(requests.size()) - 1); }
  // Asks for the log probability of `token` after `row`.
  void score(int row, int32_t token);
  // Asks for drafts to follow the token that the latest segment gives its sequence: that of its last row or, in a
  // window, of the first row that differs from the next guess. Those rows must be the latest outputs. There are fewer
  // than `count` where the sequence's pages or the context end.
  void draft(Sequence& sequence, int count);

  std::span<const int32_t> pages_of(int segment) const;
};

struct StepResult {
  std::vector<Sample> samples;                          // one for each request
  std::vector<std::vector<TokenLogprob>> alternatives;  // one for each of Step::ranked; empty where the sample failed
  std::vector<std::vector<int32_t>> drafts;             // one for each of Step::drafts
};

// The pages that a segment's sequence has reached.
constexpr int page_count(const Segment& segment) {
  return ceil_div(segment.first_position + segment.rows, kPageTokens);
}

// BadInput unless the step stays within the memory that was planned.
void check_step(const Step& step, const StageShard& shard, int vocabulary);

}  // namespace volley
