#pragma once

#include <vector>

#include "runtime/checkpoint/synth/recipe.h"

namespace volley::synth {

// What lies beside safetensors files: the tokenizer, the chat template, the generation config, and last the config.
std::vector<File> json_documents(const Recipe& recipe);

}  // namespace volley::synth
