#pragma once

#include "kernels/operators.h"
#include "parallel/links.h"
#include "planner/stage_memory.h"

namespace volley {

// Queues one rank's part of one step: the same code for every device, grid and model family. On the last stage it
// ends by answering the first `outputs` requests of the head.
void forward(const StageMemory& memory, Operators& ops, Links& links, const Batch& batch, int outputs);

}  // namespace volley
