#include "runtime/engine/scheduler/page_pool.h"

#include <numeric>

namespace volley {

PagePool::PagePool(int pages) : holders_(pages), free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

std::optional<int32_t> PagePool::take() {
  if (free_.empty()) return std::nullopt;
  const int32_t page = free_.back();
  free_.pop_back();
  hold({&page, 1}, Holder::kSequence);
  return page;
}

void PagePool::hold(std::span<const int32_t> pages, Holder holder) {
  for (const int32_t page : pages) {
    if (holder == Holder::kCache) {
      ++holders_[page].prefixes;
    } else if (++holders_[page].sequences == 1) {
      ++used_;
    }
  }
}

void PagePool::release(std::span<const int32_t> pages, Holder holder) {
  for (const int32_t page : pages) {
    auto& [sequences, prefixes] = holders_[page];
    if (holder == Holder::kCache) {
      --prefixes;
    } else if (--sequences == 0) {
      --used_;
    }
    if (sequences == 0 && prefixes == 0) free_.push_back(page);
  }
}

}  // namespace volley
