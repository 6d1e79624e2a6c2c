#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "base/error.h"
#include "base/random.h"
#include "runtime/experts/cache_policy.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int kAny = 1000;

// A step of one token, which uses these experts in every layer.
std::vector<Admission> step(CachePolicy& policy, const std::vector<int>& experts, int most_uploads = kAny,
                            bool at_hand = false) {
  std::vector<ExpertUse> uses;
  uses.reserve(experts.size());
  for (const int expert : experts) uses.push_back({expert, 1, at_hand});
  for (int layer = 0; layer < std::ssize(policy.shape().pool_of_layer); ++layer) policy.observe(layer, uses, 1);
  return policy.decide(most_uploads);
}

TEST(CachePolicy, AColdCacheFillsByDecodeAlone) {
  CachePolicy policy({8, 2, {0}, {3}});
  EXPECT_THAT(step(policy, {5, 1}), ElementsAre(Admission{{0, 1}}, Admission{{0, 5}}));
  EXPECT_THAT(step(policy, {5, 1}), IsEmpty());
  EXPECT_THAT(step(policy, {5, 7}), ElementsAre(Admission{{0, 7}}));
  EXPECT_THAT(policy.uses(), ElementsAre(0, 2, 0, 0, 0, 3, 0, 1));
}

TEST(CachePolicy, StillAdaptsAfterAnyNumberOfLongChunks) {
  for (int chunks = 1; chunks < 40; ++chunks) {
    CachePolicy policy({8, 1, {0}, {1}});
    for (int chunk = 0; chunk < chunks; ++chunk) {
      policy.observe(0, std::vector<ExpertUse>{{2, 4096}}, 4096);
      policy.decide(kAny);
    }
    size_t admitted = 0;
    for (int token = 0; token < 64; ++token) admitted += step(policy, {5}).size();
    EXPECT_EQ(admitted, 1) << "after " << chunks << " chunks";
  }
}

TEST(CachePolicy, AWarmStartTakesTheHottestAndBreaksTiesByIndex) {
  CachePolicy policy({4, 1, {0, 1}, {2, 1}});
  policy.set_heat(std::vector<uint64_t>{1, 0, 9, 1, 0, 0, 0, 0});
  EXPECT_THAT(policy.warm_start(), ElementsAre(Admission{{0, 2}}, Admission{{0, 0}}, Admission{{1, 0}}));
  EXPECT_THAT(policy.warm_start(), IsEmpty());
}

TEST(CachePolicy, OnlyExpertsThatAreNotAtHandCountAsUploads) {
  CachePolicy policy({8, 3, {0}, {8}});
  EXPECT_EQ(step(policy, {0, 1, 2}, 0, true).size(), 3);
  EXPECT_THAT(step(policy, {3, 4, 5}, 0), IsEmpty());
  EXPECT_EQ(step(policy, {3, 4, 5}, 2).size(), 2);
  // The one that was passed over need not be used again.
  EXPECT_THAT(step(policy, {0, 1, 2}, 2), ElementsAre(Admission{{0, 5}}));
}

TEST(CachePolicy, PassesTheAllowanceOnlyToReplaceExpertsThatAreOfNoUse) {
  const auto from = [](int first) {
    std::vector<int> experts(16);
    std::iota(experts.begin(), experts.end(), first);
    return experts;
  };
  CachePolicy unused({512, 16, {0}, {16}});
  unused.warm_start();
  EXPECT_EQ(step(unused, from(100), 1).size(), 1 + 16 / 4);

  CachePolicy cold({512, 16, {0}, {16}});
  EXPECT_EQ(step(cold, from(100), 1).size(), 1 + 16 / 4);

  CachePolicy used({512, 16, {0}, {16}});
  used.warm_start();
  for (int token = 0; token < 8; ++token) step(used, from(0));
  size_t most = 0;
  for (int token = 0; token < 8; ++token) most = std::max(most, step(used, from(100), 1).size());
  EXPECT_EQ(most, 1);
}

TEST(CachePolicy, ExpertsThatTakeTurnsDoNotThrash) {
  CachePolicy policy({8, 1, {0}, {2}});
  size_t late_admissions = 0;
  for (int token = 0; token < 300; ++token) {
    const size_t admissions = step(policy, {token % 3}).size();
    if (token >= 100) late_admissions += admissions;
  }
  EXPECT_EQ(late_admissions, 0);
}

TEST(CachePolicy, OneStrayUseEvictsNoFavouriteButANewHabitDoes) {
  CachePolicy policy({8, 2, {0}, {2}});
  for (int token = 0; token < 2000; ++token) step(policy, {0, 1});
  EXPECT_THAT(step(policy, {0, 2}), IsEmpty());
  std::vector<Admission> admissions;
  for (int token = 0; token < 64 && admissions.empty(); ++token) admissions = step(policy, {0, 3});
  EXPECT_THAT(admissions, ElementsAre(Admission{{0, 3}, ExpertId{0, 1}}));
}

