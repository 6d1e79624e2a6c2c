#include "runtime/engine/scheduler/draft_policy.h"

#include <gmock/gmock.h>

#include <numeric>

#include "base/random.h"
#include "tests/runtime/engine/requests.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// In the time of a token: what a step of several rows adds once, what each further row adds, and a pass of the head.
constexpr StepCosts costs_of(double second_row, double row, double draft) {
  StepCosts costs;
  costs.model[Scale::kOneRow] = 1;
  costs.model[Scale::kBatch] = 1 + second_row - row;
  costs.model[Scale::kRow] = row;
  costs.draft[Scale::kOneRow] = costs.draft[Scale::kBatch] = draft;
  return costs;
}

constexpr StepCosts kCosts = costs_of(0, 0.12, 0.08);

Tokens counting(int first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

void play_rounds(DraftPolicy& policy, int right_of_four) {
  for (int round = 0; round < 100; ++round) policy.record(counting(0, right_of_four) + Tokens{99}, counting(0, 4));
}

TEST(DraftPolicy, FollowsAcceptanceAndLoad) {
  DraftPolicy policy;
  const auto after_rounds = [&](int right_of_four) {
    play_rounds(policy, right_of_four);
    return policy.choose_drafts(4, {1, kCosts});
  };
  EXPECT_EQ(after_rounds(0), 0);
  EXPECT_EQ(after_rounds(1), 2) << "at about half, 1.78 tokens in 1.4 steps just beat 1.52 in 1.2";
  EXPECT_EQ(after_rounds(4), 4);
  EXPECT_EQ(policy.choose_drafts(4, {16, kCosts}), 4) << "a step may have any number of rows";
  EXPECT_EQ(after_rounds(3), 3);
  EXPECT_EQ(policy.choose_drafts(4, {8, kCosts}), 1);
  EXPECT_EQ(policy.choose_drafts(4, {64, kCosts}), 0);
  EXPECT_EQ(after_rounds(0), 0);
  for (int round = 0; round < 50; ++round) policy.record(Tokens{99}, {});
  EXPECT_GT(policy.choose_drafts(4, {1, kCosts}), 0) << "it tries again";
}

TEST(DraftPolicy, DraftsOnlyIfTheWholeRoundBeatsAPlainStep) {
  constexpr StepCosts kDearSecondRow = costs_of(0.44, 0.16, 0.1);
  DraftPolicy policy;
  play_rounds(policy, 1);
  EXPECT_EQ(policy.choose_drafts(4, {1, kDearSecondRow}), 0) << "1.52 tokens do not pay for 1.7 steps";
  play_rounds(policy, 4);
  EXPECT_EQ(policy.choose_drafts(4, {1, kDearSecondRow}), 4);
}

TEST(DraftPolicy, ALoneRequestTriesDraftsThatPayOnlyIfNearlyAllAreRight) {
  constexpr StepCosts kDear = costs_of(0.7, 0.1, 0.4);
  DraftPolicy policy;
  EXPECT_EQ(policy.choose_drafts(4, {1, kDear}), 4);
  EXPECT_EQ(policy.choose_drafts(4, {1, costs_of(0, 1, 0.1)}), 0);
  play_rounds(policy, 1);
  EXPECT_EQ(policy.choose_drafts(4, {1, kDear}), 0);
}

TEST(DraftPolicy, ALongMatchReplacesTheHeadsDraftsAndAShortOneDoesNot) {
  const auto guesses_after = [](int matched) {
    DraftPolicy policy;
    policy.record({}, {500, 501, 502});
    return policy.choose_guesses(counting(0, 100) + counting(0, matched), 3, 10, {1, kCosts});
  };
  EXPECT_EQ(guesses_after(40), counting(40, 10));
  EXPECT_THAT(guesses_after(3), ElementsAre(500, 501, 502));
}

TEST(DraftPolicy, TheHeadRestsWhileACopyGoesOn) {
  DraftPolicy policy;
  for (int copied = 0; copied < 200; copied += 10) {
    policy.choose_guesses(counting(0, 300) + counting(0, copied), 0, 15, {1, kCosts});
  }
  EXPECT_EQ(policy.choose_drafts(4, {1, kCosts}), 0);
  EXPECT_THAT(policy.choose_guesses(counting(0, 300) + counting(0, 200) + Tokens{999}, 0, 15, {1, kCosts}), IsEmpty());
  EXPECT_GT(policy.choose_drafts(4, {1, kCosts}), 0);
}

// Every run of a text of few tokens has been seen before, and predicts nothing.
TEST(DraftPolicy, MatchesByChanceSoonCostNoRows) {
  DraftPolicy policy;
  Tokens tokens;
  size_t rows = 0;
  for (int position = 0; position < 3000; ++position) {
    tokens.push_back(static_cast<int32_t>(random_bits(1, position) % 12));
    if (position >= 2000) rows += policy.choose_guesses(tokens, 0, 15, {1, costs_of(0, 0.35, 0)}).size();
  }
  EXPECT_LT(rows, 20);
}

TEST(Lookup, CopiesWhatFollowedTheLongestMatch) {
  const Tokens longer{1, 2, 3, 4, 50, 51};
  const Tokens later{9, 2, 3, 4, 60, 61};
  EXPECT_THAT(Lookup().copy_after(longer + later + Tokens{1, 2, 3, 4}, 2).tokens, ElementsAre(50, 51));
  EXPECT_THAT(Lookup().copy_after(longer + later + Tokens{7, 2, 3, 4}, 2).tokens, ElementsAre(60, 61)) << "the latest";
  EXPECT_THAT(Lookup().copy_after(longer + later + Tokens{7, 3, 4}, 2).tokens, IsEmpty());
  for (const int length : {1, 2, 3}) EXPECT_THAT(Lookup().copy_after(Tokens(length, 5), 2).tokens, IsEmpty());
}

TEST(Lookup, ContinuesAShortCycle) {
  EXPECT_THAT(Lookup().copy_after(Tokens{1, 2, 1, 2, 1}, 5).tokens, ElementsAre(2, 1, 2, 1, 2));
}

TEST(Lookup, KeepsACopyThroughARunThatIsCommon) {
  const Tokens common{1, 2, 3};
  Tokens tokens = Tokens{10, 11, 12} + common + Tokens{77};
  for (int other = 0; other < 200; ++other) tokens = tokens + Tokens{1000 + other} + common;
  Lookup lookup;
  lookup.copy_after(tokens + Tokens{10, 11, 12}, 1);
  EXPECT_THAT(lookup.copy_after(tokens + Tokens{10, 11, 12} + common, 1).tokens, ElementsAre(77));
}

}  // namespace
}  // namespace volley
