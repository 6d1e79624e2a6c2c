#include "tests/kernels/conformance.h"

namespace volley {
namespace {

PatchHeads on_side(const Twin::Side& on, const PatchHeads& heads) {
  return {heads.grid, heads.heads, heads.dim, on(heads.queries), on(heads.keys), on(heads.values)};
}

struct HeadsCase {
  PatchGrid grid;
  int heads;
  int dim;
  Range patches;
};

// On both sides of a tile of keys and of a block's queries, with the real width and the widest.
constexpr std::array kHeadsCases{HeadsCase{{2, 2, 2}, 1, 8, {0, 4}},      HeadsCase{{8, 8, 2}, 2, 16, {4, 60}},
                                 HeadsCase{{10, 14, 2}, 3, 72, {8, 132}}, HeadsCase{{6, 45, 3}, 2, 128, {9, 128}},
                                 HeadsCase{{18, 4, 2}, 2, 88, {0, 72}},   HeadsCase{{18, 22, 2}, 1, 72, {100, 200}}};

PatchHeads make_heads(Twin& twin, const HeadsCase& test) {
  const auto vectors = [&](const char* name) {
    const Rows<Half> all = twin.table<Half>(name, test.heads * test.grid.patches(), test.dim);
    twin.randomize(all.flat());
    return all.data;
  };
  return {test.grid, test.heads, test.dim, vectors("queries"), vectors("keys"), vectors("values")};
}

TEST_P(Conformance, PreparesPatches) {
  for (const bool skewed : {false, true}) {
    twin().start_case(skewed);
    const Rows<std::byte> pixels = twin().table<std::byte>("pixels", 20, 3 * 256);
    for (std::byte& level : pixels.flat()) level = static_cast<std::byte>(twin().random_below(256));
    const PatchInputs op{.grid = {4, 6, 2},
                         .first_patch = 4,
                         .pixels = {reinterpret_cast<uint8_t*>(pixels.data), pixels.rows, pixels.cols, pixels.stride},
                         .mean = {0.4F, 0.5F, 0.6F},
                         .deviation = {0.2F, 0.3F, 0.5F},
                         .table = twin().input("table", 25, 300),
                         .side = 5,
                         .values = twin().output("values", 20, 2 * pixels.cols),
                         .positions = twin().output("positions", 20, 300)};
    expect_agreement(twin(), "patches", 0, {{"values", {kSingleNoise}}, {"positions", {kSingleNoise}}},
                     [&](const Twin::Side& on) {
                       PatchInputs own = op;
                       own.pixels = on(op.pixels);
                       own.table = on(op.table);
                       own.values = on(op.values);
                       own.positions = on(op.positions);
                       on->prepare_patches(own);
                     });
  }
}

TEST_P(Conformance, AppliesLayerNorm) {
  for (const int width : {24, 1152}) {
    for (const auto& [adds, normalises] : {std::pair(true, true), std::pair(true, false), std::pair(false, true)}) {
      twin().start_case(/*skewed=*/width == 24);
      const LayerNorm op{twin().input("residual", 5, width),
                         adds ? twin().input("update", 5, width) : Rows<float>(),
                         twin().parameter("update bias", width, 2, 0.3F),
                         twin().parameter("weight", width, 1, 0.3F),
                         twin().parameter("bias", width, 0, 0.3F),
                         0.05F,
                         normalises ? twin().output("out", 5, width) : Rows<float>()};
      std::vector<TwinOutput> outputs{{"residual", {kSingleNoise}}};
      if (normalises) outputs.push_back({"out", {kSingleNoise}});
      expect_agreement(twin(), text("width {}", width), 0, outputs, [&](const Twin::Side& on) {
        on->layer_norm(
            {on(op.residual), on(op.update), on(op.update_bias), on(op.weight), on(op.bias), op.epsilon, on(op.out)});
      });
    }
  }
}

TEST_P(Conformance, AddsBiases) {
  for (const Activation activation : {Activation::kNone, Activation::kGeluTanh, Activation::kGeluErf}) {
    twin().start_case(/*skewed=*/true);
    const Rows<float> x = twin().input("x", 3, 538, 3);
    x[0][0] = -1000;
    const std::span<const float> bias = twin().parameter("bias", x.cols, 0, 1);
    expect_agreement(twin(), text("activation {}", static_cast<int>(activation)), 0, {{"x", {kSingleNoise}}},
                     [&](const Twin::Side& on) { on->add_bias(on(x), on(bias), activation); });
  }
}

TEST_P(Conformance, StoresPatchHeads) {
  for (const HeadsCase& test : kHeadsCases) {
    twin().start_case(/*skewed=*/test.heads == 2);
    const PatchHeads heads = make_heads(twin(), test);
    const Rows<const float> qkv = twin().input("qkv", test.patches.count, 3 * test.heads * test.dim);
    const std::span<const float> bias = twin().parameter("bias", qkv.cols, 0, 1);
    // A value that differs in its last bits may round to the next half.
    const Tolerance rounding{.noise = kSingleNoise, .rounding = 0x1p-10};
    expect_agreement(twin(), text("heads of {}", test.dim), 0, {{"queries", rounding}, {"keys", rounding}},
                     [&](const Twin::Side& on) {
                       on->store_patch_heads({on_side(on, heads), test.patches.first, on(qkv), on(bias), 100});
                     });
  }
}

TEST_P(Conformance, AttendsToPatches) {
  for (const HeadsCase& test : kHeadsCases) {
    twin().start_case(/*skewed=*/test.heads == 2);
    const PatchHeads heads = make_heads(twin(), test);
    const Rows<float> out = twin().output("out", test.patches.count, test.heads * test.dim);
    expect_agreement(twin(), text("heads of {}", test.dim), 0, {{"out", {twin().noise(4)}}}, [&](const Twin::Side& on) {
      on->attend_patches({on_side(on, heads), test.patches.first, on(out)});
    });
  }
}

}  // namespace
}  // namespace volley
