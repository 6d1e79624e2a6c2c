#include "runtime/engine/ngram_feed.h"

#include <algorithm>
#include <span>
#include <utility>

namespace volley {
namespace {

constexpr int kPieceRows = 16;
// Uploaded at once: the buffer stays in the caches, and the copy runs beside the next look-ups.
constexpr int kBatchRows = 512;

// Rows of one segment, with the tokens before them.
struct Piece {
  Range rows;
  std::vector<int32_t> tokens;

  std::span<const int32_t> own() const { return std::span(tokens).last(rows.count); }
  std::span<const int32_t> preceding() const { return std::span(tokens).first(tokens.size() - rows.count); }
};

// In the order of the step's rows. None crosses a multiple of kPieceRows, and so none lies in two batches.
std::vector<Piece> cut_into_pieces(const Step& step) {
  static_assert(kBatchRows % kPieceRows == 0);
  std::vector<Piece> pieces;
  for (size_t index = 0; index < step.segments.size(); ++index) {
    const Segment& segment = step.segments[index];
    const auto before = std::span(step.preceding)
                            .subspan(index * Step::kPrecedingTokens, Step::kPrecedingTokens)
                            .last(std::min(Step::kPrecedingTokens, segment.first_position));
    std::vector<int32_t> tokens(before.begin(), before.end());
    const int end = segment.first_row + segment.rows;
    for (int first = segment.first_row; first < end; first = pieces.back().rows.end()) {
      const Range rows{first, std::min(round_up(first + 1, kPieceRows), end) - first};
      if (std::ssize(tokens) > Step::kPrecedingTokens)
        tokens.erase(tokens.begin(), tokens.end() - Step::kPrecedingTokens);
      for (int row = rows.first; row < rows.end(); ++row) tokens.push_back(step.rows[row].token);
      pieces.push_back({rows, tokens});
    }
  }
  return pieces;
}

}  // namespace

void NgramFeed::add(std::unique_ptr<NgramTable> table, Rows<float> embeddings) {
  lookups_.push_back({std::move(table), embeddings});
}

void NgramFeed::upload(const Step& step, Backend& backend) {
  // A value costs about as much as this many multiply-adds.
  constexpr int64_t kValueWork = 4;
  const std::vector<Piece> pieces = cut_into_pieces(step);
  const int rows = static_cast<int>(step.rows.size());
  for (const Lookup& lookup : lookups_) {
    const int width = lookup.embeddings.cols;
    std::vector<float> values(static_cast<size_t>(std::min(rows, kBatchRows)) * width);
    auto next = pieces.begin();
    for (int first = 0; first < rows; first += kBatchRows) {
      const Rows<float> batch{values.data(), std::min(kBatchRows, rows - first), width, width};
      const std::span<const Piece> inside(next, std::find_if(next, pieces.end(), [&](const Piece& each) {
                                            return each.rows.end() > first + batch.rows;
                                          }));
      pool_.run(static_cast<int>(inside.size()), kValueWork * batch.rows * width, [&](int index) {
        const Piece& piece = inside[index];
        lookup.table->look_up(piece.preceding(), piece.own(), batch.slice(piece.rows.first - first, piece.rows.count));
      });
      backend.upload<float>(batch.flat(), lookup.embeddings[first]);
      next += std::ssize(inside);
    }
  }
}

}  // namespace volley
