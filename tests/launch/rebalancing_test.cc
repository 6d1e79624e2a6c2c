#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>

#include "tests/launch/server.h"

namespace volley {
namespace {

// The second stage has no rank 0, so its reports can only have come by gRPC.
TEST_F(Serve, RebalancesATensorGroupWhileItAnswersAndSavesItsHeat) {
  const std::string heat = model.folder.path() / "heat.json";
  start({"--tp", "2", "--pp", "2", "--expert-slots", "9", "--heat", heat, "--max-sequences", "1", "--context",
         std::to_string(kLongContext)});
  Json ranks;
  const Json planned = status()["ranks"][2]["expert_residents"];
  {
    HttpExchange stream(port, kText,
                        R"({"prompt": "hi", "max_tokens": -1, "ignore_eos": true, "stream": true, "temperature": 0})");
    stream.advance_until([&] { return (ranks = status()["ranks"])[2]["expert_residents"] != planned; });
  }
  EXPECT_GT(ranks[2]["expert_placement"], 0);
  for (const char* field : {"expert_placement", "expert_residents", "expert_hits", "expert_misses", "expert_uploads"}) {
    EXPECT_EQ(ranks[0][field], ranks[1][field]) << field;
    EXPECT_EQ(ranks[2][field], ranks[3][field]) << field;
  }
  kill(server->id(), SIGTERM);
  expect_end(0);
  EXPECT_TRUE(std::filesystem::exists(heat));
}

}  // namespace
}  // namespace volley
