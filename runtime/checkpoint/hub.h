#pragma once

#include <filesystem>
#include <string>

#include "base/progress.h"
#include "planner/model_spec.h"

namespace volley {

// The folder of a Hugging Face model ("owner/name", or "owner/name@revision") in the standard hub cache, after
// downloading whatever it lacks of the files that Volley reads. Of a GGUF repository it is a file, which
// "owner/name:Q4_K_M" chooses where there are several.
std::filesystem::path fetch_from_hub(const std::string& id, const Progress& progress);

// The model as open_checkpoint would describe it, from a complete copy in the cache or else from the config and the
// headers alone: no weights are downloaded.
ModelSpec describe_from_hub(const std::string& id, const Progress& progress);

// Its config.json in the cache, after downloading that file alone.
std::filesystem::path fetch_config_from_hub(const std::string& id, const Progress& progress);

// Whether `text` has the form of such an id.
bool is_hub_id(const std::string& text);

}  // namespace volley
