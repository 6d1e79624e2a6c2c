#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "model/memory/stage_memory.h"

namespace volley {

// The size of a read, and so of the stored bytes that a reader holds at once for one thread.
inline constexpr size_t kReadBytes = 2 * kMiB;

// Where a read starts and how large it is. The loader sorts reads by the first, and reports progress by the second.
struct Extent {
  std::string_view file;
  uint64_t offset = 0;
  size_t bytes = 0;
};

// One thread's memory for reading, kept from call to call.
struct ReadBuffers {
  std::vector<std::byte> stored;
  std::vector<float> row;
};

// Takes a whole row; `index` counts from the first that was asked for.
using RowSink = std::function<void(int index, std::span<const float> weights)>;

// Takes some rows as they are stored; `index` is that of the first, counted in the same way.
using StoredSink = std::function<void(int index, const StoredRows& rows)>;

// All that a kind of checkpoint must supply to fill a stage. Several threads call it at once. It adds the names of the
// file and the tensor to any BadInput, also one that a sink throws.
class CheckpointReader {
 public:
  virtual ~CheckpointReader() = default;

  virtual Extent locate_rows(const TensorSpec& tensor, Range rows) const = 0;
  virtual void read_rows(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const RowSink& sink) const = 0;
  // For a tensor that the model's description says is quantized.
  virtual void read_stored(const TensorSpec& tensor, Range /*rows*/, ReadBuffers& /*buffers*/,
                           const StoredSink& /*sink*/) const {
    throw Failure("{} is said to be quantized, but its checkpoint has only plain weights", tensor.name.c_str());
  }

  virtual Extent locate_expert(const ExpertLoad& load, int expert) const = 0;
  // Reads the rank's shard of the expert into `slot`, in the pool's layout. `slot` is host memory that starts as zeros.
  virtual void read_expert(const ExpertLoad& load, int expert, ReadBuffers& buffers,
                           std::span<std::byte> slot) const = 0;
};

}  // namespace volley
