#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/error.h"
#include "tests/kernels/awq_m1/layer.h"

namespace volley {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr LayerShape kShape{64, 64, 32, 4, 2};

std::map<std::string, Array*> arguments(AwqM1& op) {
  return {{"input", &op.input},
          {"w13.codes", &op.w13.codes},
          {"w13.metadata", &op.w13.metadata},
          {"w2.codes", &op.w2.codes},
          {"w2.metadata", &op.w2.metadata},
          {"expert_ids", &op.expert_ids},
          {"route_weights", &op.route_weights},
          {"slot_table", &op.slot_table},
          {"intermediate", &op.intermediate},
          {"output", &op.output}};
}

void* shifted(void* data, int64_t bytes) { return static_cast<std::byte*>(data) + bytes; }

// Spoils one argument of a sound call at a time.
class Spoiler {
 public:
  explicit Spoiler(Backend& backend, int metadata_bytes = 3)
      : backend_(&backend), layer_(backend, {kShape.hidden, kShape.width, 32, kShape.top_k, 2, metadata_bytes}) {
    layer_.use_slot_table({0, 1});
    layer_.send({std::vector<double>(kShape.hidden), std::vector(kShape.top_k, -1), std::vector(kShape.top_k, 1.0F)});
  }

  std::map<std::string, Array*> sound() { return arguments(layer_.op()); }

  // A refusal names the argument, and writes nothing.
  void expect_refusal(const std::string& name, const std::string& reason, const std::function<void(Array&)>& spoil) {
    AwqM1 op = layer_.op();
    spoil(*arguments(op).at(name));
    EXPECT_THAT([&] { backend_->awq_m1(op); },
                testing::ThrowsMessage<BadInput>(AllOf(HasSubstr(name + " needs"), HasSubstr(reason))));
    const contract::Result left = layer_.receive();
    const auto untouched = [](double value) { return std::isnan(value); };
    EXPECT_TRUE(std::ranges::all_of(left.intermediate, untouched) && std::ranges::all_of(left.output, untouched));
  }

  void expect_refusal_of_each(const std::string& reason, const std::function<void(Array&)>& spoil) {
    for (const auto& [name, array] : sound()) expect_refusal(name, reason, spoil);
  }

