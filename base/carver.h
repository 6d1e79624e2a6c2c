#pragma once

#include <cstddef>
#include <limits>
#include <span>

#include "base/bytes.h"
#include "base/error.h"
#include "base/rows.h"

namespace volley {

// Cuts aligned buffers off a block of memory. A default carver has no memory and only counts, so that the code which
// lays buffers out is also the only formula for their size. Copy one to borrow its free space for a while.
class Carver {
 public:
  static constexpr size_t kAlignment = 256;

  Carver() = default;
  explicit Carver(std::span<std::byte> memory) : base_(memory.data()), capacity_(memory.size()) {}

  template <class T>
  std::span<T> take(size_t count) {
    const size_t bytes = round_up(count * sizeof(T), kAlignment);
    if (bytes > capacity_ - used_) {
      throw Failure("a buffer of {} bytes does not fit in the {} that were planned for it", bytes, capacity_ - used_);
    }
    const size_t offset = used_;
    used_ += bytes;
    if (base_ == nullptr || count == 0) return {};
    return {reinterpret_cast<T*>(base_ + offset), count};
  }

  template <class T>
  Rows<T> take_rows(int rows, int cols) {
    return {take<T>(static_cast<size_t>(rows) * cols).data(), rows, cols, cols};
  }

  size_t used() const { return used_; }

 private:
  std::byte* base_ = nullptr;
  size_t capacity_ = std::numeric_limits<size_t>::max();
  size_t used_ = 0;
};

}  // namespace volley
