#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/weight_reader.h"

namespace volley {

// The unquantized tensor `name`. BadInput if it has another shape, is missing, or is there in a quantized format, which
// the message names.
const StoredTensor& find_unquantized(const Safetensors& tensors, const std::string& name,
                                     const std::vector<int64_t>& shape);

// An unquantized tensor, or a part of one, seen as rows of `cols` values.
struct StoredMatrix {
  const StoredTensor* tensor = nullptr;
  int64_t first_row = 0;
  int64_t cols = 0;

  Extent locate(Range rows) const;
  void read(Range rows, ReadBuffers& buffers, const RowSink& sink) const;
};

}  // namespace volley
