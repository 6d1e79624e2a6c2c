#include "parallel/world.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "base/bytes.h"
#include "base/error.h"
#include "parallel/peer_probe.h"
#include "tests/parallel/job.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

using testing::HasSubstr;

Message pattern(size_t bytes, int key) {
  Message message(bytes);
  for (size_t i = 0; i < bytes; i += 61) message[i] = static_cast<std::byte>(i + key);
  return message;
}

TEST(World, KnowsItsRanks) {
  EXPECT_EQ(job().local_size(), kTestRanks);
  EXPECT_EQ(job().local_rank(), job().rank());
  EXPECT_THAT(message_of<Failure>([] { job().send(4, Channel::kReport, {}); }), HasSubstr("no rank 4"));
}

TEST(World, GathersMessagesOfAnySizeInRankOrder) {
  const std::vector<Message> all = job().all_gather(pattern(job().rank() * 100'000, job().rank()));
  ASSERT_EQ(all.size(), kTestRanks);
  for (int rank = 0; rank < kTestRanks; ++rank) EXPECT_TRUE(all[rank] == pattern(rank * 100'000, rank)) << rank;
}

TEST(World, KeepsOrderWithinAChannelAndChannelsApart) {
  const int next = (job().rank() + 1) % kTestRanks;
  const int previous = (job().rank() + kTestRanks - 1) % kTestRanks;
  const std::vector<size_t> sizes{4 * kMiB, 0, 5, 70'000, 1};
  for (const size_t size : sizes) job().send(next, Channel::kCommand, pattern(size, job().rank()));
  job().send(next, Channel::kReport, to_message("last"));

  EXPECT_EQ(to_text(job().receive(previous, Channel::kReport)), "last");
  for (const size_t size : sizes) {
    EXPECT_TRUE(job().receive_when_idle(previous, Channel::kCommand) == pattern(size, previous)) << size;
  }
}

TEST(World, DeliversALargeMessageWhileItsSenderIsBusyElsewhere) {
  const TemporaryFolder folder;
  const std::filesystem::path receipt = to_text(job().all_gather(to_message(folder.path().string()))[0]) + "/receipt";
  if (job().rank() == 0) {
    job().send(1, Channel::kCommand, pattern(8 * kMiB, 3));
    wait_until([&] { return std::filesystem::exists(receipt); }, job().timeout(), "the receipt");
  } else if (job().rank() == 1) {
    EXPECT_TRUE(job().receive(0, Channel::kCommand) == pattern(8 * kMiB, 3));
    std::filesystem::create_directory(receipt);
  }
  job().all_gather({});
}

// A file for each rank. Writes from rank 1 to rank 2 vanish, and none to rank 3 is offered.
class FileWindow final : public PeerWindow {
 public:
  Message handle() const override { return job().rank() == 3 ? Message() : to_message(folder_.path().string()); }
  bool write(const Message& handle, int word, uint64_t value) override {
    const bool vanishes = job().rank() == 1 && ++writes_ == 2;
    if (!handle.empty() && !vanishes) std::ofstream(to_text(handle) + "/" + std::to_string(word)) << value;
    return !handle.empty();
  }
  uint64_t read(int word) override {
    uint64_t value = 0;
    std::ifstream(folder_.path() / std::to_string(word)) >> value;
    return value;
  }

 private:
  TemporaryFolder folder_;
  int writes_ = 0;
};

TEST(World, FindsTheLinkThatIsOfferedButDropsWrites) {
  FileWindow window;
  EXPECT_EQ(find_broken_links(job(), window), (std::vector<PeerLink>{{1, 2}}));
}

class FailingWindow final : public PeerWindow {
 public:
  Message handle() const override { return {}; }
  bool write(const Message& /*handle*/, int /*word*/, uint64_t /*value*/) override { throw Failure("a bus error"); }
  uint64_t read(int /*word*/) override { return 0; }
};

TEST(World, AFailedPeerWriteNamesTheVariableThatAvoidsIt) {
  FailingWindow window;
  EXPECT_THAT(message_of<Failure>([&] { find_broken_links(job(), window); }),
              HasSubstr("failed: a bus error; NCCL_P2P_DISABLE=1"));
}

TEST(World, OneRankDeclinesPeerAccessForAllUnlessTheSumsNeedIt) {
  setenv("NCCL_P2P_DISABLE", "0", 1);
  EXPECT_FALSE(declines_peer_access(job(), AllReduce::kAuto));
  if (job().rank() == 2) setenv("NCCL_P2P_DISABLE", "1", 1);
  EXPECT_TRUE(declines_peer_access(job(), AllReduce::kAuto));
  EXPECT_TRUE(declines_peer_access(job(), AllReduce::kNccl));
  EXPECT_FALSE(declines_peer_access(job(), AllReduce::kPeer));
  unsetenv("NCCL_P2P_DISABLE");
}

TEST(LoneWorld, TalksToItselfAndNeverWaits) {
  const auto world = make_lone_world();
  world->send(0, Channel::kSamples, to_message("first"));
  world->send(0, Channel::kSamples, to_message("second"));
  EXPECT_EQ(to_text(world->receive(0, Channel::kSamples)), "first");
  EXPECT_EQ(to_text(world->receive(0, Channel::kSamples)), "second");
  EXPECT_THROW(world->receive(0, Channel::kSamples), Failure);
  EXPECT_EQ(world->all_gather(to_message("own")), std::vector<Message>{to_message("own")});
}

}  // namespace
}  // namespace volley
