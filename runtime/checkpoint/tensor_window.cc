#include "runtime/checkpoint/tensor_window.h"

#include "runtime/checkpoint/checkpoint_reader.h"

namespace volley {
namespace {

// One read that includes the gaps between the rows is faster than one for each row, but needs room for them.
size_t stride_in_memory(const TensorWindow& window) {
  return window.rows * window.row_bytes <= kReadBytes ? window.row_bytes : window.width;
}

}  // namespace

size_t TensorWindow::room() const { return round_up(rows * stride_in_memory(*this), Carver::kAlignment); }

Rows<const std::byte> TensorWindow::read(Carver& free) const {
  if (bytes() == 0) return {};
  const size_t stride = stride_in_memory(*this);
  const std::span<std::byte> memory = free.take<std::byte>((rows - 1) * stride + width);
  if (stride == row_bytes) {
    tensor->read(first_row * row_bytes + first_byte, memory);
  } else {
    for (int row = 0; row < rows; ++row) {
      tensor->read((first_row + row) * row_bytes + first_byte, memory.subspan(row * stride, width));
    }
  }
  return {memory.data(), rows, static_cast<int>(width), static_cast<int64_t>(stride)};
}

TensorWindow rows_of(const StoredTensor* tensor, int64_t height, int64_t first_row, int rows) {
  if (tensor == nullptr) return {};
  const size_t row_bytes = tensor->bytes / height;
  return {tensor, row_bytes, first_row, rows, 0, row_bytes};
}

TensorWindow window_of(const StoredTensor* tensor, Range rows, Range columns) {
  TensorWindow window = rows_of(tensor, tensor->shape[0], rows.first, rows.count);
  const size_t element_bytes = tensor->dtype->bits / 8;
  window.first_byte = columns.first * element_bytes;
  window.width = columns.count * element_bytes;
  return window;
}

}  // namespace volley
