#include "kernels/scratch/delta_net.h"

#include "tests/kernels/conformance.h"
#include "tests/kernels/sequences.h"

namespace volley {
namespace {

struct DeltaNetCase {
  DeltaNetShape shape;
  Schedule schedule = varied_schedule();
  int spare_history = 0;
  float gate_deviation = 1;
  bool skewed = false;
  bool replayed = false;
};

DeltaNet on_side(const Twin::Side& on, const DeltaNet& op) {
  const DeltaNetParameters& parameters = op.parameters;
  return {op.shape,
          {on(parameters.conv), on(parameters.a_log), on(parameters.dt_bias), on(parameters.norm)},
          {on(op.state.matrices), on(op.state.conv), on(op.state.gates)},
          on(op.qkv),
          on(op.z),
          on(op.a),
          on(op.b),
          on(op.out)};
}

std::vector<TwinOutput> delta_net_outputs(const Twin& twin, const DeltaNet& op) {
  const DeltaNetShape& shape = op.shape;
  // Token by token all is FP32, but the decays of a few dozen tokens multiply, and their errors add. In chunks, a GPU
  // rounds the seven operands of its MMAs, and a head with an open gate has twice the error of the row's mean.
  const double noise = 4 * kSingleNoise + twin.noise(op.qkv.rows < kDeltaChunkTokens ? 0 : 7 * 4);
  return {{"out", {noise}, {{"row"}, {"head", shape.value_heads}, {"dim", shape.value_dim}}},
          {"matrices",
           {noise, 1e-3},
           {{"slot"}, {"head", shape.value_heads}, {"key", shape.key_dim}, {"value", shape.value_dim}}},
          {"history", {}, {{"slot"}, {"entry", op.state.conv.length}, {"channel", shape.channels()}}}};
}

void check_delta_net(Twin& twin, DeltaNetCase test) {
  DeltaNetShape& shape = test.shape;
  shape.epsilon = 1e-4F;  // near the mean square that it is added to
  twin.start_case(test.skewed);
  if (test.replayed) twin.replay_first_run();
  Sequences sequences(twin, test.schedule);
  const int length = shape.taps + test.spare_history;
  DeltaNet op{
      shape,
      {twin.parameter("conv", shape.channels() * shape.taps, 0, 0.6F),
       twin.parameter("a_log", shape.value_heads, -2, 1.3F), twin.parameter("dt_bias", shape.value_heads, 0, 0.5F),
       twin.parameter("norm", shape.value_dim, 1, 0.3F)},
      {twin.table<float>("matrices", sequences.slots() * shape.value_heads, shape.key_dim * shape.value_dim).data,
       twin.history("history", sequences.slots(), length, shape.channels()),
       test.spare_history > 0 ? twin.history("gates", sequences.slots(), test.spare_history + 1, 2 * shape.value_heads)
                              : History{}}};
  while (sequences.advance()) {
    const Batch batch = sequences.batch();
    op.qkv = twin.input("qkv", batch.size(), shape.channels());
    op.z = twin.input("z", batch.size(), shape.value_width(), test.gate_deviation);
    op.a = twin.input("a", batch.size(), shape.value_heads, test.gate_deviation);
    op.b = twin.input("b", batch.size(), shape.value_heads, test.gate_deviation);
    op.out = twin.output("out", batch.size(), shape.value_width());
    const std::string what =
        text("delta_net, {} key heads of {}, {} value heads of {}, {} taps, history {}; {}", shape.key_heads,
             shape.key_dim, shape.value_heads, shape.value_dim, shape.taps, length, sequences.describe_step());
    expect_agreement(twin, what, delta_net_scratch_bytes(shape, sequences.limits()), delta_net_outputs(twin, op),
                     [=](const Twin::Side& on) { on->delta_net(on(batch), on_side(on, op)); });
    if (sequences.kept().empty()) continue;
    const std::span<Segment> kept = twin.array("kept", sequences.kept());
    const TwinOutput matrices{"matrices", {4 * kSingleNoise, 1e-3}, delta_net_outputs(twin, op)[1].axes};
    expect_agreement(twin, "the replay after " + what, 0, {matrices}, [=](const Twin::Side& on) {
      const DeltaNet there = on_side(on, op);
      on->replay_delta_net({there.shape, std::array{DeltaNetLayer{there.parameters, there.state}}, on(kept)});
    });
  }
}

TEST_P(Conformance, DeltaNet) {
  check_delta_net(twin(), {{4, 12, 32, 32, 4}});
  check_delta_net(twin(), {{1, 2, 128, 128, 4, GateActivation::kSilu}});
  check_delta_net(twin(), {.shape = {2, 2, 64, 16, 4}, .spare_history = 5});
}

TEST_P(Conformance, DeltaNetAwkwardShapes) {
  check_delta_net(twin(), {{3, 3, 8, 40, 2}});
  check_delta_net(twin(), {{1, 5, 100, 24, 5, GateActivation::kSilu}});
  check_delta_net(twin(), {{2, 4, 7, 33, 1}});
  check_delta_net(twin(), {{1, 2, 256, 256, 4}, short_schedule()});
}

// Windows alone, together, and beside enough other rows for each form of the operator.
TEST_P(Conformance, DeltaNetTentativeRows) {
  const auto window = [](int sequence, int rows, int kept) { return Stretch{sequence, rows, false, kept}; };
  const Schedule schedule{{{window(0, 3, 2)},
                           {window(0, 5, 1)},
                           {window(0, 5, 5), {1, 3}},
                           {window(1, 2, 0), window(0, 5, 3)},
                           {window(0, 5, 4), window(1, 5, 2), {2, 1}},
                           {window(1, 4, 3), {2, 37}, window(0, 5, 2)},
                           {{0, 1}, {1, 1}}}};
  for (const DeltaNetShape& shape : {DeltaNetShape{4, 12, 128, 128, 4}, {2, 4, 7, 33, 1}, {1, 2, 256, 40, 5}}) {
    check_delta_net(twin(), {.shape = shape, .schedule = schedule, .spare_history = 4});
  }
}

TEST_P(Conformance, DeltaNetOfManySequences) {
  check_delta_net(twin(), {.shape = {2, 4, 128, 128, 4}, .schedule = crowded_schedule()});
}

TEST_P(Conformance, DeltaNetLongestWindows) {
  const auto window = [](int sequence, int kept) { return Stretch{sequence, 16, false, kept}; };
  const Schedule schedule{
      {{window(0, 1)}, {window(0, 16)}, {window(0, 9), {1, 3}}, {{1, 70}, window(0, 12)}, {{0, 1}, {1, 1}}}};
  check_delta_net(twin(), {.shape = {4, 12, 128, 128, 4}, .schedule = schedule, .spare_history = 15});
}

// More layers than one launch takes on a GPU, each with parameters and state of its own.
TEST_P(Conformance, DeltaNetReplayOfManyLayers) {
  constexpr int kLayers = 41;
  constexpr int kSlots = 3;
  constexpr DeltaNetShape kShape{1, 3, 16, 40, 4};
  twin().start_case();
  std::vector<DeltaNet> layers;
  std::vector<TwinOutput> outputs;
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto history = [&](const char* name, int length, int width) {
      return History{twin().input(text("{} {}", name, layer), kSlots * length, width).data, length, width};
    };
    outputs.push_back({text("matrices {}", layer), {4 * kSingleNoise, 1e-3}});
    layers.push_back({kShape,
                      {twin().parameter(text("conv {}", layer), kShape.channels() * kShape.taps, 0, 0.6F),
                       twin().parameter(text("a_log {}", layer), kShape.value_heads, -2, 1.3F),
                       twin().parameter(text("dt_bias {}", layer), kShape.value_heads, 0, 0.5F),
                       twin().parameter(text("norm {}", layer), kShape.value_dim, 1, 0.3F)},
                      {twin().input(outputs.back().name, kSlots, kShape.state_size()).data,
                       history("history", 8, kShape.channels()), history("gates", 5, 2 * kShape.value_heads)}});
  }
  const std::span<Segment> kept = twin().array("kept", std::vector<Segment>{{0, 5, 70, 2}, {0, 2, 0, 0}});
  expect_agreement(twin(), "a replay of many layers", 0, outputs, [=](const Twin::Side& on) {
    std::vector<DeltaNetLayer> own;
    for (const DeltaNet& layer : layers) {
      const DeltaNet there = on_side(on, layer);
      own.push_back({there.parameters, there.state});
    }
    on->replay_delta_net({kShape, own, on(kept)});
  });
}

TEST_P(Conformance, KeepHistory) {
  for (const int length : {1, 6}) {
    twin().start_case(length > 1);
    Sequences sequences(twin(), varied_schedule());
    const History history = twin().history("history", sequences.slots(), length, 300);
    while (sequences.advance()) {
      const Batch batch = sequences.batch();
      const Rows<float> values = twin().input("values", batch.size(), history.width);
      expect_agreement(twin(), text("keep_history of {}; {}", length, sequences.describe_step()), 0, {},
                       [=](const Twin::Side& on) { on->keep_history(on(batch), on(values), on(history)); });
    }
  }
}

TEST_P(Conformance, DeltaNetOddStrides) { check_delta_net(twin(), {.shape = {2, 6, 32, 32, 4}, .skewed = true}); }

TEST_P(Conformance, DeltaNetSaturatedGates) {
  check_delta_net(twin(), {.shape = {2, 12, 32, 32, 4}, .gate_deviation = 70});
}

TEST_P(Conformance, DeltaNetRealShapes) {
  check_delta_net(twin(), {{16, 48, 128, 128, 4}, short_schedule()});
  check_delta_net(twin(), {{4, 12, 128, 128, 4}, {{{{0, 70}}, {{0, 1}}, {{1, 1}, {0, 8}}}}});
  check_delta_net(twin(), {{16, 16, 128, 128, 4, GateActivation::kSilu}, short_schedule()});
}

TEST_P(Conformance, DeltaNetReplaysOnNewBatches) {
  check_delta_net(twin(), {.shape = {2, 6, 32, 32, 4}, .schedule = replay_schedule(), .replayed = true});
}

}  // namespace
}  // namespace volley
