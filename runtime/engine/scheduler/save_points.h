#pragma once

#include <map>
#include <span>

#include "runtime/engine/scheduler/prefix_cache.h"

namespace volley {

// By the number of tokens processed.
using SavePoints = std::map<int, Worth>;

// Where to save the recurrent state while reading a prompt that resumes at `match`. Each save ends a chunk early and
// takes a slot, so there are few. `boundaries` rise.
SavePoints choose_save_points(int prompt_length, std::span<const int> boundaries, const PrefixCache::Match& match);

// Where to save a prompt whose first `common` tokens another has too: a boundary just before serves more prompts.
int fork_point(int common, std::span<const int> boundaries);

}  // namespace volley
