#include "runtime/checkpoint/stored_matrix.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace volley {
namespace {

// A tensor that a format keeps beside a module's `weight`, or in its place; the most telling first.
constexpr auto kFormatMarks = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"g_idx", "GPTQ"},
    {"qweight", "AWQ or GPTQ"},
    {"weight_scale_2", "NVFP4"},
    {"weight_global_scale", "NVFP4"},
    {"weight_packed", "compressed-tensors"},
    {"weight_scale_inv", "block FP8"},
    {"weight.absmax", "bitsandbytes"},
    {"trellis", "EXL3"},
});

void refuse_quantized(const Safetensors& tensors, const std::string& name) {
  const std::string module = name.substr(0, name.rfind('.') + 1);
  for (const auto& [suffix, format] : kFormatMarks) {
    if (const StoredTensor* mark = tensors.find(module + std::string(suffix))) {
      throw BadInput("{} is in the {} format; Volley reads BF16, F16 and F32, and AWQ GEMM for routed experts",
                     mark->where(), format);
    }
  }
}

}  // namespace

const StoredTensor& find_unquantized(const Safetensors& tensors, const std::string& name,
                                     const std::vector<int64_t>& shape) {
  const StoredTensor* found = tensors.find(name);
  if (found == nullptr || !found->is_float()) refuse_quantized(tensors, name);
  const StoredTensor& tensor = tensors.at(name);
  tensor.require_float();
  tensor.require_shape(shape);
  return tensor;
}

Extent StoredMatrix::locate(Range rows) const {
  const size_t row_bytes = cols * tensor->dtype->bits / 8;
  return {tensor->file->name(), tensor->offset + (first_row + rows.first) * row_bytes, rows.count * row_bytes};
}

void StoredMatrix::read(Range rows, ReadBuffers& buffers, const RowSink& sink) const {
  const size_t row_bytes = locate({0, 1}).bytes;
  const int step = static_cast<int>(std::max<size_t>(kReadBytes / row_bytes, 1));
  buffers.row.resize(cols);
  for (int index = 0; index < rows.count; ++index) {
    if (index % step == 0) {
      const Extent extent = locate({rows.first + index, std::min(step, rows.count - index)});
      buffers.stored.resize(extent.bytes);
      tensor->file->read(extent.offset, buffers.stored);
    }
    decode_floats(tensor->dtype->scalar, std::span(buffers.stored).subspan(index % step * row_bytes), buffers.row);
    try {
      sink(index, buffers.row);
    } catch (const BadInput& error) {
      throw BadInput("{}, row {}: {}", tensor->where(), first_row + rows.first + index, error.what());
    }
  }
}

}  // namespace volley
