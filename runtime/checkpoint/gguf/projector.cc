#include "runtime/checkpoint/gguf/projector.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "base/error.h"
#include "model/config/rope_config.h"
#include "model/config/tower_config.h"
#include "model/family.h"
#include "runtime/checkpoint/gguf/matrix.h"
#include "runtime/checkpoint/input_file.h"
#include "runtime/checkpoint/needed_tensors.h"
#include "runtime/checkpoint/stage_loader.h"

namespace volley {
namespace {

// By their names in a checkpoint. The patch embedding has a part for each frame, and the others only one.
using TowerTensors = std::map<std::string, std::vector<GgufRows>>;

constexpr std::string_view kPatchEmbedding = "v.patch_embd.weight";

std::string name_in_gguf(std::string name) {
  constexpr auto kRenamed = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"patch_embed.proj", "v.patch_embd"},
      {"pos_embed", "v.position_embd"},
      {"blocks", "v.blk"},
      {"norm1", "ln1"},
      {"norm2", "ln2"},
      {"attn.qkv", "attn_qkv"},
      {"attn.proj", "attn_out"},
      {"mlp.linear_fc1", "ffn_up"},
      {"mlp.linear_fc2", "ffn_down"},
      {"merger.norm", "v.post_ln"},
      {"merger.linear_fc1", "mm.0"},
      {"merger.linear_fc2", "mm.2"},
  });
  for (const auto& [from, to] : kRenamed) {
    if (const size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
  }
  return name;
}

void read_channels(const GgufMetadata& keys, std::string_view key, double low,
                   std::array<float, kImageChannels>& channels) {
  const std::vector<double> values = keys.numbers(key);
  if (values.size() != channels.size() || std::ranges::min(values) < low)
    keys.refuse(key, "must be three valid numbers");
  std::ranges::copy(values, channels.begin());
}

TowerSpec read_tower(const Gguf& file, const ModelSpec& model) {
  const GgufMetadata& keys = file.metadata();
  if (!family_named(model.family).traits.text_only_type) throw BadInput("a {} model has no vision tower", model.family);
  const std::string kind =
      keys.text("clip.projector_type").value_or(keys.text("clip.vision.projector_type").value_or(""));
  if (kind != "qwen3vl_merger") keys.refuse("clip.projector_type", "must be qwen3vl_merger, but is '" + kind + "'");
  if (!keys.flag("clip.use_gelu").value_or(false)) keys.refuse("clip.use_gelu", "must be true");
  if (std::ranges::count(keys.integers("clip.vision.is_deepstack_layers"), 1) > 0) {
    keys.refuse("clip.vision.is_deepstack_layers", "names layers, and Volley runs no deepstack");
  }
  const auto size = [&](const std::string& name, int64_t fallback = 0) {
    const int64_t value = keys.integer("clip.vision." + name).value_or(fallback);
    if (value < 1 || value > INT32_MAX) keys.refuse("clip.vision." + name, "is missing or out of range");
    return static_cast<int>(value);
  };
  if (size("projection_dim") != model.residual.hidden) {
    throw BadInput("{} is for a model of width {}, and this one has {}", keys.file(), size("projection_dim"),
                   model.residual.hidden);
  }
  TowerSpec tower;
  tower.blocks = size("block_count");
  tower.hidden = size("embedding_length");
  tower.heads = size("attention.head_count");
  tower.feed_forward_width = size("feed_forward_length");
  tower.patch = size("patch_size");
  tower.merge = size("spatial_merge_size", tower.merge);
  tower.table_side = size("image_size") / tower.patch;
  tower.epsilon = static_cast<float>(keys.number("clip.vision.attention.layer_norm_epsilon").value_or(tower.epsilon));
  tower.least_pixels = size("image_min_pixels", tower.least_pixels);
  tower.most_pixels = size("image_max_pixels", tower.most_pixels);
  read_channels(keys, "clip.vision.image_mean", -1000, tower.mean);
  read_channels(keys, "clip.vision.image_std", 1e-6, tower.deviation);
  check_tower(tower);
  return tower;
}

TowerTensors find_tensors(const Gguf& file, const ModelSpec& model, const TowerSpec& tower) {
  const auto rows_of = [&](const std::string& name, const std::vector<int64_t>& shape, int cols) {
    const GgufTensor& stored = file.at(name);
    stored.require_shape(shape);
    return GgufRows{&stored, stored_type(stored), cols};
  };
  TowerTensors tensors;
  for (const TensorSpec& tensor : tower_tensors(model, tower)) {
    const std::string name = name_in_gguf(tensor.name.substr(tower.prefix.size()));
    if (name != kPatchEmbedding) {
      tensors[tensor.name] = {rows_of(name, tensor.shape, tensor.columns.count)};
      continue;
    }
    const std::vector<int64_t> shape{tower.hidden, kImageChannels, tower.patch, tower.patch};
    tensors[tensor.name] = {rows_of(name, shape, tower.patch_bytes()),
                            rows_of(name + ".1", shape, tower.patch_bytes())};
  }
  return tensors;
}

