#pragma once

#include "base/progress.h"
#include "kernels/backend.h"
#include "model/model_spec.h"
#include "runtime/checkpoint/checkpoint_reader.h"
#include "runtime/checkpoint/load_targets.h"

namespace volley {

// Gives the model this MTP head, if any, and calls `find_tensors`. A model can run without its head, so a BadInput is
// not passed on: the head is removed again, and the message is kept as the model's draft_problem.
void add_draft_head(ModelSpec& model, const std::optional<DraftSpec>& head, const std::function<void()>& find_tensors);

// Fills the stage's matrices, vectors and expert slots or stores in the order of the files. It uses fewer than
// `threads` where they would exceed the staging budget. Only the calling thread reports progress.
void load_weights(const CheckpointReader& reader, const LoadTargets& targets, Backend& backend, int threads,
                  const Progress& progress);

// Fills what no checkpoint holds: the rotary frequencies, the slot tables and the expert counters.
void initialise_tables(const ModelSpec& model, const LoadTargets& targets, Backend& backend);

}  // namespace volley
