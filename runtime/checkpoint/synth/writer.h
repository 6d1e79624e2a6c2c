#pragma once

#include <filesystem>
#include <vector>

#include "base/progress.h"
#include "runtime/checkpoint/synth/recipe.h"

namespace volley::synth {

// Writes the files into `folder`, which is made if need be. They take their names, in order, only when all are whole,
// and never one that is taken. After an error nothing is left of them. DoesNotFit, at once, if the disk lacks the room.
void write_files(const std::vector<File>& files, const std::filesystem::path& folder, int threads,
                 const Progress& progress);

}  // namespace volley::synth
