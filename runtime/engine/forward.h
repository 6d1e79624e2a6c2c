#pragma once

#include <span>

#include "model/memory/stage_memory.h"
#include "runtime/engine/head_pass.h"
#include "runtime/engine/trace.h"

namespace volley {

class ExpertCache;

struct ForwardStep {
  Batch batch;
  int outputs = 0;                // the head's requests that the last stage samples
  std::span<const Batch> halves;  // the same rows again, if they go through the layers as two: see upload_halves
  LogitsObserver observe;
};

// Queues one rank's part of one step: the same code for every device, grid and model family. `cache` is null if every
// expert is resident.
void forward(const StageMemory& memory, Backend& backend, TracedCommunicator& communicator, ExpertCache* cache,
             const ForwardStep& step);

enum class DraftPass : uint8_t {
  kFillCache,  // goes only as far as the head's keys and values
  kGuess,      // samples a token for each row, and leaves the batch and the hidden states of the next pass
};

// Queues a pass of the MTP head over the batch's tokens and the hidden states in DraftHead::hidden.
void forward_draft(const StageMemory& memory, Operators& ops, Communicator& communicator, const Batch& batch,
                   DraftPass kind);

}  // namespace volley
