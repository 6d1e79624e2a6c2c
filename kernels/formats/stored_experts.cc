// Which resident format a layer's experts get, and their way into a slot.

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "base/number.h"
#include "base/text.h"
#include "kernels/formats/row_parts.h"

namespace volley {
namespace {

// Gate and up rows share a matrix. Real files give them one type; any other pair takes more bits.
MatrixFormat shared_format(StoredFormat gate, StoredFormat up, int hidden) {
  const MatrixFormat first = resident_format(gate, hidden);
  const MatrixFormat second = resident_format(up, hidden);
  if (first == second) return first;
  const auto widens = [](StoredType type) { return info(type).ggml_id >= 0 && type != StoredType::kMxfp4; };
  if (!first.packed() || !second.packed() || !widens(gate.type) || !widens(up.type)) return {MatrixEncoding::kF32};
  const int group = std::gcd(first.group, second.group);
  Packing narrow = first.packing;
  Packing wide = second.packing;
  if (narrow.code > wide.code) std::swap(narrow, wide);
  const bool whole_levels = narrow.unit() == 1 && wide.unit() == 1;
  const bool minimum = narrow.scale == ScaleType::kHalfPair || wide.scale == ScaleType::kHalfPair;
  narrow.code = wide.code;
  if (narrow == wide && wide.code <= CodeType::kBits8) return {MatrixEncoding::kPacked, group, wide};
  if (minimum && !whole_levels) return {MatrixEncoding::kF32};
  return {MatrixEncoding::kPacked, group, widened_packing(minimum ? ScaleType::kHalfPair : ScaleType::kFloat)};
}

bool suits_awq_tiles(const StoredExpertFormats& stored, int hidden, int width) {
  const int group = stored.gate.group;
  return stored.gate.type == StoredType::kAwq && stored.up == stored.gate && stored.down == stored.gate && group > 0 &&
         group % AwqMatrix::kTile == 0 && hidden % group == 0 && width % group == 0;
}

std::string flag_name(StoredType type) { return lower_ascii(info(type).name); }

// As the published checkpoints have it.
StoredFormat usual_format(StoredType type) {
  if (type == StoredType::kFp8) return {type, 128, ScaleType::kBfloat};
  if (type == StoredType::kInt4 || type == StoredType::kInt8) return {type, 32, ScaleType::kBfloat};
  if (type == StoredType::kAwq) return {type, 32, ScaleType::kHalf, true};
  if (StoredFormat{type}.gptq()) return {type, 128, ScaleType::kHalf};
  return {type};
}

// For rows that are not whole blocks of `type`.
StoredType substitute(StoredType type) {
  switch (type) {
    case StoredType::kQ4K:
      return StoredType::kQ5One;
    case StoredType::kQ5K:
    case StoredType::kQ6K:
      return StoredType::kQ8Zero;
    default:
      return StoredType::kIq4Nl;
  }
}

StoredFormat format_for_rows(StoredType type, int cols) {
  const StoredType chosen = info(type).ggml_id < 0 || cols % info(type).block_weights == 0 ? type : substitute(type);
  if (cols % info(chosen).block_weights != 0) {
    throw BadInput("{} experts need rows of a multiple of {} weights, but this model's have {}", flag_name(type),
                   info(chosen).block_weights, cols);
  }
  return usual_format(chosen);
}

int layer_count(std::string_view text) {
  constexpr int kMostLayers = 1024;
  const int count = leading_number(text);
  if (count < 1 || count > kMostLayers || std::to_string(count) != text) {
    throw BadInput(
        "'{}' is not a number of layers from 1 to {}; a mix of expert formats is GATE_UP[/DOWN][:LAYERS],...", text,
        kMostLayers);
  }
  return count;
}

}  // namespace

bool same_codes(const ExpertFormat& a, const ExpertFormat& b) {
  if (a.encoding != b.encoding) return false;
  return a.encoding != ExpertEncoding::kPacked ||
         (a.gate_up.packing.code == b.gate_up.packing.code && a.q2_0() == b.q2_0());
}

ExpertFormat expert_format(const StoredExpertFormats& stored, int hidden, int width) {
  if (suits_awq_tiles(stored, hidden, width)) return {ExpertEncoding::kAwq, stored.gate.group, 3};
  const MatrixFormat gate_up = shared_format(stored.gate, stored.up, hidden);
  const MatrixFormat down = resident_format(stored.down, width);
  if (gate_up.packed() && down.packed()) return {.encoding = ExpertEncoding::kPacked, .gate_up = gate_up, .down = down};
  const bool halves = gate_up.encoding == MatrixEncoding::kF16 && down.encoding == MatrixEncoding::kF16;
  return {halves ? ExpertEncoding::kF16 : ExpertEncoding::kF32};
}

StoredExpertFormats named_expert_formats(std::string_view name, int hidden, int width) {
  std::string names;
  for (int index = 0; index < kStoredTypes; ++index) {
    const auto type = static_cast<StoredType>(index);
    if (lower_ascii(name) == flag_name(type)) {
      const StoredFormat gate_up = format_for_rows(type, hidden);
      return {gate_up, gate_up, format_for_rows(type, width)};
    }
    if (type != StoredType::kMxfp4Split) names += (names.empty() ? "" : ", ") + flag_name(type);
  }
  throw BadInput("'{}' is not an expert format; there are {}", name, names);
}

std::vector<StoredExpertFormats> named_expert_mix(std::string_view mix, int hidden, int width) {
  std::vector<StoredExpertFormats> layers;
  for (const auto piece : std::views::split(mix, ',')) {
    const std::string_view entry = trimmed({piece.begin(), piece.end()});
    const std::string_view types = entry.substr(0, entry.find(':'));
    const size_t slash = types.find('/');
    StoredExpertFormats formats =
        named_expert_formats(trimmed(types.substr(0, slash)), hidden, slash == std::string_view::npos ? width : hidden);
    if (slash != std::string_view::npos)
      formats.down = named_expert_formats(trimmed(types.substr(slash + 1)), width, width).down;
    layers.insert(layers.end(), types == entry ? 1 : layer_count(trimmed(entry.substr(types.size() + 1))), formats);
  }
  if (layers.empty()) layers.push_back(named_expert_formats(mix, hidden, width));
  return layers;
}

void transcode_expert_rows(const StoredRows& source, Range columns, const ExpertLayout& layout, ExpertPart part,
                           int first_row, std::span<std::byte> slot) {
  if (layout.format.encoding == ExpertEncoding::kAwq || slot.size() < layout.weight_bytes()) {
    throw Failure("cannot transcode {} into a slot of {} bytes in {}", describe(source.format), slot.size(),
                  describe(layout.format));
  }
  const ExpertRows rows = expert_rows(layout, part, slot.data());
  transcode_rows(source, columns, rows.matrix, rows.first + first_row * rows.step, rows.step);
}

}  // namespace volley
