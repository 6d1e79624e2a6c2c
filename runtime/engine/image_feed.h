#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "model/memory/stage_memory.h"
#include "runtime/engine/step.h"

namespace volley {

// What images change for the rows of a stage: their rotary positions, and on the first stage their embeddings. Steps
// without images upload nothing.
class ImageFeed {
 public:
  ImageFeed(const StageMemory& memory, int indexer_ratio, Backend& backend);

  // Uploads the shifts of the step's rows. Returns its Batch::image_rows.
  std::span<const int32_t> begin_step(const Step& step);
  // For another pass over the sequences of that step, such as the MTP head's.
  void upload_shifts(std::span<const BatchRow> rows, std::span<const Segment> segments);
  RowShifts shifts_at(int slot, int position) const;

 private:
  RotaryShift shift_at(int slot, int position) const;

  const StageMemory& memory_;
  int block_tokens_;
  Backend& backend_;
  std::vector<ImagePlace> images_;
  bool holds_zeros_ = false;
};

}  // namespace volley