 private:
  Backend* backend_;
  M1Layer layer_;
};

TEST_P(AwqM1Test, RefusesAWrongType) {
  Spoiler spoiler(backend());
  spoiler.expect_refusal_of_each("type", [](Array& array) {
    array.type = array.type == ElementType::kF32 ? ElementType::kF16 : ElementType::kF32;
  });
}

TEST_P(AwqM1Test, RefusesMixedMetadataLayouts) {
  for (const int bytes : {3, 4}) {
    Spoiler other(backend(), 7 - bytes);
    Spoiler(backend(), bytes).expect_refusal("w2.metadata", "type", [&](Array& array) {
      array = *other.sound().at("w2.metadata");
    });
  }
}

TEST_P(AwqM1Test, RefusesAWrongShape) {
  Spoiler spoiler(backend());
  spoiler.expect_refusal_of_each("shape", [](Array& array) { array.shape.push_back(1); });
  spoiler.expect_refusal_of_each("shape", [](Array& array) { array.shape.clear(); });
  spoiler.expect_refusal_of_each("shape", [](Array& array) { array.shape.back() = 0; });
  spoiler.expect_refusal_of_each("shape", [](Array& array) { array.shape.back() += int64_t{1} << 32; });
  spoiler.expect_refusal("input", "[2, 64]", [](Array& array) { array.shape[0] = 2; });
  spoiler.expect_refusal("input", "steps of 32", [](Array& array) { array.shape[1] = 48; });
  spoiler.expect_refusal("intermediate", "[3, 64]", [](Array& array) { array.shape[0] = 3; });
  spoiler.expect_refusal("expert_ids", "1 to 16", [](Array& array) { array.shape[1] = 17; });
  spoiler.expect_refusal("route_weights", "[1, 3]", [](Array& array) { array.shape[1] = 3; });
  spoiler.expect_refusal("w2.codes", "[1, 64, 8]", [](Array& array) { array.shape[0] = 1; });
  spoiler.expect_refusal("w13.metadata", "1 to 2", [](Array& array) { array.shape[1] = 4; });
}

TEST_P(AwqM1Test, RefusesAnotherDevice) {
  Spoiler spoiler(backend());
  spoiler.expect_refusal_of_each("GPU 1", [](Array& array) { array.device = 1; });
  spoiler.expect_refusal_of_each("the host", [](Array& array) { array.device = array.device == 0 ? kHostDevice : 0; });
}

TEST_P(AwqM1Test, RefusesGapsWithinAnArrayOrASlot) {
  Spoiler spoiler(backend());
  spoiler.expect_refusal_of_each("stride", [](Array& array) { array.strides.back() = 2; });
  spoiler.expect_refusal_of_each("strides", [](Array& array) { array.strides.pop_back(); });
  spoiler.expect_refusal("intermediate", "stride 64", [](Array& array) { array.strides[0] = 128; });
  for (const char* name : {"w13.codes", "w13.metadata", "w2.codes", "w2.metadata"}) {
    spoiler.expect_refusal(name, "stride", [](Array& array) { array.strides[1] *= 2; });
    spoiler.expect_refusal(name, "slot stride", [](Array& array) { array.strides[0] /= 2; });
    spoiler.expect_refusal(name, "slot stride", [](Array& array) { array.strides[0] += 2; });
  }
}

TEST_P(AwqM1Test, RefusesMisalignedOrNullMemory) {
  Spoiler spoiler(backend());
  spoiler.expect_refusal_of_each("aligned", [](Array& array) { array.data = nullptr; });
  for (const auto& [name, sound] : spoiler.sound()) {
    const int needed = name == "expert_ids" || name == "route_weights" || name == "slot_table" ? 4 : 16;
    spoiler.expect_refusal(name, "aligned to " + std::to_string(needed),
                           [&](Array& array) { array.data = shifted(array.data, needed / 2); });
  }
}

TEST_P(AwqM1Test, RefusesResultsThatOverlapAnotherArgument) {
  Spoiler spoiler(backend());
  for (const std::string written : {"intermediate", "output"}) {
    for (const auto& [name, other] : spoiler.sound()) {
      if (name == written || name == "output") continue;
      void* target = other->data;
      spoiler.expect_refusal(written, "overlaps", [&](Array& array) { array.data = target; });
    }
  }
  // By the last 16 bytes of the last slot.
  const Array codes = *spoiler.sound().at("w2.codes");
  spoiler.expect_refusal("output", "overlaps w2.codes",
                         [&](Array& array) { array.data = shifted(codes.data, 8 * codes.strides[0] - 16); });
}

TEST_P(AwqM1Test, TakesArgumentsThatTouchAndRoutesAlignedToAWord) {
  const contract::Expert expert = contract::Expert::random(kShape.hidden, kShape.width, kShape.group, 0);
  M1Layer layer(backend(), kShape);
  layer.place(1, expert);
  const DeviceMemory memory = backend().allocate(804);
  AwqM1& op = layer.op();
  op.input.data = memory.bytes().data();
  op.output.data = shifted(op.input.data, 128);
  op.intermediate.data = shifted(op.output.data, 128);
  op.expert_ids.data = shifted(op.intermediate.data, 512 + 4);
  op.route_weights.data = shifted(op.expert_ids.data, 16);
  const Token token{contract::random_input(kShape.hidden, 2, 0), {1, -1, 1, 1}, {0.4F, 0.3F, 0.2F, 0.1F}};
  EXPECT_TRUE(within_bounds(layer.run(token).output, layer.expected(token).output));
}

}  // namespace
}  // namespace volley
