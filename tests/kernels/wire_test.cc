#include <cmath>
#include <limits>

#include "tests/kernels/conformance.h"

namespace volley {
namespace {

constexpr int kParts = 3;

// The back end's own round trip: `parts` packs of the same rows, of which all but `skipped` are added to them.
std::vector<float> add_to_themselves(Backend& backend, const std::vector<float>& values, int cols, int skipped) {
  const int rows = static_cast<int>(values.size()) / cols;
  const DeviceMemory memory = backend.allocate(8 * kMiB);
  Carver carver(memory.bytes());
  const Rows<float> own = carver.take_rows<float>(rows, cols);
  const Rows<float> unpacked = carver.take_rows<float>(rows, cols);
  const Rows<Half> wire = carver.take_rows<Half>(kParts * (rows + 1), wire_stride(cols)).columns(0, cols);
  backend.upload<float>(values, own.data);
  for (int part = 0; part < kParts; ++part) backend.pack_wire(own, wire.slice(part * (rows + 1), rows));
  backend.unpack_wire(wire, unpacked);
  backend.add_wire({wire, rows + 1, skipped, unpacked});
  return backend.download(unpacked.flat());
}

TEST_P(Conformance, WireKeepsHalfPrecisionAtAnyMagnitude) {
  for (const int cols : {2560, 101, 3}) {
    std::vector<float> values;
    for (const int exponent : {0, -70, 17, 100, -3}) {
      for (int col = 0; col < cols; ++col)
        values.push_back(std::ldexp(1.1F + std::sin(0.7F * col), exponent) * (1 - col % 2 * 2));
    }
    values.resize(values.size() + cols);
    const std::vector<float> got = add_to_themselves(twin().tested(), values, cols, cols % kParts);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(got[i], kParts * values[i], 0x1.01p-11 * kParts * std::abs(values[i])) << i << " of rows of " << cols;
    }
    EXPECT_EQ(got, add_to_themselves(twin().reference(), values, cols, cols % kParts));
  }
}

TEST_P(Conformance, WireKeepsBadValuesToTheirRow) {
  const std::vector<float> got =
      add_to_themselves(twin().tested(), {kNan, 1, std::numeric_limits<float>::infinity(), 1, 2, 1}, 2, 0);
  EXPECT_TRUE(std::isnan(got[0]));
  EXPECT_TRUE(std::isinf(got[2]));
  EXPECT_EQ(got[4], 6);
  EXPECT_EQ(got[5], 3);
}

}  // namespace
}  // namespace volley
