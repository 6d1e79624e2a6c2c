#pragma once

#include <functional>

#include "kernels/operators.h"
#include "parallel/links.h"
#include "planner/stage_memory.h"

namespace volley {

// Is shown the logits of the outputs from `first` on, in device memory, before the next ones take their place.
using LogitsObserver = std::function<void(int first, Rows<float> logits)>;

// Queues one rank's part of one step: the same code for every device, grid and model family. On the last stage it
// ends by answering the first `outputs` requests of the head.
void forward(const StageMemory& memory, Operators& ops, Links& links, const Batch& batch, int outputs,
             const LogitsObserver& observe = {});

}  // namespace volley
