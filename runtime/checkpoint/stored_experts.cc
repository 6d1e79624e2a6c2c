#include "runtime/checkpoint/stored_experts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "runtime/checkpoint/stored_matrix.h"

namespace volley {
namespace {

constexpr std::array kParts{ExpertPart::kGate, ExpertPart::kUp, ExpertPart::kDown};
constexpr int kCodesPerWord = 8;
constexpr int kAwqGroupMultiple = 32;

template <class T>
struct ByPart {
  std::array<T, kParts.size()> values;

  T& operator[](ExpertPart part) { return values[static_cast<size_t>(part)]; }
  const T& operator[](ExpertPart part) const { return values[static_cast<size_t>(part)]; }
};

std::string module_name(const std::string& prefix, int expert, ExpertPart part) {
  constexpr ByPart<const char*> kNames{{"gate", "up", "down"}};
  return fmt::format("{}{}.{}_proj.", prefix, expert, kNames[part]);
}

// The piece of one of an expert's matrices that serves some of its channels.
struct Window {
  Range outputs;
  Range inputs;
};

Window window_of(ExpertPart part, int hidden, Range channels) {
  return part == ExpertPart::kDown ? Window{{0, hidden}, channels} : Window{channels, {0, hidden}};
}

class UnquantizedExperts final : public StoredExperts {
 public:
  UnquantizedExperts(const Safetensors& tensors, const std::string& prefix, const MixtureShape& shape)
      : hidden_(shape.hidden), experts_(shape.experts) {
    if (tensors.find(prefix + "gate_up_proj") != nullptr || tensors.find(prefix + "down_proj") != nullptr) {
      find_fused(tensors, prefix, shape.width);
    } else {
      find_separate(tensors, prefix, shape.width);
    }
  }

  ExpertFormat format() const override {
    const bool wide = experts_.front()[ExpertPart::kGate].tensor->dtype->scalar == Scalar::kF32;
    return {wide ? ExpertEncoding::kF32 : ExpertEncoding::kF16};
  }

  Extent locate(int expert, Range channels) const override {
    Extent extent = experts_[expert][ExpertPart::kGate].locate(channels);
    extent.bytes += experts_[expert][ExpertPart::kUp].locate(channels).bytes;
    extent.bytes += experts_[expert][ExpertPart::kDown].locate({0, hidden_}).bytes;
    return extent;
  }

  void read(int expert, Range channels, const ExpertLayout& layout, ReadBuffers& buffers,
            std::span<std::byte> slot) const override {
    for (const ExpertPart part : kParts) {
      const Window window = window_of(part, hidden_, channels);
      experts_[expert][part].read(window.outputs, buffers, [&](int row, std::span<const float> weights) {
        pack_dense_expert_row(layout, part, row, weights.subspan(window.inputs.first, window.inputs.count), slot);
      });
    }
  }

 private:
  void find_fused(const Safetensors& tensors, const std::string& prefix, int64_t width) {
    const int64_t count = std::ssize(experts_);
    const StoredTensor* gate_up = &find_unquantized(tensors, prefix + "gate_up_proj", {count, 2 * width, hidden_});
    const StoredTensor* down = &find_unquantized(tensors, prefix + "down_proj", {count, hidden_, width});
    for (int64_t expert = 0; expert < count; ++expert) {
      experts_[expert][ExpertPart::kGate] = {gate_up, 2 * expert * width, hidden_};
      experts_[expert][ExpertPart::kUp] = {gate_up, (2 * expert + 1) * width, hidden_};
      experts_[expert][ExpertPart::kDown] = {down, expert * hidden_, width};
    }
  }

  void find_separate(const Safetensors& tensors, const std::string& prefix, int width) {
    for (int expert = 0; expert < std::ssize(experts_); ++expert) {
      for (const ExpertPart part : kParts) {
        const auto [outputs, inputs] = window_of(part, hidden_, {0, width});
        const std::string name = module_name(prefix, expert, part) + "weight";
        experts_[expert][part] = {&find_unquantized(tensors, name, {outputs.count, inputs.count}), 0, inputs.count};
      }
    }
  }

  int hidden_;
  std::vector<ByPart<StoredMatrix>> experts_;
};

// Each has a row for every input, or group of inputs, so a slice of the outputs is cut from whole rows.
struct AwqTensors {
  const StoredTensor* qweight = nullptr;
  const StoredTensor* qzeros = nullptr;
  const StoredTensor* scales = nullptr;
};

size_t bytes_of(const StoredTensor& tensor, Range rows) { return tensor.bytes / tensor.shape[0] * rows.count; }

// Reads whole rows of a matrix to the front of `free`, which then shrinks.
template <class T>
Rows<const T> read_whole_rows(const StoredTensor& tensor, Range rows, Carver& free) {
  const std::span<std::byte> bytes = free.take<std::byte>(bytes_of(tensor, rows));
  tensor.file->read(tensor.offset + bytes_of(tensor, {0, rows.first}), bytes);
  const int cols = static_cast<int>(bytes.size() / sizeof(T) / rows.count);
  return {reinterpret_cast<const T*>(bytes.data()), rows.count, cols, cols};
}

class AwqExperts final : public StoredExperts {
 public:
  AwqExperts(const Safetensors& tensors, const std::string& prefix, const MixtureShape& shape)
      : hidden_(shape.hidden),
        group_(group_of(tensors, module_name(prefix, 0, ExpertPart::kGate), shape)),
        experts_(shape.experts) {
    for (int expert = 0; expert < shape.experts; ++expert) {
      for (const ExpertPart part : kParts) {
        const auto [outputs, inputs] = window_of(part, hidden_, {0, shape.width});
        experts_[expert][part] = find(tensors, module_name(prefix, expert, part), inputs.count, outputs.count);
      }
    }
  }

