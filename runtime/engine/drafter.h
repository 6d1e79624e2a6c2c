#pragma once

#include <optional>
#include <span>
#include <vector>

#include "parallel/communicator.h"
#include "runtime/engine/batches.h"
#include "runtime/engine/draft_vocabulary.h"
#include "runtime/engine/image_feed.h"
#include "runtime/engine/step.h"

namespace volley {

// Runs the MTP head, on every rank of the last stage. The head's row at position t joins the model's hidden state at t
// with the token at t + 1, so it lags one position behind a step. The sizes of its passes never depend on a sampled
// token, so the host queues them without waiting, and the ranks of a tensor group always enter the same collectives.
class Drafter {
 public:
  // The arguments must outlive it; `head` and `draft` are those of `memory`.
  Drafter(const StageMemory& memory, const Head& head, const DraftHead& draft, const StageShard& shard,
          Backend& backend, Communicator& communicator, ImageFeed& images);

  // Before the step's forward pass: tells it where the head's input hidden states come from.
  void add_sources(const Step& step, Uploads& uploads) const;
  // After that pass: gives the head's KV cache an entry for each of the step's tokens, and queues a pass for each draft
  // that the step asks for.
  void run(const Step& step);
  // Those passes leave this many drafts after the step's own samples, so that one download brings both.
  size_t draft_count() const;
  // Takes them off the end of `samples`, and returns the tokens of each of Step::drafts.
  std::vector<std::vector<int32_t>> take_drafts(std::vector<Sample>& samples);

 private:
  // The host's view of a DraftChain.
  struct Chain {
    DraftRequest request;
    Range drafts;  // among the samples
    int last_position = 0;
  };

  std::vector<BatchRow> add_cache_rows(const Step& step, Uploads& uploads);
  std::vector<Chain> add_chains(const Step& step, Uploads& uploads);
  void add_pages(const Step& step, int segment, int row, std::optional<int32_t> next_page, Uploads& uploads);
  void run_chains(const Step& step, std::span<const Chain> chains);

  const Activations& buffers_;
  const Head& head_;
  const DraftHead& draft_;
  int context_;
  Backend& backend_;
  ImageFeed& images_;
  std::optional<DraftVocabulary> vocabulary_;
  GraphBuckets fill_;
  GraphBuckets guess_;
  std::vector<int> paged_segments_;  // the segment of the step whose pages each row of Activations::pages holds
  std::vector<Range> drafts_;        // of each of Step::drafts, among the samples
};

}  // namespace volley
