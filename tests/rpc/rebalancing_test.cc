#include "rpc/control/rebalancing.h"

#include <gmock/gmock.h>

#include <thread>

namespace volley {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

constexpr Seconds kPatience{60};

std::vector<CacheShape> one_stage() { return {{3, 1, {0, 0}, {2, 1}}}; }

CacheReport report_of(int rank, uint64_t steps) {
  return {rank, steps, 7, steps, {2, 1}, {steps, 0, 0, 0, steps, steps}};
}

TEST(Rebalancing, ReportsOfManyRanksReachTheCoordinatorWhole) {
  Coordinator coordinator(one_stage(), 4);
  const RebalancingServer server(coordinator, Reach::kThisHost);
  std::vector<std::jthread> ranks(4);
  for (int rank = 0; rank < 4; ++rank) {
    ranks[rank] = std::jthread([&server, rank] {
      const ControlClient client(server.server().address());
      for (uint64_t steps = 1; steps <= 20; ++steps) {
        EXPECT_TRUE(deliver_report(client, report_of(rank, steps << 32), kPatience));
      }
    });
  }
  ranks.clear();
  constexpr uint64_t kLast = uint64_t{20} << 32;
  EXPECT_THAT(coordinator.reports()[3],
              FieldsAre(3, kLast, 7, kLast, ElementsAre(2, 1), ElementsAre(kLast, 0, 0, 0, kLast, kLast)));
  EXPECT_THAT(coordinator.take_placements(), ElementsAre(FieldsAre(0, 1, ElementsAre(1, 2))));
}

TEST(Rebalancing, AReportThatIsRefusedOrLostChangesNothing) {
  Coordinator coordinator(one_stage(), 1);
  auto server = std::make_unique<RebalancingServer>(coordinator, Reach::kThisHost);
  ControlAddress address = server->server().address();
  const ControlClient client(address);
  EXPECT_FALSE(deliver_report(client, report_of(1, 5), kPatience));
  address.secret = "of-another-job";
  EXPECT_FALSE(deliver_report(ControlClient(address), report_of(0, 5), kPatience));
  server.reset();
  EXPECT_FALSE(deliver_report(client, report_of(0, 5), kPatience));
  EXPECT_EQ(coordinator.reports()[0].steps, 0);
}

}  // namespace
}  // namespace volley
