#include "runtime/checkpoint/stored_ngrams.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <limits>

#include "base/error.h"
#include "runtime/checkpoint/input_file.h"

namespace volley {
namespace {

std::vector<const StoredTensor*> find_shards(const Safetensors& tensors, const std::string& table, int parts) {
  if (const StoredTensor* whole = tensors.find(table + "weight")) return {whole};
  for (const char* mark : {"shard_0.weight_packed", "shard_0.weight_scale", "weight_packed"}) {
    if (const StoredTensor* packed = tensors.find(table + mark)) {
      throw BadInput(
          "{} belongs to a table with group scales (NVFP4 or compressed-tensors); Volley reads BF16, F16, F32 "
          "and FP8 with one scale",
          packed->where());
    }
  }
  std::vector<const StoredTensor*> shards;
  const auto next_name = [&] { return fmt::format("{}shard_{}.weight", table, shards.size()); };
  while (std::ssize(shards) < std::max(parts, 1) || tensors.find(next_name()) != nullptr) {
    shards.push_back(&tensors.at(next_name()));
  }
  return shards;
}

// Returns the rows of all shards together.
int64_t check_shards(const std::vector<const StoredTensor*>& shards, int64_t width) {
  const StoredTensor& first = *shards.front();
  if (!first.is_float() && first.dtype->scalar != Scalar::kFp8) {
    throw BadInput("{} is {}, but must be BF16, F16, F32 or F8_E4M3", first.where(), first.dtype->name);
  }
  const auto height = [](const StoredTensor& shard) {
    return shard.shape.empty() ? 1 : std::max<int64_t>(shard.shape[0], 1);
  };
  int64_t rows = 0;
  for (const StoredTensor* shard : shards) {
    shard->require_type(first.dtype->scalar);
    shard->require_shape({shard == shards.back() ? std::min(height(*shard), height(first)) : height(first), width});
    rows += shard->shape[0];
  }
  return rows;
}

float read_scale(const StoredTensor& tensor) {
  tensor.require_float();
  if (tensor.bytes * 8 != static_cast<uint64_t>(tensor.dtype->bits)) tensor.require_shape({1});
  std::array<std::byte, sizeof(float)> stored{};
  tensor.file->read(tensor.offset, std::span(stored).first(tensor.bytes));
  float scale = 0;
  decode_floats(tensor.dtype->scalar, stored, std::span(&scale, 1));
  if (!std::isfinite(scale) || scale <= 0) throw BadInput("{} is {}, but must be positive", tensor.where(), scale);
  return scale;
}

std::vector<int64_t> read_integers(const StoredTensor& tensor, int count, int64_t least, int64_t most) {
  tensor.require_type(Scalar::kI64);
  tensor.require_shape({count});
  std::vector<int64_t> values(count);
  tensor.file->read(tensor.offset, std::as_writable_bytes(std::span(values)));
  for (const int64_t value : values) {
    if (value < least || value > most) {
      throw BadInput("{} holds {}, but its values must be from {} to {}", tensor.where(), value, least, most);
    }
  }
  return values;
}

NgramHash read_hash(const Safetensors& tensors, const std::string& module, const ModelSpec& model, int64_t table_rows) {
  const NgramSpec& spec = model.ngram;
  const StoredTensor& offsets = tensors.at(module + "ngram_heads_offsets");
  // Past this a product would overflow, and the remainder would depend on how it is signed.
  const int64_t largest_multiplier = std::numeric_limits<int64_t>::max() / model.vocabulary;
  NgramHash hash{spec.reset_token,
                 read_integers(tensors.at(module + "layer_multipliers"), spec.ngram_size, 1, largest_multiplier),
                 read_integers(tensors.at(module + "ngram_heads_vocab_sizes"), spec.heads(), 1, table_rows),
                 read_integers(offsets, spec.heads(), 0, table_rows - 1)};
  for (int head = 0; head < spec.heads(); ++head) {
    if (hash.offsets[head] + hash.sizes[head] <= table_rows) continue;
    throw BadInput("{} and ngram_heads_vocab_sizes end head {} at row {}, but the table has {}", offsets.where(), head,
                   hash.offsets[head] + hash.sizes[head], table_rows);
  }
  return hash;
}

class MappedNgrams final : public NgramTable {
 public:
  explicit MappedNgrams(const StoredNgrams& stored)
      : hash_(stored.hash),
        type_(stored.shards.front()->dtype->scalar),
        scale_(stored.scale),
        shard_rows_(stored.shards.front()->shape[0]),
        width_(stored.shards.front()->shape[1]),
        row_bytes_(stored.shards.front()->bytes / shard_rows_) {
    for (const StoredTensor* shard : stored.shards) {
      shards_.emplace_back(InputFile(shard->file->name()), shard->offset, shard->bytes);
      origins_.push_back(shard->where());
    }
  }

  void look_up(std::span<const int32_t> preceding, std::span<const int32_t> tokens, Rows<float> out) const override {
    const std::vector<int64_t> rows = hash_.rows(preceding, tokens);
    // The disk then works on all rows at once, and not on one page fault after another.
    for (const int64_t row : rows) shards_[row / shard_rows_].prefetch(row % shard_rows_ * row_bytes_, row_bytes_);
    const size_t heads = hash_.sizes.size();
    for (size_t i = 0; i < rows.size(); ++i) {
      read_row(rows[i], out.row(static_cast<int>(i / heads)).subspan(i % heads * width_, width_));
    }
  }

 private:
  void read_row(int64_t table_row, std::span<float> values) const {
    const int64_t shard = table_row / shard_rows_;
    const int64_t row = table_row % shard_rows_;
    decode_floats(type_, shards_[shard].bytes().subspan(row * row_bytes_, row_bytes_), values);
    for (float& value : values) {
      value *= scale_;
      if (!std::isfinite(value)) throw BadInput("{}, row {}: the value {} is not finite", origins_[shard], row, value);
    }
  }

  NgramHash hash_;
  Scalar type_;
  float scale_;
  int64_t shard_rows_;
  size_t width_;
  size_t row_bytes_;
  std::deque<MappedRange> shards_;
  std::vector<std::string> origins_;
};

}  // namespace

StoredNgrams find_ngrams(const Safetensors& tensors, const ModelSpec& model, int layer) {
  const std::string module = fmt::format("{}layers.{}.ple.ple_embedding.", model.prefix, layer);
  const std::string table = module + "ngram_embedding.";
  StoredNgrams stored{.shards = find_shards(tensors, table, model.ngram.table_parts)};
  const int64_t rows = check_shards(stored.shards, model.ngram.embedding / model.ngram.heads());
  if (!stored.shards.front()->is_float()) stored.scale = read_scale(tensors.at(table + "weight_scale"));

  for (const char* constant : {"layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"}) {
    if (tensors.find(module + constant) == nullptr) continue;
    stored.hash = read_hash(tensors, module, model, rows);
    return stored;
  }
  stored.hash = derive_ngram_hash(model, layer);
  const int64_t needed = round_up(stored.hash.offsets.back() + stored.hash.sizes.back(), model.ngram.rows_divisor);
  if (rows != needed) {
    throw BadInput("{} ends the table at {} rows, but the model needs {}", stored.shards.back()->where(), rows, needed);
  }
  return stored;
}

std::unique_ptr<NgramTable> map_ngrams(const StoredNgrams& stored) { return std::make_unique<MappedNgrams>(stored); }

}  // namespace volley
