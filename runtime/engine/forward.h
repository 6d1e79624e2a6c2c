#pragma once

#include <functional>

#include "kernels/operators.h"
#include "model/memory/stage_memory.h"
#include "parallel/communicator.h"

namespace volley {

class ExpertCache;

// Called with the logits of the outputs from `first` on, in device memory, before the next ones overwrite them.
using LogitsObserver = std::function<void(int first, Rows<float> logits)>;

// Queues one rank's part of one step: the same code for every device, grid and model family. On the last stage it
// ends by sampling the first `outputs` requests of the head. `cache` is null if every expert is resident.
void forward(const StageMemory& memory, Operators& ops, Communicator& communicator, ExpertCache* cache,
             const Batch& batch, int outputs, const LogitsObserver& observe = {});

enum class DraftPass : uint8_t {
  kFillCache,  // goes only as far as the head's keys and values
  kGuess,      // samples a token for each row, and leaves the batch and the hidden states of the next pass
};

// Queues a pass of the MTP head over the batch's tokens and the hidden states in DraftHead::hidden.
void forward_draft(const StageMemory& memory, Operators& ops, Communicator& communicator, const Batch& batch,
                   DraftPass pass);

}  // namespace volley
