#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

namespace volley {

// A row-major view that owns nothing. Like std::span in this project, it may point to host or device memory.
template <class T>
struct Rows {
  T* data = nullptr;
  int rows = 0;
  int cols = 0;
  int64_t stride = 0;  // elements between rows

  constexpr T* operator[](int row) const { return data + row * stride; }
  constexpr bool empty() const { return data == nullptr; }
  constexpr std::span<T> row(int index) const { return {(*this)[index], static_cast<size_t>(cols)}; }
  constexpr Rows first(int count) const { return {data, data ? count : 0, cols, stride}; }
  constexpr Rows slice(int first_row, int count) const { return {(*this)[first_row], count, cols, stride}; }
  constexpr Rows columns(int first_column, int count) const { return {data + first_column, rows, count, stride}; }
  // Every element, with whatever lies between the rows.
  constexpr std::span<T> flat() const { return {data, static_cast<size_t>(rows * stride)}; }

  template <class U>
    requires std::is_same_v<U, const T>
  constexpr operator Rows<U>() const {
    return {data, rows, cols, stride};
  }
};

// The half-open interval [first, first + count).
struct Range {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  constexpr bool contains(int index) const { return index >= first && index < end(); }
  friend constexpr bool operator==(Range, Range) = default;
};

}  // namespace volley
