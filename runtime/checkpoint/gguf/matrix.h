#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels/formats/stored.h"
#include "runtime/checkpoint/checkpoint_reader.h"
#include "runtime/checkpoint/gguf/gguf.h"
#include "runtime/checkpoint/gguf/names.h"

namespace volley {

// BadInput names a type that Volley does not read.
StoredType stored_type(const GgufTensor& tensor);

// The rows of one GgufPart, which may share their tensor with those of others.
struct GgufRows {
  const GgufTensor* tensor = nullptr;
  StoredType type = StoredType::kF32;
  int cols = 0;
  int64_t first = 0;
  int64_t expert_stride = 0;  // in rows

  GgufRows of_expert(int expert) const { return {tensor, type, cols, first + expert * expert_stride}; }
  Extent locate(Range rows) const;
  // If the sink throws BadInput, the names of the file and the tensor are added to it.
  void read(Range rows, ReadBuffers& buffers, const StoredSink& sink) const;
};

// Finds parts in a file, whether it holds them apart or merged.
class GgufLocator {
 public:
  // `parts` are all that the model needs.
  GgufLocator(const Gguf& gguf, const std::vector<GgufPart>& parts);

  // BadInput if it is missing, has another shape or a type that Volley does not read, or comes with a bias or a scale
  // that the model does not have.
  GgufRows find(const GgufPart& part, int layer) const;

 private:
  void refuse_companions(const GgufTensor& tensor, const GgufPart& part) const;

  const Gguf& gguf_;
  std::map<std::string, int> heights_;
};

// A checkpoint's tensor, with the converter's splits and reorderings undone.
class GgufMatrix {
 public:
  GgufMatrix(const GgufLocator& locator, const GgufPlacement& placement, int layer);

  // The format that holds the whole matrix without loss.
  StoredFormat format() const;
  Extent locate(Range rows) const;
  void read(Range rows, ReadBuffers& buffers, const StoredSink& sink) const;

 private:
  struct Part {
    Range rows;  // of the checkpoint's tensor, once reordered
    GgufRows stored;
  };

  const Part& part_with(int row) const;

  std::vector<Part> parts_;
  Transposition row_order_;
  int run_ = 0;
  std::vector<int> run_order_;
};

}  // namespace volley