// Without a file if it cannot be used.
struct Projector {
  Projector(const FileSet& files, const std::string& name, ModelSpec text) : model(std::move(text)) {
    model.tower.reset();
    try {
      const TowerSpec tower = read_tower(file.emplace(files, name), model);
      tensors = find_tensors(*file, model, tower);
      model.tower = tower;
      model.tower_problem.clear();
    } catch (const BadInput& error) {
      file.reset();
      model.tower_problem = error.what();
    }
  }

  ModelSpec model;
  std::optional<Gguf> file;
  TowerTensors tensors;
};

class ModelAndProjector final : public WeightSource, private CheckpointReader {
 public:
  ModelAndProjector(std::unique_ptr<WeightSource> text, const std::string& path)
      : text_(std::move(text)), projector_(Folder({}), path, text_->model()) {}

  const ModelSpec& model() const override { return projector_.model; }
  void stretch_context(const Yarn& yarn) override {
    apply_yarn(yarn, projector_.model);
    text_->stretch_context(yarn);
  }

  void load(const LoadTargets& targets, Backend& backend, int threads, const Progress& progress) const override {
    const auto in_tower = [&](const auto& load) { return projector_.tensors.contains(load.tensor.name); };
    StageMemory of_tower;
    StageMemory of_text = targets.stage;
    std::ranges::copy_if(of_text.matrices, std::back_inserter(of_tower.matrices), in_tower);
    std::ranges::copy_if(of_text.vectors, std::back_inserter(of_tower.vectors), in_tower);
    std::erase_if(of_text.matrices, in_tower);
    std::erase_if(of_text.vectors, in_tower);
    LoadTargets text_targets(of_text);
    text_targets.experts = targets.experts;
    text_->load(text_targets, backend, threads, progress);
    if (!projector_.file || !targets.stage.tower) return;
    load_weights(*this, LoadTargets(of_tower), backend, threads, progress);
    check_files_unchanged(projector_.file->stamps());
  }

  std::unique_ptr<NgramTable> ngram_table(int layer) const override { return text_->ngram_table(layer); }

  std::vector<FileStamp> files() const override {
    std::vector<FileStamp> stamps = text_->files();
    if (projector_.file) std::ranges::move(projector_.file->stamps(), std::back_inserter(stamps));
    return stamps;
  }

 private:
  Extent locate_rows(const TensorSpec& tensor, Range rows) const override {
    return projector_.tensors.at(tensor.name).front().locate(rows);
  }

  // A row of the patch embedding takes each channel from one frame after the other.
  void read_rows(const TensorSpec& tensor, Range rows, ReadBuffers& buffers, const RowSink& sink) const override {
    const std::vector<GgufRows>& parts = projector_.tensors.at(tensor.name);
    const size_t cols = parts.front().cols;
    const size_t run = parts.size() > 1 ? cols / kImageChannels : cols;
    const size_t width = cols * parts.size();
    std::vector<float> values(rows.count * width);
    buffers.row.resize(cols);
    for (size_t part = 0; part < parts.size(); ++part) {
      parts[part].read(rows, buffers, [&](int index, const StoredRows& stored) {
        for (int row = 0; row < stored.rows.count; ++row) {
          decode_stored_row(stored, row, buffers.row);
          for (size_t first = 0; first < cols; first += run) {
            std::copy_n(&buffers.row[first], run, &values[(index + row) * width + first * parts.size() + part * run]);
          }
        }
      });
    }
    try {
      for (int row = 0; row < rows.count; ++row) sink(row, std::span(values).subspan(row * width, width));
    } catch (const BadInput& error) {
      throw BadInput("{}: {}", parts.front().tensor->where(), error.what());
    }
  }

  Extent locate_expert(const ExpertLoad& /*load*/, int /*expert*/) const override {
    throw Failure("a tower has no experts");
  }
  void read_expert(const ExpertLoad& load, int expert, ReadBuffers& /*buffers*/,
                   std::span<std::byte> /*slot*/) const override {
    locate_expert(load, expert);
  }

  std::unique_ptr<WeightSource> text_;
  Projector projector_;
};

}  // namespace

ModelSpec with_tower_of(const FileSet& files, const std::string& name, ModelSpec model) {
  return Projector(files, name, std::move(model)).model;
}

std::unique_ptr<WeightSource> with_projector(std::unique_ptr<WeightSource> model, const std::string& projector) {
  return std::make_unique<ModelAndProjector>(std::move(model), projector);
}

}  // namespace volley
