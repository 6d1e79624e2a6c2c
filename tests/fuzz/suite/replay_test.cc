#include <gtest/gtest.h>

#include "tests/fuzz/json_mutator.h"
#include "tests/fuzz/targets.h"

namespace volley::fuzz {

void PrintTo(const Target& target, std::ostream* stream) { *stream << target.name; }

namespace {

using FuzzTarget = testing::TestWithParam<Target>;

// A seed that is refused at the door would leave the parser unfuzzed.
TEST_P(FuzzTarget, AcceptsItsSeeds) {
  const Inputs seeds = GetParam().seeds();
  ASSERT_FALSE(seeds.empty());
  for (const std::string& seed : seeds) EXPECT_NO_THROW(GetParam().read(seed)) << seed.substr(0, 200);
}

TEST_P(FuzzTarget, AcceptsOrRefusesMutatedSeeds) {
  std::mt19937 random(1);
  const auto change_a_byte = [&](std::string text) {
    if (!text.empty()) text[random() % text.size()] ^= static_cast<char>(1 << random() % 8);
    return text;
  };
  const Inputs seeds = GetParam().seeds();
  const JsonMutator mutator(seeds, change_a_byte);
  for (unsigned round = 0; round < 100; ++round) {
    const std::string& seed = seeds[round % seeds.size()];
    const std::string input = mutator.mutate(seed, round).value_or(change_a_byte(seed));
    EXPECT_NO_THROW(GetParam().accepts(input)) << "round " << round;
  }
}

INSTANTIATE_TEST_SUITE_P(All, FuzzTarget, testing::ValuesIn(all_targets()), testing::PrintToStringParamName());

// Each is in the folder of its target, under accepted/ or refused/.
TEST(FuzzFindings, StayFixed) {
  const std::vector<std::filesystem::path> findings = files_under("tests/fuzz/findings");
  ASSERT_FALSE(findings.empty());
  for (const std::filesystem::path& file : findings) {
    SCOPED_TRACE(file.string());
    const std::filesystem::path verdict = file.parent_path();
    const Target target = target_named(verdict.parent_path().filename().string());
    EXPECT_NO_THROW(EXPECT_EQ(target.accepts(fixture(file)), verdict.filename() == "accepted"));
  }
}

}  // namespace
}  // namespace volley::fuzz
