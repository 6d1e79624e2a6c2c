#include "runtime/checkpoint/gguf/source.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "base/error.h"
#include "model/config/rope_config.h"
#include "runtime/checkpoint/gguf/matrix.h"
#include "runtime/checkpoint/gguf/model.h"
#include "runtime/checkpoint/gguf/ngrams.h"
#include "runtime/checkpoint/needed_tensors.h"
#include "runtime/checkpoint/stage_loader.h"

namespace volley {
namespace {

constexpr std::array kExpertParts{ExpertPart::kGate, ExpertPart::kUp, ExpertPart::kDown};

GgufPart experts_part(const MoeShape& shape, int layer, ExpertPart part) {
  const auto [outputs, inputs] =
      part == ExpertPart::kDown ? std::pair(shape.hidden, shape.width) : std::pair(shape.width, shape.hidden);
  return {gguf_experts_name(layer, part), {0, outputs}, {shape.experts, outputs, inputs}};
}

// GGUF stores -exp(a); this recovers a. The clamp avoids log(0) where the stored value has underflowed.
float decay_log(float stored) {
  if (stored > 0) throw BadInput("the value {} must be negative", stored);
  return std::log(std::max(-stored, std::numeric_limits<float>::min()));
}

std::optional<DraftSpec> joined_head(const ModelSpec& model) {
  std::optional<DraftSpec> head = family_draft(model);
  if (head) head->joined_inputs = true;
  return head;
}

// The shapes of its tensors are checked as they are found.
void check_head_suits(const Gguf& head, const ModelSpec& model) {
  const std::string& file = head.metadata().file();
  const std::string architecture = head.metadata().text("general.architecture").value_or("");
  if (const std::string_view needed = gguf_family(model).architecture; architecture != needed) {
    throw BadInput("{} is for the architecture {:.60?}, but the model is {}", file, architecture, needed);
  }
  if (!holds_mtp_head(head, model.draft_index())) {
    throw BadInput("{} holds no MTP head for a model of {} layers", file, model.draft_index());
  }
  if (const GgufTensor* embedding = head.find(kGgufEmbedding)) {
    embedding->require_shape({model.vocabulary, model.residual.hidden});
  }
}

class GgufSource final : public WeightSource, private CheckpointReader {
 public:
  explicit GgufSource(Gguf gguf) : gguf_(std::move(gguf)), model_(read_model_spec(gguf_)) {
    const bool wide = stored_type(gguf_.at(kGgufEmbedding)) == StoredType::kF32;
    model_.native = wide ? MatrixEncoding::kF32 : MatrixEncoding::kF16;
    add_tensors(describe_tensors(model_));
    add_own_head();
    if (model_.ngram.ngram_size == 0) return;
    ngrams_ = find_ngrams(gguf_, model_);
    model_.ngram.stored_bytes = ngrams_.table->bytes;
  }

  // The head alone. The file's embedding and output matrix are copies of the model's, and stay unread.
  GgufSource(Gguf gguf, ModelSpec model) : gguf_(std::move(gguf)), model_(std::move(model)) {
    check_head_suits(gguf_, model_);
    model_.norms_centred_on_zero = false;
    model_.draft = joined_head(model_);
    add_tensors(mtp_loads(model_, describe_tensors(model_)));
  }

  const ModelSpec& model() const override { return model_; }
  void stretch_context(const Yarn& yarn) override { apply_yarn(yarn, model_); }

  void load(const LoadTargets& targets, Backend& backend, int threads, const Progress& progress) const override {
    load_weights(*this, targets, backend, threads, progress);
    check_files_unchanged(files());
    initialise_tables(model_, targets, backend);
  }

  std::unique_ptr<NgramTable> ngram_table(int layer) const override {
    if (model_.layers.at(layer).ngram_index < 0) throw Failure("layer {} has no n-gram table", layer);
    return open_ngram_table(ngrams_);
  }

  std::vector<FileStamp> files() const override { return gguf_.stamps(); }

 private:
  void add_own_head() {
    if (!holds_mtp_head(gguf_, model_.draft_index())) return;
    add_draft_head(model_, joined_head(model_), [&] { add_tensors(describe_tensors(model_)); });
  }

  // Some files of a head alone give its mixer the names that the model's own would have.
  GgufPlacement place(TensorSpec tensor) const {
    constexpr std::string_view kHead = "mtp.";
    GgufPlacement usual = place_in_gguf(model_, tensor);
    const bool missing_mixer =
        tensor.name.starts_with("mtp.hyper_connection_mixer.") && gguf_.find(usual.parts.front().name) == nullptr;
    if (!missing_mixer || !holds_only_mtp_head(gguf_)) return usual;
    tensor.name.erase(0, kHead.size());
    tensor.layer = -1;
    return place_in_gguf(model_, tensor);
  }

