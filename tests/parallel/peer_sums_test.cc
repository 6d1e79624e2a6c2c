#include "parallel/nccl/peer_sums.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "parallel/sum_race.h"
#include "tests/parallel/job.h"

namespace volley {
namespace {

class Peers : public testing::TestWithParam<MailboxPlace> {
 protected:
  static constexpr int kMost = cuda::Mailbox::kMostValues;

  void SetUp() override {
    const GpuSurvey survey = survey_gpus();
    if (survey.gpus.empty()) GTEST_SKIP() << survey.why_none;
    backend = make_cuda_backend(job().local_rank() % static_cast<int>(survey.gpus.size()), job().timeout());
    memory = backend->allocate(kMost * sizeof(float));
    values = {reinterpret_cast<float*>(memory.bytes().data()), kMost};
  }

  const int rank = job().rank();
  std::unique_ptr<Backend> backend;
  DeviceMemory memory;
  std::span<float> values;
};

// Blocks then differ in the half that they use, and a word left over from an earlier sum would show.
TEST_P(Peers, SumsOfChangingLengthsFollowEachOtherInAGraph) {
  PeerSums sums(job(), {4, 1}, *backend, GetParam(), {}, job().timeout());
  ASSERT_EQ(sums.obstacle(), "");
  EXPECT_FALSE(sums.takes(kMost + 1));
  const std::vector<int> lengths{2560, 1, kMost, 300, 300, 2561, 7};
  const Graph step = backend->capture([&] {
    for (const int length : lengths) sums.sum(values.first(length));
  });
  for (int round = 1; round <= 4; ++round) {
    std::vector<float> own(kMost);
    std::vector<float> want(kMost);
    for (int i = 0; i < kMost; ++i) {
      const auto later_sums = std::ranges::count_if(lengths, [&](int length) { return i < length; }) - 1;
      own[i] = static_cast<float>((i % 61 + round) * (rank + 1));
      want[i] = std::ldexp(static_cast<float>((i % 61 + round) * (1 + 2 + 3 + 4)), 2 * static_cast<int>(later_sums));
    }
    backend->upload<float>(own, values.data());
    if (rank == round - 1) std::this_thread::sleep_for(Seconds{0.05});
    step.replay();
    EXPECT_TRUE(backend->download(values) == want) << round;
  }
}

TEST_P(Peers, AValueThatLooksEmptyArrivesAsNan) {
  PeerSums sums(job(), {4, 1}, *backend, GetParam(), {}, job().timeout());
  backend->upload<float>(std::vector{rank == 2 ? std::bit_cast<float>(cuda::Mailbox::kEmpty) : 0, 1.0F}, values.data());
  sums.sum(values.first(2));
  EXPECT_THAT(backend->download(values.first(2)), testing::ElementsAre(testing::IsNan(), 4));
}

TEST_P(Peers, ABrokenLinkStopsPeerMemoryInItsOwnStageOnly) {
  const PeerSums sums(job(), {2, 2}, *backend, GetParam(), std::vector<PeerLink>{{3, 2}}, job().timeout());
  const bool works = rank < 2 || GetParam() == MailboxPlace::kHost;
  EXPECT_EQ(sums.obstacle(), works ? "" : "writes from the GPU of rank 3 do not reach that of rank 2");
  EXPECT_EQ(sums.takes(1), works);
  job().all_gather({});
}

// Ranks that share a GPU skip the race, so here it is run by hand.
TEST_P(Peers, RaceNcclInGraphsAndStillSumAfterwards) {
  const Grid grid{2, 2};
  PeerSums sums(job(), grid, *backend, GetParam(), {}, job().timeout());
  const std::unique_ptr<Communicator> nccl = connect_communicator(job(), grid, *backend, AllReduce::kNccl);
  const std::vector<SumTimes> times = race_sums(
      job(), grid, *backend, kMost, [&](std::span<float> some) { sums.sum(some); },
      [&](std::span<float> some) { nccl->all_reduce(some); });
  ASSERT_EQ(times.size(), 3U);
  EXPECT_EQ(times.back().values, size_t{kMost});
  backend->upload<float>(std::vector{1.5F}, values.data());
  sums.sum(values.first(1));
  nccl->all_reduce(values.first(1));
  EXPECT_THAT(backend->download(values.first(1)), testing::ElementsAre(6));
}

// The job ends here, and ctest looks for the message.
TEST_P(Peers, DISABLED_ARankThatHasGoneIsNamed) {
  std::optional<PeerSums> sums(std::in_place, job(), Grid{4, 1}, *backend, GetParam(), std::vector<PeerLink>(),
                               Seconds{1});
  if (rank == 3) {
    sums.reset();
    job().all_gather({});
  } else {
    sums->sum(values);
    backend->wait();
  }
  FAIL() << "the sum ended without rank 3";
}

INSTANTIATE_TEST_SUITE_P(PeerMemory, Peers, testing::Values(MailboxPlace::kGpu));
INSTANTIATE_TEST_SUITE_P(PinnedMemory, Peers, testing::Values(MailboxPlace::kHost));

}  // namespace
}  // namespace volley
