#include "runtime/checkpoint/needed_tensors.h"

namespace volley {

StageMemory describe_tensors(const ModelSpec& model) {
  const StageShard everything{.layers = {0, static_cast<int>(model.layers.size())},
                              .limits = {.rows = 1, .sequences = 1, .context = 1},
                              .state_slots = 1,
                              .kv_pages = 1,
                              .drafts = 1};
  Arena counting;
  return lay_out_stage(model, everything, counting);
}

}  // namespace volley
