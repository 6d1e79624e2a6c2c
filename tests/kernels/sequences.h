#pragma once

#include <string>
#include <vector>

#include "tests/kernels/twin.h"

namespace volley {

struct Stretch {
  int sequence;
  int rows;
  bool restart = false;  // as a new request that takes over the slot and the pages
  int kept = -1;         // if it is tentative, the rows that stay
};

// The steps of a few sequences.
struct Schedule {
  std::vector<std::vector<Stretch>> steps;
  int first_position = 0;  // of sequence 0; the test makes up its earlier state
  int max_length = 0;      // 0 for no more than the positions need
};

// One sequence in steps of every size, then several together, and a slot that is used again.
Schedule varied_schedule();
// Many sequences that decode together, some with drafts.
Schedule crowded_schedule();
// Decode, a chunk and a mixed step, for shapes that are slow on the reference.
Schedule short_schedule();
// Steps of the same size with changing contents, for a CUDA graph.
Schedule replay_schedule();

// Lays a schedule out in shuffled slots and pages, with one of each that no sequence owns.
class Sequences {
 public:
  Sequences(Twin& twin, Schedule schedule);

  int slots() const { return static_cast<int>(slots_.size()); }
  int pages() const { return pages_; }
  int slot_of(int sequence) const { return slots_[sequence]; }
  const int32_t* pages_of(int sequence) const { return page_tables_[sequence].data(); }

  // Puts the next step into the twin's buffers; false after the last.
  bool advance();
  const Batch& batch() const { return batch_; }
  // What stays of the step's tentative segments.
  const std::vector<Segment>& kept() const { return kept_; }
  StepLimits limits() const { return {batch_.size(), static_cast<int>(batch_.segments.size()), batch_.max_length}; }
  std::string describe_step() const;

 private:
  Twin& twin_;
  Schedule schedule_;
  size_t next_step_ = 0;
  int pages_ = 0;
  std::vector<int> positions_;
  std::vector<int32_t> slots_;
  std::vector<std::vector<int32_t>> page_tables_;
  Batch batch_;
  std::vector<Segment> kept_;
};

}  // namespace volley
