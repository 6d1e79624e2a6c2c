#include "runtime/checkpoint/safetensors_source.h"

#include <functional>
#include <map>
#include <numeric>

#include "base/error.h"
#include "runtime/checkpoint/gguf_paths.h"
#include "runtime/checkpoint/gguf_source.h"
#include "runtime/checkpoint/input_file.h"
#include "runtime/checkpoint/stage_loader.h"
#include "runtime/checkpoint/stored_experts.h"
#include "runtime/checkpoint/stored_matrix.h"
#include "runtime/checkpoint/stored_ngrams.h"

namespace volley {
namespace {

class SafetensorsSource final : public WeightSource, private WeightReader {
 public:
  SafetensorsSource(ModelSpec config, const FileSet& files) : model_(std::move(config)), tensors_(files) {
    follow_headers();
    const StageMemory needed = describe_tensors(model_);
    for (const MatrixLoad& load : needed.matrices) find_unquantized(tensors_, load.tensor.name, load.tensor.shape);
    for (const VectorLoad& load : needed.vectors) find_unquantized(tensors_, load.tensor.name, load.tensor.shape);
    for (const ExpertLoad& load : needed.experts) {
      experts_[load.layer] = find_experts(tensors_, load.prefix, model_.mixture);
      model_.layers[load.layer].experts = experts_[load.layer]->format();
    }
    for (int layer = 0; layer < std::ssize(model_.layers); ++layer) {
      if (model_.layers[layer].ngram_index >= 0) ngrams_[layer] = find_ngrams(tensors_, model_, layer);
    }
  }

  const ModelSpec& model() const override { return model_; }

  void load(const StageMemory& memory, Backend& backend, int threads, const Progress& progress) const override {
    load_weights(*this, memory, backend, threads, progress);
    initialise_tables(model_, memory, backend);
  }

  std::unique_ptr<NgramTable> ngram_table(int layer) const override {
    if (!ngrams_.contains(layer)) throw Failure("layer {} has no n-gram table", layer);
    return map_ngrams(ngrams_.at(layer));
  }

 private:
  void follow_headers() {
    for (const char* prefix : {"model.language_model.", "model."}) {
      if (tensors_.find(prefix + std::string("embed_tokens.weight")) != nullptr) model_.prefix = prefix;
    }
    const std::vector<int64_t> shape{model_.vocabulary, model_.residual.hidden};
    const Scalar embedding = find_unquantized(tensors_, model_.prefix + "embed_tokens.weight", shape).dtype->scalar;
    model_.native = embedding == Scalar::kF32 ? MatrixEncoding::kF32 : MatrixEncoding::kF16;
    // Fine-tuning can untie a head and leave the config as it was.
    if (tensors_.find("lm_head.weight") != nullptr) model_.tied_head = false;
    // The config's format need not even suit the shapes; each layer's is found once its tensors have names.
    for (LayerSpec& layer : model_.layers) layer.experts = {};
  }

  StoredMatrix matrix(const TensorSpec& tensor) const {
    const int64_t cols = std::accumulate(tensor.shape.begin() + 1, tensor.shape.end(), int64_t{1}, std::multiplies());
    return {&find_unquantized(tensors_, tensor.name, tensor.shape), 0, cols};
  }

  Extent locate_rows(const TensorSpec& tensor, Range rows) const override { return matrix(tensor).locate(rows); }

  void read_rows(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const RowSink& sink) const override {
    matrix(tensor).read(rows, buffers, sink);
  }

  Extent locate_expert(const ExpertLoad& load, int expert) const override {
    return experts_.at(load.layer)->locate(expert, load.channels);
  }

  void read_expert(const ExpertLoad& load, int expert, ReadBuffers& buffers, std::span<std::byte> slot) const override {
    experts_.at(load.layer)->read(expert, load.channels, load.pool.layout, buffers, slot);
  }

  ModelSpec model_;
  Safetensors tensors_;
  std::map<int, std::unique_ptr<StoredExperts>> experts_;  // by layer, as are the tables
  std::map<int, StoredNgrams> ngrams_;
};

}  // namespace

std::unique_ptr<WeightSource> open_safetensors(ModelSpec config, const FileSet& files) {
  return std::make_unique<SafetensorsSource>(std::move(config), files);
}

std::unique_ptr<WeightSource> open_checkpoint(const std::filesystem::path& folder) {
  if (const auto gguf = find_gguf(folder)) return open_gguf(Gguf(*gguf));
  return open_safetensors(read_model_spec(folder / "config.json"), Folder(folder));
}

}  // namespace volley
