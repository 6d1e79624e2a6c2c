#include "runtime/engine/drafter.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include "runtime/engine/forward.h"

namespace volley {
namespace {

constexpr int32_t kNoRow = -1;

// The token at position 0 has no hidden state before it, and so no entry in the head's KV cache.
int rows_without_entry(const Segment& segment) { return segment.first_position == 0 ? 1 : 0; }

DraftChain describe_chain(const Step& step, const DraftRequest& request, int first_draft) {
  const Segment& segment = step.segments[request.segment];
  const int first_row = step.output_rows[request.first_output];
  DraftChain chain{request.first_output, step.rows[first_row].position, segment.slot, first_draft};
  for (int row = first_row + 1; row < segment.first_row + segment.rows; ++row) {
    chain.guesses[chain.guess_count++] = step.rows[row].token;
  }
  return chain;
}

}  // namespace

Drafter::Drafter(const StageMemory& memory, const Head& head, const DraftHead& draft, const StageShard& shard,
                 Backend& backend, Communicator& communicator, ImageFeed& images)
    : buffers_(memory.activations),
      head_(head),
      draft_(draft),
      context_(shard.limits.context),
      backend_(backend),
      images_(images) {
  if (draft.short_head) vocabulary_.emplace(head, *draft.short_head, shard, backend);
  const auto pass = [&](DraftPass kind) {
    return [&memory, &backend, &communicator, kind](int rows, int max_length) {
      forward_draft(memory, backend, communicator, device_batch(memory.activations, rows, max_length), kind);
    };
  };
  fill_ = GraphBuckets(backend, std::min(shard.decode_rows(), kFewRows), context_, pass(DraftPass::kFillCache));
  guess_ = GraphBuckets(backend, std::min(shard.limits.sequences, kFewRows), context_, pass(DraftPass::kGuess));
}

void Drafter::add_sources(const Step& step, Uploads& uploads) const {
  const int length = draft_.history.length;
  std::vector<int32_t> from_step;
  std::vector<int32_t> from_history;
  for (const Segment& segment : step.segments) {
    for (int offset = rows_without_entry(segment); offset < segment.rows; ++offset) {
      from_step.push_back(offset > 0 ? segment.first_row + offset - 1 : kNoRow);
      from_history.push_back(offset > 0 ? kNoRow : segment.slot * length + (segment.first_position - 1) % length);
    }
  }
  from_step.resize(step.rows.size(), kNoRow);
  from_history.resize(step.rows.size(), kNoRow);
  uploads.add<int32_t>(from_step, draft_.from_step.data());
  uploads.add<int32_t>(from_history, draft_.from_history.data());
}

void Drafter::run(const Step& step) {
  paged_segments_.resize(step.segments.size());
  std::iota(paged_segments_.begin(), paged_segments_.end(), 0);
  Uploads uploads;
  const std::vector<BatchRow> rows = add_cache_rows(step, uploads);
  const std::vector<Chain> chains = add_chains(step, uploads);
  if (vocabulary_) vocabulary_->take_in(step.draft_tokens, uploads);
  uploads.send(backend_);
  // A GEMV fetches its weights early, so these must come before start_drafts(), which no kernel overlaps.
  if (vocabulary_) vocabulary_->copy_rows();
  if (!rows.empty()) fill_.run(static_cast<int>(rows.size()), length_of(rows));
  if (!chains.empty()) run_chains(step, chains);
}

// Most often the row already holds these pages, from the step's own pass.
void Drafter::add_pages(const Step& step, int segment, int row, std::optional<int32_t> next_page, Uploads& uploads) {
  const std::span<const int32_t> pages = step.pages_of(segment);
  if (std::exchange(paged_segments_.at(row), segment) != segment) uploads.add(pages, buffers_.pages[row]);
  if (next_page) uploads.add<int32_t>(std::array{*next_page}, buffers_.pages[row] + pages.size());
}

std::vector<BatchRow> Drafter::add_cache_rows(const Step& step, Uploads& uploads) {
  std::vector<BatchRow> rows;
  std::vector<Segment> segments;
  for (int index = 0; index < std::ssize(step.segments); ++index) {
    const Segment& segment = step.segments[index];
    const int skipped = rows_without_entry(segment);
    if (skipped == segment.rows) continue;
    const auto own_index = static_cast<int32_t>(segments.size());
    add_pages(step, index, own_index, std::nullopt, uploads);
    segments.push_back({static_cast<int32_t>(rows.size()), segment.rows - skipped, segment.first_position + skipped - 1,
                        segment.slot});
    for (const BatchRow& row : std::span(step.rows).subspan(segment.first_row + skipped, segment.rows - skipped)) {
      rows.push_back({row.token, row.position - 1, own_index});
    }
  }
  images_.upload_shifts(rows, segments);
  uploads.add_rows(buffers_, rows, std::move(segments));
  return rows;
}

// Returns the longest first, so that each pass takes the first few.
std::vector<Drafter::Chain> Drafter::add_chains(const Step& step, Uploads& uploads) {
  std::vector<Chain> chains;
  drafts_.clear();
  for (const DraftRequest& request : step.drafts) {
    const Segment& segment = step.segments[request.segment];
    const int last_position = segment.first_position + segment.rows - 1;
    const int first = drafts_.empty() ? static_cast<int>(step.requests.size()) : drafts_.back().end();
    drafts_.push_back({first, std::min(request.count, context_ - last_position)});
    chains.push_back({request, drafts_.back(), last_position});
  }
  std::ranges::stable_sort(chains, std::greater(), [](const Chain& chain) { return chain.drafts.count; });
  std::vector<DraftChain> all;
  std::vector<int32_t> rows;
  for (const Chain& chain : chains) {
    const auto row = static_cast<int32_t>(rows.size());
    rows.push_back(row);
    const DraftChain& own = all.emplace_back(describe_chain(step, chain.request, chain.drafts.first));
    if (draft_.shifts_ahead.empty()) continue;
    std::vector<RowShifts> shifts;
    for (int position = own.first_position; position <= chain.last_position + chain.drafts.count; ++position) {
      shifts.push_back(images_.shifts_at(own.slot, position));
    }
    uploads.add<RowShifts>(shifts, draft_.shifts_ahead[row]);
  }
  uploads.add<DraftChain>(all, draft_.chains.data());
  uploads.add<int32_t>(rows, head_.output_rows.data());
  return chains;
}

void Drafter::run_chains(const Step& step, std::span<const Chain> chains) {
  const int count = static_cast<int>(chains.size());
  Uploads uploads;
  for (int row = 0; row < count; ++row) {
    const auto& [request, drafts, last_position] = chains[row];
    const bool leaves_page = last_position % kPageTokens + drafts.count > kPageTokens;
    add_pages(step, request.segment, row, leaves_page ? request.next_page : std::nullopt, uploads);
  }
  uploads.send(backend_);
  backend_.start_drafts(
      {device_chains(buffers_, head_, draft_, count), head_.requests, draft_.history, draft_.hidden.first(count)});
  for (int pass = 0; pass < chains.front().drafts.count; ++pass) {
    while (chains.back().drafts.count <= pass) chains = chains.first(chains.size() - 1);
    const int last_position = std::ranges::max(chains, {}, &Chain::last_position).last_position;
    guess_.run(static_cast<int>(chains.size()), last_position + pass + 1);
  }
}

size_t Drafter::draft_count() const { return drafts_.empty() ? 0 : drafts_.back().end() - drafts_.front().first; }

std::vector<std::vector<int32_t>> Drafter::take_drafts(std::vector<Sample>& samples) {
  std::vector<std::vector<int32_t>> drafts;
  for (const Range own : drafts_) {
    std::vector<int32_t>& tokens = drafts.emplace_back();
    for (int index = own.first; index < own.end() && samples.at(index).token != kNoToken; ++index) {
      tokens.push_back(samples[index].token);
    }
  }
  samples.resize(samples.size() - draft_count());
  drafts_.clear();
  return drafts;
}

}  // namespace volley
