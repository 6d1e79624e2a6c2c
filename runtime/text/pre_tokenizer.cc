#include "runtime/text/pre_tokenizer.h"

#include <string>
#include <utility>

namespace volley {
namespace {

bool joins_previous(SplitBehavior behavior, bool previous_matched, bool matched) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return matched && !previous_matched;
    case SplitBehavior::kMergedWithNext:
      return previous_matched && !matched;
    case SplitBehavior::kContiguous:
      return matched == previous_matched;
    default:
      return false;
  }
}

void append_pieces(const Split& split, std::string_view text, std::vector<std::string_view>& pieces) {
  size_t piece_begin = 0;
  size_t end = 0;
  bool previous_matched = false;
  const auto close_piece = [&] {
    if (end > piece_begin) pieces.push_back(text.substr(piece_begin, end - piece_begin));
    piece_begin = end;
  };
  const auto advance = [&](size_t to, bool matched) {
    if (!joins_previous(split.behavior, previous_matched, matched)) close_piece();
    end = to;
    if (matched && split.behavior == SplitBehavior::kRemoved) piece_begin = end;
    previous_matched = matched;
  };
  for (const TextSpan match : split.pattern.find_all(text)) {
    if (match.begin > end) advance(match.begin, split.invert);
    advance(match.end, !split.invert);
  }
  if (end < text.size()) advance(text.size(), split.invert);
  close_piece();
}

}  // namespace

void PreTokenizer::for_each_word(std::string_view text, const std::function<void(std::string_view)>& visit) const {
  if (text.empty()) return;
  std::vector<std::string_view> pieces = {text};
  for (const Split& split : splits) {
    for (const std::string_view piece : std::exchange(pieces, {})) append_pieces(split, piece, pieces);
  }
  std::string prefixed;
  std::vector<std::string_view> words;
  for (std::string_view piece : pieces) {
    if (add_prefix_space && !piece.starts_with(' ')) piece = prefixed.assign(" ").append(piece);
    words.clear();
    if (byte_level_split) {
      append_pieces(*byte_level_split, piece, words);
    } else {
      words.push_back(piece);
    }
    for (const std::string_view word : words) visit(word);
  }
}

Split gpt2_split() {
  return {Pattern::regex(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)")};
}

}  // namespace volley
