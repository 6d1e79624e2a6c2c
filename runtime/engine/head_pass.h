#pragma once

#include <functional>

#include "model/memory/stage_memory.h"
#include "parallel/communicator.h"

namespace volley {

// Called with the logits of the outputs from `first` on, in device memory, before the next ones overwrite them.
using LogitsObserver = std::function<void(int first, Rows<float> logits)>;

// What the last stage does outside its layers: logits and sampling, and the ways into and out of the MTP head's layer.
// Apart from join_inputs(), each starts from the last read of the residual.
class HeadPass {
 public:
  HeadPass(const StageMemory& memory, const Head& head, Operators& ops, Communicator& communicator, const Batch& batch);

  void choose_tokens(int outputs, const LogitsObserver& observe);

  // Gives the MTP head, for each token, the model's hidden state at the position before it.
  void hand_over(const DraftHead& draft);
  // stream = from_hidden * norm(stream) + from_embedding * norm(embedding). The second term is left as a block's
  // output.
  void join_inputs(const DraftHead& draft);
  // Also leaves the batch and the hidden states of the next pass.
  void guess_tokens(const DraftHead& draft);

 private:
  void sample(int first, Rows<float> logits);
  void sample_in_shares(int first, Rows<float> logits);
  void make_own_logits(Rows<const float> inputs, Rows<float> logits);
  void make_short_logits(const ShortHead& head, Rows<const float> inputs, Rows<float> logits);

  const StageMemory& memory_;
  const Head& head_;
  Operators& ops_;
  Communicator& communicator_;
  const Batch& batch_;
  Rows<float> x_;  // a block's input
};

}  // namespace volley
