#include "runtime/engine/image_feed.h"

#include <algorithm>
#include <utility>

namespace volley {

ImageFeed::ImageFeed(const StageMemory& memory, int indexer_ratio, Backend& backend)
    : memory_(memory), block_tokens_(std::max(indexer_ratio, 1)), backend_(backend) {
  upload_shifts({}, {});
}

// An image's tokens start from one position and count on by their row and their column. The text after it goes on
// from the image's longer side, and so falls behind its index.
RotaryShift ImageFeed::shift_at(int slot, int position) const {
  int shift = 0;
  for (const ImagePlace& image : images_) {
    const int index = position - image.first_token;
    if (image.slot != slot || index < 0) continue;
    const int cols = image.grid.cols / image.grid.merge;
    if (index < image.grid.tokens()) return {shift - index, shift - index + index / cols, shift - index + index % cols};
    shift += std::max(image.grid.rows / image.grid.merge, cols) - image.grid.tokens();
  }
  return {shift, shift, shift};
}

RowShifts ImageFeed::shifts_at(int slot, int position) const {
  return {shift_at(slot, position), shift_at(slot, position / block_tokens_ * block_tokens_)};
}

void ImageFeed::upload_shifts(std::span<const BatchRow> rows, std::span<const Segment> segments) {
  const std::span<RowShifts> target = memory_.activations.shifts;
  if (target.empty()) return;
  if (images_.empty()) {
    if (!std::exchange(holds_zeros_, true)) backend_.zero_bytes(std::as_writable_bytes(target));
    return;
  }
  std::vector<RowShifts> shifts;
  shifts.reserve(rows.size());
  for (const BatchRow& row : rows) shifts.push_back(shifts_at(segments[row.segment].slot, row.position));
  backend_.upload<RowShifts>(shifts, target.data());
  holds_zeros_ = false;
}

std::span<const int32_t> ImageFeed::begin_step(const Step& step) {
  images_ = step.images;
  upload_shifts(step.rows, step.segments);
  if (!memory_.tower) return {};
  std::vector<int32_t> sources;
  for (const ImagePlace& image : images_) {
    const Segment& segment = *std::ranges::find(step.segments, image.slot, &Segment::slot);
    const int offset = segment.first_position - image.first_token;
    for (int row = std::max(-offset, 0); row < std::min(segment.rows, image.grid.tokens() - offset); ++row) {
      sources.resize(step.rows.size(), -1);
      sources[segment.first_row + row] = offset + row;
    }
  }
  if (!sources.empty()) backend_.upload<int32_t>(sources, memory_.tower->image_rows.data());
  return memory_.tower->image_rows.first(sources.size());
}

}  // namespace volley