  // Finds those of the tensors that have not been found yet.
  void add_tensors(StageMemory needed) {
    const auto known = [&](const auto& load) { return tensors_.contains(load.tensor.name); };
    std::erase_if(needed.matrices, known);
    std::erase_if(needed.vectors, known);
    std::erase_if(needed.experts, [&](const ExpertLoad& load) { return experts_.contains(load.layer); });
    find_tensors(needed);
    const bool wide = model_.native == MatrixEncoding::kF32;
    for (const MatrixLoad& load : needed.matrices) {
      const StoredFormat format = tensors_.at(load.tensor.name).format();
      if (format.quantized() || (format.type == StoredType::kF32) != wide) model_.stored[load.tensor.name] = format;
    }
    for (const ExpertLoad& load : needed.experts) {
      const auto& [gate, up, down] = experts_.at(load.layer);
      model_.layer(load.layer).experts =
          expert_format({{gate.type}, {up.type}, {down.type}}, model_.moe.hidden, model_.moe.width);
    }
  }

  void find_tensors(const StageMemory& needed) {
    std::vector<TensorSpec> tensors;
    tensors.reserve(needed.matrices.size() + needed.vectors.size());
    for (const MatrixLoad& load : needed.matrices) tensors.push_back(load.tensor);
    for (const VectorLoad& load : needed.vectors) tensors.push_back(load.tensor);
    std::vector<GgufPart> parts;
    for (const TensorSpec& tensor : tensors) std::ranges::move(place(tensor).parts, std::back_inserter(parts));
    for (const ExpertLoad& load : needed.experts) {
      for (const ExpertPart part : kExpertParts) parts.push_back(experts_part(model_.moe, load.layer, part));
    }

    const GgufLocator locator(gguf_, parts);
    for (const TensorSpec& tensor : tensors) {
      tensors_.try_emplace(tensor.name, locator, place(tensor), tensor.layer);
    }
    for (const ExpertLoad& load : needed.experts) {
      std::ranges::transform(kExpertParts, experts_[load.layer].begin(), [&](ExpertPart part) {
        return locator.find(experts_part(model_.moe, load.layer, part), load.layer);
      });
    }
  }

  Extent locate_rows(const TensorSpec& tensor, Range rows) const override {
    return tensors_.at(tensor.name).locate(rows);
  }

  void read_stored(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const StoredSink& sink) const override {
    tensors_.at(tensor.name).read(rows, buffers, sink);
  }

  void read_rows(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const RowSink& sink) const override {
    read_stored(tensor, rows, buffers, [&](int index, const StoredRows& stored) {
      buffers.row.resize(stored.cols);
      for (int row = 0; row < stored.rows.count; ++row) {
        try {
          decode_stored_row(stored, row, buffers.row);
          if (tensor.kind == TensorClass::kDecayLog) buffers.row[0] = decay_log(buffers.row[0]);
          sink(index + row, buffers.row);
        } catch (const BadInput& error) {
          throw BadInput("row {}: {}", row, error.what());
        }
      }
    });
  }

  // The rows and the columns of a part that serve the rank's channels.
  std::pair<Range, Range> window(const ExpertLoad& load, ExpertPart part) const {
    const Range hidden{0, model_.moe.hidden};
    return part == ExpertPart::kDown ? std::pair(hidden, load.channels) : std::pair(load.channels, hidden);
  }

  GgufRows expert_rows(const ExpertLoad& load, int expert, ExpertPart part) const {
    return experts_.at(load.layer)[static_cast<size_t>(part)].of_expert(expert);
  }

  Extent locate_expert(const ExpertLoad& load, int expert) const override {
    const auto locate = [&](ExpertPart part) {
      return expert_rows(load, expert, part).locate(window(load, part).first);
    };
    Extent extent = locate(ExpertPart::kGate);
    extent.bytes += locate(ExpertPart::kUp).bytes + locate(ExpertPart::kDown).bytes;
    return extent;
  }

  void read_expert(const ExpertLoad& load, int expert, ReadBuffers& buffers, std::span<std::byte> slot) const override {
    for (const ExpertPart part : kExpertParts) {
      const auto [rows, columns] = window(load, part);
      expert_rows(load, expert, part).read(rows, buffers, [&](int index, const StoredRows& stored) {
        transcode_expert_rows(stored, columns, load.pool.layout, part, index, slot);
      });
    }
  }

  Gguf gguf_;
  ModelSpec model_;
  std::map<std::string, GgufMatrix> tensors_;                         // by their names in a checkpoint
  std::map<int, std::array<GgufRows, kExpertParts.size()>> experts_;  // by layer
  GgufNgrams ngrams_;
};

}  // namespace

std::unique_ptr<WeightSource> open_gguf(Gguf gguf) { return std::make_unique<GgufSource>(std::move(gguf)); }

std::unique_ptr<WeightSource> open_gguf_head(Gguf gguf, ModelSpec model) {
  return std::make_unique<GgufSource>(std::move(gguf), std::move(model));
}

}  // namespace volley
