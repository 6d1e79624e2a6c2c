#include "model/memory/rank_shapes.h"

#include <algorithm>
#include <string_view>

#include "base/bytes.h"
#include "base/error.h"

namespace volley {

RankShapes rank_shapes(const ModelSpec& model, int tp, int tp_rank) {
  const auto share = [&](int whole, std::string_view what) {
    if (whole % tp != 0) throw BadInput("{} {} do not divide among {} ranks", whole, what, tp);
    return whole / tp;
  };
  const auto has = [&](MixerKind kind) { return std::ranges::count(model.layers, kind, &LayerSpec::mixer) > 0; };

  RankShapes shapes;
  if (has(MixerKind::kAttention)) {
    const int kv_heads = model.attention.kv_heads;
    shapes.attention = model.attention;
    shapes.attention.heads = share(model.attention.heads, "attention heads");
    shapes.attention.kv_heads = tp % kv_heads == 0 ? 1 : share(kv_heads, "KV heads");
    shapes.first_kv_head = tp_rank * kv_heads / tp;
  }
  if (has(MixerKind::kDeltaNet)) {
    shapes.delta_net = model.delta_net;
    shapes.delta_net.key_heads = share(model.delta_net.key_heads, "DeltaNet key heads");
    shapes.delta_net.value_heads = share(model.delta_net.value_heads, "DeltaNet value heads");
  }
  shapes.moe = model.moe;
  shapes.moe.width = share(model.moe.width, "channels of an expert");
  shapes.moe.shared_width = share(model.moe.shared_width, "channels of the shared expert");
  shapes.feed_forward_width = share(model.feed_forward_width, "feed-forward channels");

  const int rows = ceil_div(model.vocabulary, tp);
  if (rows * (tp - 1) >= model.vocabulary) {
    throw BadInput("a vocabulary of {} leaves the last of {} ranks without a token", model.vocabulary, tp);
  }
  shapes.vocabulary = {tp_rank * rows, std::min(rows, model.vocabulary - tp_rank * rows)};
  return shapes;
}

ModelSpec shard_as_model(const ModelSpec& model, int tp) {
  const RankShapes shapes = rank_shapes(model, tp, 0);
  ModelSpec shard = model;
  shard.shard_of = tp;
  shard.delta_net = shapes.delta_net;
  shard.attention = shapes.attention;
  shard.moe = shapes.moe;
  shard.feed_forward_width = shapes.feed_forward_width;
  shard.vocabulary = shapes.vocabulary.count;
  if (shard.draft) shard.draft->vocabulary.common /= tp;
  if (model.moe.experts == 0) return shard;
  for (int index = 0; index < shard.draft_index() + (shard.draft ? 1 : 0); ++index) {
    LayerSpec& layer = shard.layer(index);
    layer.experts = expert_shard_layout(layer.experts, model.moe.hidden, model.moe.width, tp).format;
  }
  return shard;
}

}  // namespace volley
