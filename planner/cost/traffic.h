#pragma once

#include "model/model_spec.h"
#include "planner/hardware/hardware.h"

// The bytes that one token puts on the links between ranks.
namespace volley {

// Among the tensor ranks of a stage. Bytes are those of an all-reduce's vector: a rank of N sends 2 (N - 1) / N times
// as many. A gather, or the reduction to a row's owner, is half of an all-reduce.
struct GroupTraffic {
  double sums = 0;
  double bytes = 0;
};

// Of one layer, in a step of `rows` rows. The first includes the embedding, and the last what follows the layers but
// the logits.
GroupTraffic layer_traffic(const ModelSpec& model, int layer, int tp, int rows, bool drafts);
double logit_bytes(const ModelSpec& model);

// From all ranks of a stage to the next.
double hop_bytes(const ModelSpec& model, int tp, int rows);

// What a decode step of `rows` rows waits for in a layer, the logits included in the last, and in a hop.
double decode_sum_seconds(const ModelSpec& model, int layer, const Link& link, int tp, int rows);
double hop_seconds(const ModelSpec& model, int tp, const RankDevice& from, const RankDevice& to, int rows);

struct TokenTraffic {
  double group_bytes = 0;  // of all stages together
  double hop_bytes = 0;    // of each hop
};

// A step of one row gives a token, and so has logits. A prompt's rows have none.
TokenTraffic token_traffic(const ModelSpec& model, int tp, int pp, int rows, bool drafts);

}  // namespace volley
