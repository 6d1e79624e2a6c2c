#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/text/pattern.h"

namespace volley {

// What becomes of the matches of a Split.
enum class SplitBehavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

struct Split {
  Pattern pattern;
  SplitBehavior behavior = SplitBehavior::kIsolated;
  bool invert = false;
};

// Cuts a text into the words that merges do not cross: any number of Splits, then the ByteLevel step.
struct PreTokenizer {
  std::vector<Split> splits;
  bool add_prefix_space = false;
  std::optional<Split> byte_level_split;

  void for_each_word(std::string_view text, const std::function<void(std::string_view)>& visit) const;
};

// The split of ByteLevel's use_regex.
Split gpt2_split();

}  // namespace volley
