#include "runtime/engine/step.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "runtime/engine/distribution.h"

namespace volley {
namespace {

void require_below(int64_t value, int64_t limit, const char* what) {
  if (value < 0 || value >= limit) throw BadInput("a step has {} {}, outside 0 to {}", what, value, limit - 1);
}

void check_segments(const Step& step, const StageShard& shard) {
  require_below(std::ssize(step.segments), shard.limits.sequences + 1, "a sequence count of");
  std::set<int32_t> slots;
  for (const Segment& segment : step.segments) {
    require_below(segment.first_position + segment.rows - 1, shard.limits.context, "position");
    require_below(segment.slot, shard.state_slots, "state slot");
    if (!slots.insert(segment.slot).second) throw BadInput("a step uses state slot {} twice", segment.slot);
    if (segment.tentative != 0) require_below(segment.rows - 1, shard.guesses() + 1, "a window with a guess count of");
  }
  require_below(std::ssize(step.drafts), shard.drafts > 0 ? std::ssize(step.segments) + 1 : 1,
                "a draft request count of");
  for (const DraftRequest& request : step.drafts) {
    require_below(request.count, shard.drafts + 1, "a draft count of");
    require_below(request.next_page.value_or(0), shard.kv_pages, "KV page");
  }
  for (const int32_t page : step.pages) require_below(page, shard.kv_pages, "KV page");
  for (const StateCopy& copy : step.copies) {
    for (const int32_t slot : {copy.from_slot, copy.to_slot}) require_below(slot, shard.state_slots, "state slot");
  }
  for (const PageCopy& copy : step.page_copies) {
    for (const int32_t page : {copy.from_page, copy.to_page}) require_below(page, shard.kv_pages, "KV page");
  }
}

}  // namespace

void Sequence::take_images(std::vector<PromptImage> prompt_images) {
  images = std::move(prompt_images);
  if (!images.empty()) image_pad = tokens[images.front().first_token];
  for (const PromptImage& image : images) {
    // Each id has 30 bits. Any four in a row depend on the whole digest, and each on a quarter of it.
    std::array<uint64_t, 4> keys;
    static_assert(sizeof(keys) == sizeof(image.digest));
    std::memcpy(keys.data(), image.digest.data(), sizeof(keys));
    for (uint64_t& key : keys) key = random_bits(random_bits(key, image.grid.rows), image.grid.cols);
    for (int index = 0; index < image.grid.tokens(); ++index) {
      const uint64_t bits = random_bits(keys[index % keys.size()], index);
      tokens[image.first_token + index] = kNoToken - 1 - static_cast<int32_t>(bits >> 34);
    }
  }
}

int Step::add(Sequence& sequence, int count) {
  const int first = sequence.processed;
  const Segment segment{static_cast<int32_t>(rows.size()), count, first, sequence.slot};
  if (count <= 0 || first + count > std::ssize(sequence.tokens)) {
    throw BadInput("cannot process {} tokens after {} of {}", count, first, sequence.tokens.size());
  }
  if (page_count(segment) > std::ssize(sequence.pages)) {
    throw BadInput("{} tokens do not fit in a sequence's {} KV pages", first + count, sequence.pages.size());
  }
  for (int position = first; position < first + count; ++position) {
    rows.push_back({sequence.model_token(position), position, static_cast<int32_t>(segments.size())});
  }
  segments.push_back(segment);
  pages.insert(pages.end(), sequence.pages.begin(), sequence.pages.begin() + page_count(segment));
  for (int position = first - kPrecedingTokens; position < first; ++position) {
    preceding.push_back(position < 0 ? kNoToken : sequence.model_token(position));
  }
  for (const PromptImage& image : sequence.images) images.push_back({sequence.slot, image.first_token, image.grid});
  sequence.processed += count;
  return segment.first_row;
}

int Step::verify(Sequence& sequence, std::span<const int32_t> guesses) {
  const int length = static_cast<int>(sequence.tokens.size() + guesses.size());
  if (sequence.processed + 1 != std::ssize(sequence.tokens)) {
    throw BadInput("guesses must follow one unprocessed token, but {} of {} are processed", sequence.processed,
                   sequence.tokens.size());
  }
  if (ceil_div(length, kPageTokens) > std::ssize(sequence.pages)) {
    throw BadInput("{} tokens do not fit in a sequence's {} KV pages", length, sequence.pages.size());
  }
  const int first_row = add(sequence, 1);
  Segment& window = segments.back();
  for (const int32_t guess : guesses) {
    const int position = window.first_position + window.rows++;
    rows.push_back({guess, position, rows[first_row].segment});
    if (position % kPageTokens == 0) pages.push_back(sequence.pages[position / kPageTokens]);
    window.tentative = 1;
  }
  return first_row;
}

void Step::draft(Sequence& sequence, int count) {
  const Segment segment = segments.empty() ? Segment{} : segments.back();
  const int deciding = segment.tentative != 0 ? segment.rows : 1;
  const auto deciding_rows = std::views::iota(static_cast<int>(rows.size()) - deciding, static_cast<int>(rows.size()));
  if (std::ssize(output_rows) < deciding || !std::ranges::equal(std::span(output_rows).last(deciding), deciding_rows)) {
    throw BadInput("drafts need a sample of each of the last {} rows", deciding);
  }
  const int held = static_cast<int>(sequence.pages.size());
  DraftRequest request{.segment = rows.back().segment,
                       .first_output = static_cast<int32_t>(output_rows.size()) - deciding,
                       .count = std::min(count, held * kPageTokens - rows.back().position)};
  if (held > page_count(segment)) request.next_page = sequence.pages[page_count(segment)];
  drafts.push_back(request);
  for (; sequence.offered < std::ssize(sequence.tokens); ++sequence.offered) {
    draft_tokens.push_back(sequence.model_token(sequence.offered));
  }
}

std::span<const int32_t> Step::pages_of(int segment) const {
  size_t first = 0;
  for (const Segment& earlier : std::span(segments).first(segment)) first += page_count(earlier);
  return std::span(pages).subspan(first, page_count(segments[segment]));
}

void Step::sample(int row, const SamplingSettings& settings, std::span<const SeenToken> seen_tokens) {
  output_rows.push_back(row);
  requests.push_back({.settings = settings,
                      .position = rows.at(row).position,
                      .seen = {static_cast<int>(seen.size()), static_cast<int>(seen_tokens.size())}});
  seen.insert(seen.end(), seen_tokens.begin(), seen_tokens.end());
}

void Step::restrict_to(std::span<const uint32_t> mask) {
  requests.back().mask = {static_cast<int>(masks.size()), static_cast<int>(mask.size())};
  masks.insert(masks.end(), mask.begin(), mask.end());
}

void Step::score(int row, int32_t token) {
  sample(row, {});
  requests.back().forced = token;
}

void check_step(const Step& step, const StageShard& shard, int vocabulary) {
  const StepLimits& limits = shard.limits;
  require_below(std::ssize(step.rows), limits.rows + 1, "a row count of");
  require_below(std::ssize(step.requests), std::ssize(step.rows) + 1, "an output count of");
  require_below(std::ssize(step.seen), int64_t{shard.decode_rows()} * most_seen_tokens(limits.context, vocabulary) + 1,
                "a penalty count of");
  require_below(std::ssize(step.masks), int64_t{shard.decode_rows()} * mask_words(vocabulary) + 1, "a mask length of");
  for (const int32_t output : step.ranked) require_below(output, std::ssize(step.requests), "ranked output");
  for (const BatchRow& row : step.rows) require_below(row.token, vocabulary, "token");
  for (const int32_t token : step.draft_tokens) require_below(token, vocabulary, "token");
  for (const SeenToken& seen : step.seen) require_below(seen.token, vocabulary, "token");
  for (const SampleRequest& request : step.requests) {
    if (request.forced != kNoToken) require_below(request.forced, vocabulary, "token");
  }
  for (const int32_t token : step.buckets) require_below(token, vocabulary, "token");
  if (!step.buckets.empty() && step.buckets.size() != step.requests.size() * bucket_tokens(vocabulary)) {
    throw BadInput("a step has {} buckets for {} outputs", step.buckets.size(), step.requests.size());
  }
  require_below(step.tower.grid.tokens(), shard.image_tokens + 1, "an image with a token count of");
  for (const ImagePlace& image : step.images) {
    require_below(image.grid.tokens(), shard.image_tokens + 1, "an image with a token count of");
  }
  check_segments(step, shard);
}

}  // namespace volley
