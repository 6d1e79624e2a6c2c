#include "runtime/chat/grammar/vocabulary.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "runtime/text/unicode.h"

namespace volley::grammar {
namespace {

constexpr int kLongestPlainToken = 16;  // in characters

bool is_plain(std::string_view text) {
  if (find_invalid_utf8(text) != std::string_view::npos || count_characters(text) > kLongestPlainToken) return false;
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, size] = character_at(text, offset);
    if (!includes(plain_characters(), {code, code})) return false;
    offset += size;
  }
  return true;
}

void allow(Mask& mask, int32_t token) { mask[token / 32] |= 1U << (token % 32); }

}  // namespace

const CharSet& plain_characters() {
  static const CharSet set = all_but({{0, 0x1F}, {'"', '"'}, {'<', '<'}, {'\\', '\\'}, {0x2028, 0x2029}});
  return set;
}

Vocabulary::Vocabulary(std::vector<std::string_view> texts, std::vector<int32_t> stop_tokens)
    : texts_(std::move(texts)), stop_tokens_(std::move(stop_tokens)) {
  for (const int32_t token : stop_tokens_) {
    if (token < 0) throw BadInput("the stop token {} is negative", token);
    texts_.resize(std::max<size_t>(texts_.size(), token + 1));
    texts_[token] = {};
  }
  plain_mask_.resize((texts_.size() + 31) / 32);
  full_mask_ = plain_mask_;
  for (const int32_t token : stop_tokens_) allow(full_mask_, token);
  std::vector<int32_t> plain;
  std::vector<int32_t> others;
  for (int32_t token = 0; token < std::ssize(texts_); ++token) {
    if (texts_[token].empty()) continue;
    longest_ = std::max(longest_, texts_[token].size());
    allow(full_mask_, token);
    (is_plain(texts_[token]) ? plain : others).push_back(token);
  }
  for (const int32_t token : plain) allow(plain_mask_, token);
  plain_ = build_trie(std::move(plain));
  others_ = build_trie(std::move(others));
}

std::string_view Vocabulary::text_of(int32_t token) const {
  return token >= 0 && token < std::ssize(texts_) ? texts_[token] : std::string_view();
}

Vocabulary::Trie Vocabulary::build_trie(std::vector<int32_t> tokens) const {
  std::ranges::sort(tokens, {}, [&](int32_t token) { return texts_[token]; });
  Trie trie;
  std::vector<size_t> path;
  const auto retreat = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie[path.back()].after = static_cast<int32_t>(trie.size());
  };
  std::string_view previous;
  for (const int32_t token : tokens) {
    const std::string_view text = texts_[token];
    const size_t shared = std::ranges::mismatch(text, previous).in1 - text.begin();
    retreat(std::min(shared, text.size() - 1));  // two tokens of one text get a node each
    while (path.size() < text.size()) {
      trie.push_back({.depth = static_cast<int32_t>(path.size()), .byte = static_cast<uint8_t>(text[path.size()])});
      path.push_back(trie.size() - 1);
    }
    trie.back().token = token;
    previous = text;
  }
  retreat(0);
  return trie;
}

void Vocabulary::walk(const Trie& trie, Matcher& matcher, Matcher::Place place, Mask& mask) const {
  std::vector<Matcher::Place> places(longest_ + 1, place);
  for (size_t index = 0; index < trie.size();) {
    const Node& node = trie[index];
    const Matcher::Place next = matcher.next(places[node.depth], node.byte);
    if (next == Matcher::kNowhere) {
      index = node.after;
      continue;
    }
    places[node.depth + 1] = next;
    if (node.token >= 0) allow(mask, node.token);
    ++index;
  }
}

Mask Vocabulary::allowed(Matcher& matcher, Matcher::Place place) const {
  const bool takes_all_plain = matcher.plain_room(place) >= kLongestPlainToken;
  Mask mask = takes_all_plain ? plain_mask_ : Mask(plain_mask_.size());
  if (!takes_all_plain) walk(plain_, matcher, place, mask);
  walk(others_, matcher, place, mask);
  if (matcher.is_complete(place)) {
    for (const int32_t token : stop_tokens_) allow(mask, token);
  }
  if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) {
    throw Failure("the model has no token that continues or ends the answer as the request demands");
  }
  return mask == full_mask_ ? Mask() : mask;
}

}  // namespace volley::grammar