// Far past the point where the decay's bookkeeping would overflow a float.
TEST(CachePolicy, StillAdaptsAfterALongRun) {
  CachePolicy policy({4, 1, {0}, {1}});
  for (int phase = 0; phase < 40; ++phase) {
    std::vector<Admission> admissions;
    for (int token = 0; token < 2000; ++token) {
      std::ranges::copy(step(policy, {phase % 4}), std::back_inserter(admissions));
    }
    ASSERT_EQ(admissions.size(), 1) << phase;
    EXPECT_EQ(admissions.front().expert.expert, phase % 4);
  }
}

TEST(CachePolicy, NewSharesMoveSlotsOnlyAsExpertsAreAdmitted) {
  CachePolicy policy({4, 4, {0, 0}, {3, 1}});
  policy.warm_start();
  policy.set_shares(std::vector{1, 3});
  EXPECT_THAT(policy.residents(), ElementsAre(3, 1));
  EXPECT_EQ(step(policy, {0, 1, 2, 3}).size(), 2);
  EXPECT_THAT(policy.residents(), ElementsAre(1, 3));
}

TEST(CachePolicy, RefusesSharesAndHeatOfAnotherShape) {
  CachePolicy policy({4, 1, {0, 0, 1}, {2, 2, 2}});
  const auto refusal = [&](const std::vector<int>& shares) {
    return message_of<Failure>([&] { policy.set_shares(shares); });
  };
  EXPECT_THAT(refusal({2, 2}), HasSubstr("3 layers"));
  EXPECT_THAT(refusal({5, -1, 2}), HasSubstr("given 5 slots"));
  EXPECT_THAT(refusal({2, 1, 3}), HasSubstr("each pool"));
  EXPECT_THAT(policy.shape().slots_of_layer, ElementsAre(2, 2, 2));
  EXPECT_THAT(message_of<Failure>([&] { policy.set_heat(std::vector<uint64_t>(5)); }), HasSubstr("12 experts"));
}

// Steps of any size and changing shares, against a second policy and a plain account of the slots.
TEST(CachePolicy, TwinsAgreeAndEveryAdmissionFitsItsPool) {
  const CacheShape shape{16, 4, {0, 1, 0, 1, 0}, {5, 3, 0, 2, 4}};
  CachePolicy policy(shape);
  CachePolicy twin(shape);
  std::vector<int> free_slots{9, 5};
  std::set<std::pair<int, int>> held;
  uint64_t counter = 0;
  const auto draw = [&](int below) { return static_cast<int>(random_bits(3, counter++) % below); };
  int evictions = 0;
  for (int round = 0; round < 2000; ++round) {
    if (round % 100 == 99) {
      const int first = draw(10);
      const int second = draw(6);
      for (CachePolicy* each : {&policy, &twin}) each->set_shares(std::vector{first, second, 9 - first, 5 - second, 0});
    }
    const int rows = round % 7 == 0 ? 1 + draw(500) : 1;
    std::set<std::pair<int, int>> at_hand;
    int misses = 0;
    for (int layer = 0; layer < 5; ++layer) {
      std::vector<ExpertUse> uses;
      for (int expert = draw(4); expert < 16; expert += 1 + draw(6)) {
        uses.push_back({expert, 1 + draw(rows), !held.contains({layer, expert}) && draw(2) == 0});
        misses += held.contains({layer, expert}) ? 0 : 1;
        if (uses.back().at_hand) at_hand.emplace(layer, expert);
      }
      for (CachePolicy* each : {&policy, &twin}) each->observe(layer, uses, rows);
    }
    int uploads_left = draw(4);
    const std::vector<Admission> admissions = policy.decide(uploads_left);
    ASSERT_EQ(admissions, twin.decide(uploads_left));
    if (uploads_left > 0) uploads_left += misses / 4;
    std::set<std::pair<int, int>> admitted;
    for (const auto& [id, victim] : admissions) {
      const int pool = shape.pool_of_layer[id.layer];
      if (victim) {
        ASSERT_EQ(shape.pool_of_layer[victim->layer], pool);
        ASSERT_FALSE(admitted.contains({victim->layer, victim->expert}));
        ASSERT_EQ(held.erase({victim->layer, victim->expert}), 1);
        ++evictions;
      } else {
        ASSERT_GE(--free_slots[pool], 0);
      }
      ASSERT_TRUE(held.emplace(id.layer, id.expert).second);
      admitted.emplace(id.layer, id.expert);
      uploads_left -= at_hand.contains({id.layer, id.expert}) ? 0 : 1;
    }
    ASSERT_GE(uploads_left, 0);
  }
  EXPECT_THAT(free_slots, ElementsAre(0, 0));
  EXPECT_GT(evictions, 100);
}

}  // namespace
}  // namespace volley
