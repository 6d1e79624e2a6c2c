#pragma once

#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/engine/batches.h"

namespace volley {

// Chooses the row groups of the output matrix that ShortHead::own holds. A rank can copy only from its own shard, so
// each has places of its own. All ranks are given the same tokens, and so know each other's places.
class DraftVocabulary {
 public:
  // The arguments must outlive it.
  DraftVocabulary(const Head& head, const ShortHead& short_head, const StageShard& shard, Backend& backend);

  // Gives each token a place, in turn. A rank that has none free gives up the least recently used.
  void take_in(std::span<const int32_t> tokens, Uploads& uploads);
  // Once those uploads are sent: queues the copies of the rank's new rows.
  void copy_rows();

 private:
  // A rank's places, which are indices of `first_tokens_`.
  struct Places {
    std::list<int> by_use;  // the least recent first; those of the special tokens are left out
    Range changed;
  };

  void take_in(int32_t token);
  void add_changes(Uploads& uploads);

  const Head& head_;
  const ShortHead& short_head_;
  Backend& backend_;
  int tp_rank_;
  int shard_rows_;
  Range open_tokens_;                  // those that may be given a place
  std::vector<int32_t> first_tokens_;  // as ShortHead's
  std::vector<Places> ranks_;
  std::unordered_map<int32_t, std::list<int>::iterator> held_;  // by the first token of a row group
  Range uncopied_;                                              // among the row groups of ShortHead::own
};

}  // namespace volley
