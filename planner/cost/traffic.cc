#include "planner/cost/traffic.h"

#include "kernels/gemv_shape.h"
#include "kernels/ops/wire.h"
#include "model/memory/row_sharing.h"

namespace volley {
namespace {

double stream_bytes(const ModelSpec& model) { return sizeof(float) * static_cast<double>(model.residual.hidden); }
double residual_bytes(const ModelSpec& model) { return model.residual.streams * stream_bytes(model); }

// Where every rank holds every row, each sends a part of the residual if it divides evenly.
bool hops_in_parts(const ModelSpec& model, int tp, int rows) {
  return !shares_rows(tp, rows) && int64_t{rows} * model.residual.streams * model.residual.hidden % tp == 0;
}

}  // namespace

GroupTraffic layer_traffic(const ModelSpec& model, int layer, int tp, int rows, bool drafts) {
  if (tp == 1) return {};
  const bool shared = shares_rows(tp, rows);
  const double row =
      shared ? sizeof(Half) * static_cast<double>(wire_stride(model.residual.hidden)) : stream_bytes(model);
  GroupTraffic traffic;
  const auto add = [&](double sums, double bytes) { traffic = {traffic.sums + sums, traffic.bytes + sums * bytes}; };
  add(2, row);
  if (layer == 0) add(1, shared ? row : residual_bytes(model));
  if (shared && model.layers[layer].ngram_index >= 0) add(0.5, residual_bytes(model));
  if (drafts && layer + 1 == model.draft_index()) {
    add(1, stream_bytes(model));
    if (shared && model.residual.streams > 1) add(0.5, residual_bytes(model));
  }
  return traffic;
}

double logit_bytes(const ModelSpec& model) { return 0.5 * sizeof(float) * model.vocabulary; }

double hop_bytes(const ModelSpec& model, int tp, int rows) {
  return residual_bytes(model) * (shares_rows(tp, rows) || hops_in_parts(model, tp, rows) ? 1 : tp);
}

double decode_sum_seconds(const ModelSpec& model, int layer, const Link& link, int tp, int rows) {
  const GroupTraffic of_row = layer_traffic(model, layer, tp, rows, /*drafts=*/false);
  const double sums =
      (rows <= kFewRows ? short_sum_seconds : all_reduce_seconds)(link, tp, of_row.sums, of_row.bytes * rows);
  const double logits = logit_bytes(model) * rows / (shares_samples(tp, rows) ? tp : 1);
  return sums + (layer + 1 == std::ssize(model.layers) ? all_reduce_seconds(link, tp, 1, logits) : 0);
}

double hop_seconds(const ModelSpec& model, int tp, const RankDevice& from, const RankDevice& to, int rows) {
  // Between hosts the ranks of a stage share one wire.
  const double bytes = hop_bytes(model, tp, rows) * rows / (from.host == to.host ? tp : 1);
  // The step's description travels the same way, and the tokens back.
  return transfer_seconds(stage_link(from, to), 2, bytes);
}

TokenTraffic token_traffic(const ModelSpec& model, int tp, int pp, int rows, bool drafts) {
  TokenTraffic traffic{.hop_bytes = pp > 1 ? hop_bytes(model, tp, rows) : 0};
  if (tp == 1) return traffic;
  for (int layer = 0; layer < model.draft_index(); ++layer)
    traffic.group_bytes += layer_traffic(model, layer, tp, rows, drafts).bytes;
  if (rows == 1) traffic.group_bytes += logit_bytes(model);
  if (hops_in_parts(model, tp, rows)) traffic.group_bytes += (pp - 1) * 0.5 * residual_bytes(model);
  return traffic;
}

}  // namespace volley
