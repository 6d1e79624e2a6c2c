#include "parallel/communicator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "base/error.h"
#include "base/random.h"
#include "parallel/activity.h"
#include "parallel/shared_pages.h"
#include "tests/parallel/job.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::HasSubstr;

// Of many magnitudes, so that the order of a sum shows in its bits.
std::vector<float> values_of(int rank, int round, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t bits = random_bits(mix_bits(rank * 1000 + round), i);
    values[i] = std::ldexp(static_cast<float>(bits >> 40) / 0x1p24F - 0.5F, static_cast<int>(bits % 8));
  }
  return values;
}

struct Setting {
  bool cuda = false;
  Grid grid;
  AllReduce all_reduce = AllReduce::kNccl;
};

class Conformance : public testing::TestWithParam<Setting> {
 protected:
  static constexpr size_t kLargest = 600'000;

  void SetUp() override {
    if (GetParam().cuda) {
      const GpuSurvey survey = survey_gpus();
      if (survey.gpus.empty()) GTEST_SKIP() << survey.why_none;
      backend = make_cuda_backend(job().local_rank() % static_cast<int>(survey.gpus.size()), job().timeout());
    } else {
      backend = make_reference_backend();
    }
    memory = backend->allocate(kLargest * sizeof(float));
    communicator = connect_communicator(job(), grid, *backend, GetParam().all_reduce);
  }

  std::span<float> buffer(size_t count) const { return {reinterpret_cast<float*>(memory.bytes().data()), count}; }
  void fill(const std::vector<float>& values) { backend->upload<float>(values, buffer(values.size()).data()); }

  std::vector<float> sum_in_rank_order(int of_stage, int round, size_t count) const {
    std::vector<float> sum = values_of(grid.rank_of(of_stage, 0), round, count);
    for (int peer = 1; peer < grid.tp; ++peer) {
      const std::vector<float> part = values_of(grid.rank_of(of_stage, peer), round, count);
      for (size_t i = 0; i < count; ++i) sum[i] += part[i];
    }
    return sum;
  }

  void check_sum(size_t count) {
    fill(values_of(rank, 0, count));
    communicator->all_reduce(buffer(count));
    const std::vector<float> got = backend->download(buffer(count));
    const std::vector<float> want = sum_in_rank_order(stage, 0, count);
    float worst = 0;
    for (size_t i = 0; i < count; ++i)
      worst = std::isnan(got[i]) ? INFINITY : std::max(worst, std::abs(got[i] - want[i]));
    // NCCL chooses its own order: each of the two sums rounds three times, below 256.
    const bool by_nccl = GetParam().cuda && (GetParam().all_reduce == AllReduce::kNccl || count == kLargest);
    EXPECT_LE(worst, by_nccl ? 6 * 0x1p-17F : 0) << count;
    const std::vector<Message> all = job().all_gather(to_message(std::span(got)));
    EXPECT_TRUE(all[rank] == all[grid.rank_of(stage, 0)]) << count;
  }

  // On every rank, or with `rows_each` on the rows' owners.
  void check_gather(int rows, int share, int rows_each = 0) {
    const int stride = share * grid.tp + 3;
    const std::vector<float> own = values_of(rank, 0, rows * stride);
    std::vector<float> want = own;
    for (int peer = 0; peer < grid.tp; ++peer) {
      const std::vector<float> part = values_of(grid.rank_of(stage, peer), 0, own.size());
      for (int row = 0; row < rows; ++row) {
        if (rows_each > 0 && row / rows_each != grid.tp_rank(rank)) continue;
        std::copy_n(&part[row * stride + peer * share], share, &want[row * stride + peer * share]);
      }
    }
    fill(own);
    const Rows<float> values{buffer(own.size()).data(), rows, share * grid.tp, stride};
    rows_each > 0 ? communicator->gather_columns(values, rows_each) : communicator->all_gather_columns(values);
    EXPECT_TRUE(backend->download(buffer(own.size())) == want) << rows << " x " << share;
  }

  void check_shares(size_t share) {
    const std::span<float> outgoing = buffer(share * grid.tp);
    const std::span<float> incoming = buffer(2 * outgoing.size()).last(outgoing.size());
    const std::vector<float> own = values_of(rank, 0, 2 * outgoing.size());
    std::vector<float> want = own;
    for (int peer = 0; peer < grid.tp; ++peer) {
      const std::vector<float> theirs = values_of(grid.rank_of(stage, peer), 0, outgoing.size());
      std::copy_n(&theirs[peer * share], share, &want[peer * share]);
      if (peer != grid.tp_rank(rank))
        std::copy_n(&theirs[grid.tp_rank(rank) * share], share, &want[outgoing.size() + peer * share]);
    }
    fill(own);
    // On the second queue, as a step in halves has them.
    backend->run_beside({}, [&] {
      communicator->all_to_all(std::as_bytes(outgoing), std::as_writable_bytes(incoming));
      communicator->all_gather(std::as_writable_bytes(outgoing));
    })();
    EXPECT_TRUE(backend->download(buffer(own.size())) == want) << share;
  }

  void check_relay(size_t count) {
    fill(values_of(rank, 0, count));
    if (stage > 0) communicator->receive_from_previous_stage(buffer(count));
    if (stage + 1 < grid.pp) communicator->send_to_next_stage(buffer(count));
    EXPECT_TRUE(backend->download(buffer(count)) == values_of(grid.tp_rank(rank), 0, count)) << count;
  }

