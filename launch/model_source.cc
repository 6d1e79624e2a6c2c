#include "launch/model_source.h"

#include <filesystem>

#include "base/error.h"
#include "launch/built_in.h"
#include "launch/console.h"
#include "runtime/checkpoint/hub.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

fs::file_type type_of(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type();
}

std::string download(const std::string& id) {
  ProgressDisplay progress;
  try {
    return fetch_from_hub(id, progress.callback());
  } catch (const BadInput& error) {
    throw BadInput("--model {}: there is no such folder, and as a Hugging Face id: {}", id, error.what());
  } catch (const Failure& error) {
    throw Failure("--model {}: there is no such folder, and as a Hugging Face id: {}", id, error.what());
  }
}

ModelSpec synthetic_shape(const Options& options) {
  fs::path config = options.model;
  if (type_of(config) == fs::file_type::directory) config /= "config.json";
  ModelSpec model = config.empty() ? parse_model_spec(kBuiltInShape, "the built-in shape") : read_model_spec(config);
  if (options.bench.experts) set_expert_format(model, *options.bench.experts);
  return model;
}

}  // namespace

std::string locate_model(const Options& options) {
  const std::string& model = options.model;
  const fs::file_type type = type_of(model);
  if (model.empty() || type == fs::file_type::directory) return model;
  if (type == fs::file_type::regular) {
    if (options.bench.synthetic) return model;
    throw BadInput("--model {} is a file; give the folder that holds config.json and the safetensors files", model);
  }
  // "models/nmae" has the form of an id too, but where there is a folder "models" it is far more likely a slip.
  const bool beside_a_folder = type_of(fs::path(model).parent_path()) == fs::file_type::directory;
  if (!is_hub_id(model)) throw BadInput("--model {}: there is no such folder", model);
  if (beside_a_folder && model.find('@') == std::string::npos) {
    throw BadInput("--model {}: there is no such folder. For the Hugging Face model, write {}@main", model, model);
  }
  return download(model);
}

std::unique_ptr<WeightSource> open_weights(const Options& options) {
  if (options.bench.synthetic) return generated_weights(synthetic_shape(options), /*seed=*/0);
  return open_checkpoint(options.model);
}

}  // namespace volley
