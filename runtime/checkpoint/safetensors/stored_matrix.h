#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "kernels/formats/stored.h"
#include "runtime/checkpoint/checkpoint_reader.h"
#include "runtime/checkpoint/tensor_window.h"

namespace volley {

inline constexpr int kAwqWordCodes = 8;
inline constexpr int kNvfp4Group = 16;

// The codes, the scales and the zero points or CSF's exceptions, of a part of a matrix.
struct MatrixWindows {
  std::array<TensorWindow, 3> windows;

  Extent extent() const;
  // The results lie in `buffers`.
  std::array<Rows<const std::byte>, 3> read(ReadBuffers& buffers) const;
};

// A matrix of any format in a safetensors checkpoint. Its tensors have the types and shapes that StoredRows describes.
struct StoredMatrix {
  StoredFormat format;
  int64_t height = 0;  // the rows in its tensors, which may stack many matrices
  int cols = 0;
  int64_t first_row = 0;
  const StoredTensor* codes = nullptr;
  const StoredTensor* scales = nullptr;
  const StoredTensor* zeros = nullptr;
  int64_t scale_rows = 1;                      // FP8: the rows that share a row of scales
  const StoredTensor* global_scale = nullptr;  // NVFP4
  bool global_scale_divides = false;
  const StoredTensor* scale_exceptions = nullptr;  // NVFP4: with these, `scales` has the slabs of csf_scales.h
  const StoredTensor* group_index = nullptr;       // GPTQ's g_idx, if it has one
  int zero_offset = 0;

  // The names of the file and the tensors, for the start of an error message.
  std::string where() const;
  Extent locate(Range rows) const { return windows(first_row + rows.first, rows.count).extent(); }
  // These two work like CheckpointReader's functions of the same names.
  void read_stored(Range rows, ReadBuffers& buffers, const StoredSink& sink) const;
  void read_rows(Range rows, ReadBuffers& buffers, const RowSink& sink) const;
  // AWQ: the words of `outputs`, which are whole words, for `inputs` and their groups.
  MatrixWindows awq_windows(Range outputs, Range inputs) const;

 private:
  void read_pieces(Range rows, ReadBuffers& buffers, const StoredSink& sink) const;
  void check_group_index() const;
  int rows_in_word() const;
  MatrixWindows windows(int64_t first, int count) const;
  float read_global_scale() const;
};

// The one value of a tensor. BadInput unless it is a positive floating-point number.
float read_scale(const StoredTensor& tensor);

}  // namespace volley
