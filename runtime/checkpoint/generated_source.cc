#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

#include "base/random.h"
#include "kernels/formats/generated.h"
#include "runtime/checkpoint/ngram_hash.h"
#include "runtime/checkpoint/stage_loader.h"
#include "runtime/checkpoint/weight_source.h"

namespace volley {
namespace {

constexpr std::string_view kTask = "generating weights";

uint64_t key_of(uint64_t key, std::string_view name) {
  for (const unsigned char letter : name) key = random_bits(key, letter);
  return key;
}

uint64_t key_of(uint64_t key, Range slice) { return random_bits(random_bits(key, slice.first), slice.count); }

int64_t row_length(const TensorSpec& tensor) {
  return std::accumulate(tensor.shape.begin() + 1, tensor.shape.end(), int64_t{1}, std::multiplies());
}

// The deviation of weights that keep the scale of `inputs` values.
float fan_in_deviation(int64_t inputs) { return 1 / std::sqrt(static_cast<float>(inputs)); }

// Between `least` and `most`, evenly in the logarithm.
float log_uniform(uint64_t bits, float least, float most) {
  return least * std::pow(most / least, unit_interval(bits));
}

class GeneratedNgrams final : public NgramTable {
 public:
  GeneratedNgrams(NgramHash hash, uint64_t key, size_t width) : hash_(std::move(hash)), key_(key), width_(width) {}

  void look_up(std::span<const int32_t> preceding, std::span<const int32_t> tokens, Rows<float> out) const override {
    const std::vector<int64_t> rows = hash_.rows(preceding, tokens);
    const size_t heads = hash_.sizes.size();
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::span<float> values = out.row(static_cast<int>(i / heads)).subspan(i % heads * width_, width_);
      for (size_t col = 0; col < width_; ++col) values[col] = generated_weight(key_, rows[i] * width_ + col, 1);
    }
  }

 private:
  NgramHash hash_;
  uint64_t key_;
  size_t width_;
};

class GeneratedSource final : public WeightSource {
 public:
  GeneratedSource(ModelSpec model, uint64_t seed) : model_(std::move(model)), seed_(seed) {}

  const ModelSpec& model() const override { return model_; }

  void load(const StageMemory& memory, Backend& backend, int /*threads*/, const Progress& progress) const override {
    size_t total = 0;
    for (const MatrixLoad& load : memory.matrices) total += load.target.bytes();
    for (const ExpertLoad& load : memory.experts) total += bytes_of(load);
    size_t done = 0;
    const auto advance = [&](size_t bytes) {
      backend.wait();
      done += bytes;
      if (progress) progress(kTask, done, total);
    };
    for (const VectorLoad& load : memory.vectors) backend.upload<float>(values_of(load.tensor), load.target.data());
    initialise_tables(model_, memory, backend);
    for (const MatrixLoad& load : memory.matrices) {
      generate(load, backend);
      advance(load.target.bytes());
    }
    for (const ExpertLoad& load : memory.experts) {
      generate(load, backend);
      advance(bytes_of(load));
    }
  }

  std::unique_ptr<NgramTable> ngram_table(int layer) const override {
    NgramHash hash = derive_ngram_hash(model_, layer);
    const size_t width = model_.ngram.embedding / model_.ngram.heads();
    return std::make_unique<GeneratedNgrams>(std::move(hash), random_bits(key_of(seed_, "ngrams"), layer), width);
  }

 private:
  static size_t bytes_of(const ExpertLoad& load) { return load.pool_slots.count * load.pool.layout.slot_bytes(); }

  // All blocks together then add less to the residual than the embedding holds. Were they to drown it, the part of
  // their output that every token shares would send all tokens to the same experts.
  float block_gain() const { return fan_in_deviation(2 * std::ssize(model_.layers)); }

  float deviation_of(const TensorSpec& tensor) const {
    if (tensor.name.ends_with("embed_tokens.weight")) return 1;
    const bool ends_block = tensor.name.ends_with(".o_proj.weight") || tensor.name.ends_with(".out_proj.weight") ||
                            tensor.name.ends_with(".down_proj.weight");
    return fan_in_deviation(row_length(tensor)) * (ends_block ? block_gain() : 1);
  }

  void generate(const MatrixLoad& load, Backend& backend) const {
    uint64_t key = key_of(key_of(seed_, load.tensor.name), load.tensor.columns);
    for (const Range rows : load.tensor.rows) key = key_of(key, rows);
    backend.generate(load.target, key, deviation_of(load.tensor));
  }

  // Layer by layer, so that the experts do not depend on where the stages are cut.
  void generate(const ExpertLoad& load, Backend& backend) const {
    const ExpertPool own{load.pool.layout, load.pool.slot(load.pool_slots.first).data(), load.pool_slots.count};
    backend.generate(own, key_of(key_of(seed_, load.prefix), load.channels),
                     {fan_in_deviation(model_.mixture.hidden), fan_in_deviation(model_.mixture.width) * block_gain()});
  }

  std::vector<float> values_of(const TensorSpec& tensor) const {
    const uint64_t key = key_of(seed_, tensor.name);
    const int64_t cols = row_length(tensor);
    std::vector<float> values;
    for (const Range rows : tensor.rows) {
      for (int row = rows.first; row < rows.end(); ++row) {
        for (int col = tensor.columns.first; col < tensor.columns.end(); ++col) {
          values.push_back(value_of(tensor, key, row * cols + col));
        }
      }
    }
    return values;
  }

  float value_of(const TensorSpec& tensor, uint64_t key, uint64_t index) const {
    switch (tensor.kind) {
      case TensorClass::kConvolution:
        return generated_weight(key, index, fan_in_deviation(row_length(tensor)));
      // Together these two give a head a memory of one to a thousand tokens.
      case TensorClass::kDecayLog:
        return std::log(log_uniform(random_bits(key, index), 1, 16));
      case TensorClass::kBias:
        return std::log(std::expm1(log_uniform(random_bits(key, index), 0.001F, 0.1F)));
      default:
        break;
    }
    // Through a plain last norm, a tied head would only ever repeat the token that it was given.
    if (model_.tied_head && tensor.layer < 0) {
      return generated_weight(key, index, fan_in_deviation(model_.residual.hidden));
    }
    return 1 + generated_weight(key, index, 0.1F);
  }

  ModelSpec model_;
  uint64_t seed_;
};

}  // namespace

std::unique_ptr<WeightSource> generated_weights(ModelSpec model, uint64_t seed) {
  return std::make_unique<GeneratedSource>(std::move(model), seed);
}

}  // namespace volley
