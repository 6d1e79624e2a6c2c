#include "runtime/engine/ngram_feed.h"

#include <algorithm>
#include <span>
#include <utility>

namespace volley {
namespace {

constexpr int kPieceRows = 16;

// Rows of one segment, with the tokens before them.
struct Piece {
  Range rows;
  std::vector<int32_t> tokens;

  std::span<const int32_t> own() const { return std::span(tokens).last(rows.count); }
  std::span<const int32_t> preceding() const { return std::span(tokens).first(tokens.size() - rows.count); }
};

std::vector<Piece> cut_into_pieces(const Step& step) {
  std::vector<Piece> pieces;
  for (size_t index = 0; index < step.segments.size(); ++index) {
    const Segment& segment = step.segments[index];
    const auto before = std::span(step.preceding)
                            .subspan(index * Step::kPrecedingTokens, Step::kPrecedingTokens)
                            .last(std::min(Step::kPrecedingTokens, segment.first_position));
    std::vector<int32_t> tokens(before.begin(), before.end());
    const int end = segment.first_row + segment.rows;
    for (int first = segment.first_row; first < end; first = pieces.back().rows.end()) {
      const Range rows{first, std::min(kPieceRows, end - first)};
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
  HostPages values(embeddings.flat().size_bytes());
  values.pin(backend_, pool_.threads());
  lookups_.push_back({std::move(table), embeddings, std::move(values)});
}

void NgramFeed::upload(const Step& step) {
  // A value costs about as much as this many multiply-adds.
  constexpr int64_t kValueWork = 4;
  const std::vector<Piece> pieces = cut_into_pieces(step);
  const int rows = static_cast<int>(step.rows.size());
  for (const Lookup& lookup : lookups_) {
    Rows<float> values = lookup.embeddings.first(rows);
    values.data = reinterpret_cast<float*>(lookup.values.bytes().data());
    pool_.run(static_cast<int>(pieces.size()), kValueWork * rows * values.cols, [&](int index) {
      const Piece& piece = pieces[index];
      lookup.table->look_up(piece.preceding(), piece.own(), values.slice(piece.rows.first, piece.rows.count));
    });
    // The experts' store may have taken all that the driver will pin.
    if (lookup.values.mapped() == nullptr) {
      backend_.upload<float>(values.flat(), lookup.embeddings.data);
    } else {
      backend_.copy_bytes({lookup.values.mapped(), values.flat().size_bytes()},
                          reinterpret_cast<std::byte*>(lookup.embeddings.data));
    }
  }
}

}  // namespace volley
