#include "runtime/checkpoint/safetensors/source.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "model/config/quantization_config.h"
#include "model/config/rope_config.h"
#include "model/family.h"
#include "runtime/checkpoint/needed_tensors.h"
#include "runtime/checkpoint/safetensors/names.h"
#include "runtime/checkpoint/safetensors/stored_experts.h"
#include "runtime/checkpoint/safetensors/stored_ngrams.h"
#include "runtime/checkpoint/safetensors/stored_tower.h"
#include "runtime/checkpoint/stage_loader.h"
#include "runtime/text/tokenizer_names.h"

namespace volley {
namespace {

// The config and the tokenizer are stamped like the weights, because a job that restarts reads them again too.
std::vector<FileStamp> stamp_documents(const std::filesystem::path& config) {
  std::vector<FileStamp> stamps;
  for (const std::filesystem::path& path : {config, tokenizer_file_in(config.parent_path())}) {
    if (const std::optional<FileStamp> stamp = stamp_of_path(path)) stamps.push_back(*stamp);
  }
  return stamps;
}

class SafetensorsSource final : public WeightSource, private CheckpointReader {
 public:
  SafetensorsSource(const std::filesystem::path& config, const FileSet& files)
      : stamps_(stamp_documents(config)), model_(read_model_spec(config)), tensors_(files) {
    stamps_.insert(stamps_.end(), tensors_.stamps().begin(), tensors_.stamps().end());
    const MatrixFinder finder(tensors_, read_quantization_config(ConfigSection(config)));
    follow_headers(finder);
    model_.draft.reset();
    find_tensors(finder, describe_tensors(model_));
    // Many checkpoints drop the MTP head's tensors but still list it in the config.
    if (finder.has("mtp.pre_fc_norm_hidden.weight"))
      add_draft_head(model_, family_draft(model_), [&] { find_tensors(finder, describe_tensors(model_)); });
    add_tower(finder, config.parent_path());
    for (int layer = 0; layer < std::ssize(model_.layers); ++layer) {
      if (model_.layers[layer].ngram_index < 0) continue;
      ngrams_[layer] = find_ngrams(tensors_, model_, layer);
      model_.ngram.stored_bytes = 0;
      for (const StoredTensor* shard : ngrams_[layer].shards) *model_.ngram.stored_bytes += shard->bytes;
    }
  }

  // The head alone.
  SafetensorsSource(const FileSet& files, ModelSpec model) : model_(std::move(model)), tensors_(files) {
    stamps_ = tensors_.stamps();
    model_.norms_centred_on_zero = family_named(model_.family).traits.norms_centred_on_zero;
    find_tensors(MatrixFinder(tensors_, {}), mtp_loads(model_, describe_tensors(model_)));
  }

  const ModelSpec& model() const override { return model_; }
  void stretch_context(const Yarn& yarn) override { apply_yarn(yarn, model_); }

  void load(const LoadTargets& targets, Backend& backend, int threads, const Progress& progress) const override {
    load_weights(*this, targets, backend, threads, progress);
    check_files_unchanged(stamps_);
    initialise_tables(model_, targets, backend);
  }

  std::unique_ptr<NgramTable> ngram_table(int layer) const override {
    if (!ngrams_.contains(layer)) throw Failure("layer {} has no n-gram table", layer);
    return open_ngram_table(ngrams_.at(layer));
  }

  std::vector<FileStamp> files() const override { return stamps_; }

 private:
  void add_tower(const MatrixFinder& finder, const std::filesystem::path& folder) {
    if (!model_.tower) return;
    for (const std::filesystem::path& path : image_processor_files(folder)) {
      if (const std::optional<FileStamp> stamp = stamp_of_path(path)) stamps_.push_back(*stamp);
    }
    matrices_.merge(find_tower(finder, folder, model_));
  }

  void follow_headers(const MatrixFinder& finder) {
    for (const char* prefix : {"model.language_model.", "model."}) {
      if (finder.has(prefix + std::string("embed_tokens.weight"))) model_.prefix = prefix;
    }
    const StoredFormat embedding =
        finder.matrix(model_.prefix + "embed_tokens.weight", model_.vocabulary, model_.residual.hidden).format;
    model_.native = embedding.type == StoredType::kF32 ? MatrixEncoding::kF32 : MatrixEncoding::kF16;
    // Fine-tuning can untie a head and leave the config as it was.
    if (finder.has("lm_head.weight")) model_.tied_head = false;
    // The config's expert format may not fit the shapes, so it is cleared. Each layer's is read from its tensors later.
    for (LayerSpec& layer : model_.layers) layer.experts = {};
  }

  std::string stored_name(const MatrixFinder& finder, const std::string& name) const {
    const std::vector<std::string> names = safetensors_names(model_, name);
    const auto found = std::ranges::find_if(names, [&](const std::string& each) { return finder.has(each); });
    return found == names.end() ? names.front() : *found;
  }

  // Finds those of the tensors that have not been found yet.
  void find_tensors(const MatrixFinder& finder, const StageMemory& needed) {
    for (const MatrixLoad& load : needed.matrices) {
      if (!matrices_.contains(load.tensor.name)) add_matrix(finder, load.tensor);
    }
    for (const VectorLoad& load : needed.vectors) {
      matrices_[load.tensor.name] = finder.floats(load.tensor.name, load.tensor.shape);
    }
    for (const ExpertLoad& load : needed.experts) {
      const ExpertNames names{load.prefix, stored_name(finder, load.prefix + "gate_up_proj"),
                              stored_name(finder, load.prefix + "down_proj")};
      const auto found = experts_.try_emplace(load.layer, finder, names, model_.moe).first;
      model_.layer(load.layer).experts = found->second.format();
    }
  }

  void add_matrix(const MatrixFinder& finder, const TensorSpec& tensor) {
    const StoredMatrix matrix =
        finder.matrix(stored_name(finder, tensor.name), tensor.shape[0], static_cast<int>(tensor.shape[1]));
    const bool wider = matrix.format.type == StoredType::kF32 && model_.native != MatrixEncoding::kF32;
    if (matrix.format.quantized() || wider) model_.stored[tensor.name] = matrix.format;
    matrices_[tensor.name] = matrix;
  }

  Extent locate_rows(const TensorSpec& tensor, Range rows) const override {
    return matrices_.at(tensor.name).locate(rows);
  }

  void read_rows(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const RowSink& sink) const override {
    matrices_.at(tensor.name).read_rows(rows, buffers, sink);
  }

  void read_stored(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const StoredSink& sink) const override {
    matrices_.at(tensor.name).read_stored(rows, buffers, sink);
  }

  Extent locate_expert(const ExpertLoad& load, int expert) const override {
    return experts_.at(load.layer).locate(load, expert);
  }

  void read_expert(const ExpertLoad& load, int expert, ReadBuffers& buffers, std::span<std::byte> slot) const override {
    experts_.at(load.layer).read(load, expert, buffers, slot);
  }

  std::vector<FileStamp> stamps_;
  ModelSpec model_;
  Safetensors tensors_;
  std::map<std::string, StoredMatrix> matrices_;  // vectors too
  std::map<int, StoredExperts> experts_;          // by layer, as are the tables
  std::map<int, StoredNgrams> ngrams_;
};

}  // namespace

std::unique_ptr<WeightSource> open_safetensors(const std::filesystem::path& config, const FileSet& files) {
  return std::make_unique<SafetensorsSource>(config, files);
}

std::unique_ptr<WeightSource> open_safetensors_head(const FileSet& files, ModelSpec model) {
  return std::make_unique<SafetensorsSource>(files, std::move(model));
}

}  // namespace volley