  // The shape of a model's step. Whole numbers keep its sums exact in any order.
  void check_replays() {
    constexpr int kColumns = 64;
    const std::span<float> values = buffer(2 * kColumns);
    const Graph step = backend->capture([&] {
      if (stage > 0) communicator->receive_from_previous_stage(values);
      communicator->all_reduce(values);
      communicator->all_gather_columns({values.data(), 2, kColumns, kColumns});
      if (stage + 1 < grid.pp) communicator->send_to_next_stage(values);
    });
    for (int round = 1; round <= 3; ++round) {
      fill(std::vector(values.size(), static_cast<float>(round * (rank + 1))));
      step.replay();
      const int first_sum = round * grid.tp * (grid.tp + 1) / 2;
      EXPECT_THAT(backend->download(values), testing::Each(static_cast<float>(first_sum * std::pow(grid.tp, stage))));
    }
  }

  const Grid grid = GetParam().grid;
  const int rank = job().rank();
  const int stage = grid.stage(rank);
  std::unique_ptr<Backend> backend;
  DeviceMemory memory;
  std::unique_ptr<Communicator> communicator;
};

// One test, because connecting NCCL takes seconds.
TEST_P(Conformance, SumsGathersRelaysAndReplays) {
  for (const size_t count : {size_t{1}, size_t{2561}, kLargest}) {
    check_sum(count);
    check_relay(count);
  }
  check_gather(1, 1);
  check_gather(16, 509);
  check_gather(2, 62'080);
  for (const int rows : {2, 17, 128}) check_gather(rows, 509, ceil_div(rows, grid.tp));
  check_shares(1);
  check_shares(70'001);
  check_replays();
}

auto grids(bool cuda) { return testing::Values(Setting{cuda, {4, 1}}, Setting{cuda, {2, 2}}, Setting{cuda, {1, 4}}); }
std::string name_of(const testing::TestParamInfo<Setting>& info) {
  return "Tp" + std::to_string(info.param.grid.tp) + "Pp" + std::to_string(info.param.grid.pp);
}
INSTANTIATE_TEST_SUITE_P(Host, Conformance, grids(false), name_of);
INSTANTIATE_TEST_SUITE_P(Cuda, Conformance, grids(true), name_of);
INSTANTIATE_TEST_SUITE_P(Peer, Conformance,
                         testing::Values(Setting{true, {4, 1}, AllReduce::kPeer},
                                         Setting{true, {2, 2}, AllReduce::kPeer}),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Pinned, Conformance,
                         testing::Values(Setting{true, {4, 1}, AllReduce::kHost},
                                         Setting{true, {2, 2}, AllReduce::kHost}),
                         name_of);

TEST(World, SharesPagesUntilTheirNameIsWithdrawn) {
  constexpr size_t kBytes = 8192;
  SharedPages own = SharedPages::make(kBytes);
  ASSERT_EQ(own.bytes().size(), kBytes);
  own.bytes().back() = static_cast<std::byte>(job().rank());
  const int next = (job().rank() + 1) % kTestRanks;
  const std::string name = to_text(job().all_gather(to_message(own.name()))[next]);
  const SharedPages other = SharedPages::open(name, kBytes);
  job().all_gather({});
  own.withdraw_name();
  job().all_gather({});
  ASSERT_EQ(other.bytes().size(), kBytes);
  EXPECT_EQ(other.bytes().back(), static_cast<std::byte>(next));
  EXPECT_TRUE(SharedPages::open(name, kBytes).bytes().empty());
}

TEST(World, RefusesAGridOfAnotherSize) {
  const auto backend = make_reference_backend();
  EXPECT_THAT(message_of<BadInput>([&] { connect_communicator(job(), {3, 1}, *backend); }), HasSubstr("the job has 4"));
}

void advance_for_two_timeouts() {
  constexpr int kPieces = 40;
  for (int piece = 0; piece < kPieces; ++piece) {
    std::this_thread::sleep_for(2 * job().timeout() / kPieces);
    note_progress();
  }
}

TEST(Deadline, WaitsForARankThatAdvances) {
  if (job().rank() == 2) advance_for_two_timeouts();
  EXPECT_EQ(job().all_gather(to_message("loaded")), std::vector(kTestRanks, to_message("loaded")));
}

TEST(Deadline, NamesARankThatAdvancesNoFurther) {
  if (job().rank() == 2) advance_for_two_timeouts();
  if (job().rank() != 3) {
    job().receive_when_idle(3, Channel::kCommand);
    return;
  }
  EXPECT_THAT(message_of<Failure>([] { job().receive(2, Channel::kReport); }), HasSubstr("from rank 2"));
  for (int peer = 0; peer < 3; ++peer) job().send(peer, Channel::kCommand, {});
}

// The other ranks stay silent, and idle for longer than the timeout, until rank 3 has given up on each.
TEST(Deadline, NamesTheSilentRank) {
  if (job().rank() != 3) {
    EXPECT_EQ(to_text(job().receive_when_idle(3, Channel::kCommand)), "done");
    return;
  }
  const auto backend = make_reference_backend();
  const auto communicator = connect_communicator(job(), {2, 2}, *backend);
  std::vector<float> values(8);
  EXPECT_THAT(message_of<Failure>([&] { communicator->all_reduce(values); }), HasSubstr("from rank 2"));
  EXPECT_THAT(message_of<Failure>([&] { communicator->receive_from_previous_stage(values); }),
              HasSubstr("from rank 1"));
  EXPECT_THAT(message_of<Failure>([&] { job().all_gather({}); }), HasSubstr("from rank 0"));
  for (int peer = 0; peer < 3; ++peer) job().send(peer, Channel::kCommand, to_message("done"));
}

}  // namespace
}  // namespace volley
