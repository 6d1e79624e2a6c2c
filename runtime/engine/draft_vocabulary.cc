#include "runtime/engine/draft_vocabulary.h"

#include <algorithm>
#include <array>
#include <utility>

namespace volley {
namespace {

// A matrix's codes and its scales, each with a row group to a row, so that gather_rows() copies any format.
std::array<Rows<float>, 2> row_groups(const Matrix& matrix) {
  const Matrix group = matrix.slice(0, kRowGroupSize);
  const auto rows = [&](float* data, size_t words) {
    return Rows<float>{data, matrix.rows / kRowGroupSize, static_cast<int>(words), static_cast<int64_t>(words)};
  };
  return {rows(reinterpret_cast<float*>(matrix.codes), group.code_bytes() / sizeof(float)),
          rows(matrix.scales, group.scale_count())};
}

Range extended(Range range, int index) {
  if (range.count == 0) return {index, 1};
  const int first = std::min(range.first, index);
  return {first, std::max(range.end(), index + 1) - first};
}

}  // namespace

DraftVocabulary::DraftVocabulary(const Head& head, const ShortHead& short_head, const StageShard& shard,
                                 Backend& backend)
    : head_(head),
      short_head_(short_head),
      backend_(backend),
      tp_rank_(shard.tp_rank),
      shard_rows_(ceil_div(head.vocabulary, shard.tp)),
      open_tokens_{short_head.common.rows * shard.tp, head.vocabulary - short_head.common.rows * shard.tp},
      ranks_(shard.tp) {
  for (int rank = 0; rank < shard.tp; ++rank) {
    for (int row = 0; row < short_head.common.rows; row += kRowGroupSize) {
      first_tokens_.push_back(rank * short_head.common.rows + row);
    }
    for (int row = 0; row < short_head.own.rows; row += kRowGroupSize) {
      ranks_[rank].by_use.push_back(static_cast<int>(first_tokens_.size()));
      first_tokens_.push_back(kNoToken);
    }
  }
  // Places that hold no token are multiplied too.
  for (const Rows<float>& part : row_groups(short_head.own)) {
    if (!part.empty()) backend.zero_bytes(std::as_writable_bytes(part.flat()));
  }
  backend.upload<int32_t>(first_tokens_, short_head.first_tokens.data());

  for (int32_t token = head.vocabulary - short_head.special_tokens; token < head.vocabulary; ++token) take_in(token);
  for (Places& own : ranks_) own.by_use.remove_if([&](int place) { return first_tokens_[place] != kNoToken; });
  held_.clear();
  open_tokens_.count -= short_head.special_tokens;
  Uploads uploads;
  add_changes(uploads);
  uploads.send(backend);
  copy_rows();
}

void DraftVocabulary::take_in(std::span<const int32_t> tokens, Uploads& uploads) {
  for (const int32_t token : tokens) take_in(token);
  add_changes(uploads);
}

void DraftVocabulary::take_in(int32_t token) {
  const int rank = token / shard_rows_;
  const int32_t first = token - token % shard_rows_ % kRowGroupSize;
  // A row group that the shard's end cuts short cannot be copied whole.
  const int end = std::min((rank + 1) * shard_rows_, open_tokens_.end());
  if (first < open_tokens_.first || first + kRowGroupSize > end) return;
  auto& [by_use, changed] = ranks_[rank];
  const auto [entry, is_new] = held_.try_emplace(first, by_use.begin());
  const int place = *entry->second;
  by_use.splice(by_use.end(), by_use, entry->second);
  if (!is_new) return;
  held_.erase(std::exchange(first_tokens_[place], first));
  changed = extended(changed, place);
}

void DraftVocabulary::add_changes(Uploads& uploads) {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const Range changed = std::exchange(ranks_[rank].changed, {});
    const std::span<const int32_t> firsts = std::span(first_tokens_).subspan(changed.first, changed.count);
    uploads.add(firsts, short_head_.first_tokens.data() + changed.first);
    if (rank != tp_rank_ || changed.count == 0) continue;
    std::vector<int32_t> sources;
    for (const int32_t first : firsts) sources.push_back((first - head_.first_token) / kRowGroupSize);
    uploads.add<int32_t>(sources, short_head_.sources.data());
    uncopied_ = {changed.first - (short_head_.first_column + short_head_.common.rows) / kRowGroupSize, changed.count};
  }
}

void DraftVocabulary::copy_rows() {
  const auto [first, count] = std::exchange(uncopied_, {});
  const std::array from = row_groups(head_.matrix);
  const std::array to = row_groups(short_head_.own);
  for (size_t part = 0; count > 0 && part < from.size(); ++part) {
    backend_.gather_rows(from[part], short_head_.sources.first(count), to[part].slice(first, count));
  }
}

}  // namespace volley