  ExpertFormat format() const override { return {ExpertEncoding::kAwq, group_, WeightSettings{}.awq_metadata_bytes}; }

  Extent locate(int expert, Range channels) const override {
    const StoredTensor& first = *experts_[expert][ExpertPart::kGate].qweight;
    Extent extent{first.file->name(), first.offset, 0};
    for (const ExpertPart part : kParts) {
      extent.bytes += stored_bytes(experts_[expert][part], window_of(part, hidden_, channels).inputs);
    }
    return extent;
  }

  void read(int expert, Range channels, const ExpertLayout& layout, ReadBuffers& buffers,
            std::span<std::byte> slot) const override {
    for (const ExpertPart part : kParts) {
      const AwqTensors& stored = experts_[expert][part];
      const AwqGemmWindow source = read_window(stored, window_of(part, hidden_, channels), buffers);
      try {
        pack_awq_expert_part(layout, part, source, slot);
      } catch (const BadInput& error) {
        throw BadInput("{}: {}", stored.scales->where(), error.what());
      }
    }
  }

 private:
  static int group_of(const Safetensors& tensors, const std::string& module, const MixtureShape& shape) {
    if (const StoredTensor* order = tensors.find(module + "g_idx")) {
      throw BadInput("{} is in the GPTQ format; Volley reads 4-bit experts as AWQ GEMM", order->where());
    }
    tensors.at(module + "qweight").require_shape({shape.hidden, shape.width / kCodesPerWord});
    const StoredTensor& scales = tensors.at(module + "scales");
    const int64_t groups = scales.shape.size() == 2 ? scales.shape[0] : 0;
    const int group = groups > 0 && shape.hidden % groups == 0 ? static_cast<int>(shape.hidden / groups) : 0;
    if (group == 0 || group % kAwqGroupMultiple != 0 || shape.width % group != 0) {
      throw BadInput("{} has the shape {}, but AWQ groups must be a multiple of {} that divides both {} and {}",
                     scales.where(), scales.shape, kAwqGroupMultiple, shape.hidden, shape.width);
    }
    return group;
  }

  AwqTensors find(const Safetensors& tensors, const std::string& module, int inputs, int outputs) const {
    const AwqTensors found{&tensors.at(module + "qweight"), &tensors.at(module + "qzeros"),
                           &tensors.at(module + "scales")};
    found.qweight->require_type(Scalar::kI32);
    found.qweight->require_shape({inputs, outputs / kCodesPerWord});
    found.qzeros->require_type(Scalar::kI32);
    found.qzeros->require_shape({inputs / group_, outputs / kCodesPerWord});
    found.scales->require_float();
    found.scales->require_shape({inputs / group_, outputs});
    return found;
  }

  Range groups_of(Range inputs) const {
    return {inputs.first / group_, ceil_div(inputs.end(), group_) - inputs.first / group_};
  }

  size_t stored_bytes(const AwqTensors& stored, Range inputs) const {
    const Range groups = groups_of(inputs);
    return bytes_of(*stored.qweight, inputs) + bytes_of(*stored.qzeros, groups) + bytes_of(*stored.scales, groups);
  }

  // The result lies in `buffers`.
  AwqGemmWindow read_window(const AwqTensors& stored, Window window, ReadBuffers& buffers) const {
    const auto [outputs, inputs] = window;
    const Range groups = groups_of(inputs);
    const size_t halves = size_t{1} * groups.count * outputs.count;
    buffers.stored.resize(stored_bytes(stored, inputs) + halves * sizeof(Half) + 4 * Carver::kAlignment);
    Carver free(buffers.stored);
    const Range words{outputs.first / kCodesPerWord, outputs.count / kCodesPerWord};
    const auto qweight = read_whole_rows<uint32_t>(*stored.qweight, inputs, free).columns(words.first, words.count);
    const auto qzeros = read_whole_rows<uint32_t>(*stored.qzeros, groups, free).columns(words.first, words.count);
    const auto stored_scales = read_whole_rows<std::byte>(*stored.scales, groups, free);
    const Rows<Half> scales = free.take_rows<Half>(groups.count, outputs.count);
    const Dtype& type = *stored.scales->dtype;
    buffers.row.resize(outputs.count);
    for (int group = 0; group < groups.count; ++group) {
      decode_floats(type.scalar, stored_scales.row(group).subspan(outputs.first * type.bits / 8), buffers.row);
      std::ranges::transform(buffers.row, scales[group], to_half);
    }
    return {qweight, qzeros, scales, group_, inputs.first % group_};
  }

  int hidden_;
  int group_;
  std::vector<ByPart<AwqTensors>> experts_;
};

}  // namespace

std::unique_ptr<StoredExperts> find_experts(const Safetensors& tensors, const std::string& prefix,
                                            const MixtureShape& shape) {
  const std::string first = module_name(prefix, 0, ExpertPart::kGate);
  if (tensors.find(first + "qweight") != nullptr || tensors.find(first + "qzeros") != nullptr) {
    return std::make_unique<AwqExperts>(tensors, prefix, shape);
  }
  return std::make_unique<UnquantizedExperts>(tensors, prefix, shape);
}

}  // namespace volley
