#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/reference/reference_backend.h"

namespace volley {
namespace {

void add_row(Rows<Half> wire, int row, std::span<float> sums) {
  float scale = 0;
  std::memcpy(&scale, scale_place(wire, row), sizeof scale);
  for (size_t col = 0; col < sums.size(); ++col) sums[col] += scale * to_float(wire[row][col]);
}

}  // namespace

void ReferenceBackend::pack_wire(Rows<const float> rows, Rows<Half> wire) {
  for_each(rows.rows, [&](int row) {
    float top = 0;
    for (const float value : rows.row(row)) top = std::fmax(top, std::abs(value));
    const float scale = wire_scale(top);
    std::ranges::transform(rows.row(row), wire[row], [&](float value) { return to_half(value / scale); });
    std::memcpy(static_cast<void*>(scale_place(wire, row)), &scale, sizeof scale);
  });
}

void ReferenceBackend::unpack_wire(Rows<Half> wire, Rows<float> rows) {
  for_each(rows.rows, [&](int row) {
    std::ranges::fill(rows.row(row), 0.0F);
    add_row(wire, row, rows.row(row));
  });
}

void ReferenceBackend::add_wire(const WireSum& op) {
  for_each(op.rows.rows, [&](int row) {
    for (int part = 0; part < op.parts.rows / op.part_rows; ++part) {
      if (part != op.skipped) add_row(op.parts, part * op.part_rows + row, op.rows.row(row));
    }
  });
}

}  // namespace volley
