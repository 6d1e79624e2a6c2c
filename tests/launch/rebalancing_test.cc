#include <gmock/gmock.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "base/bytes.h"
#include "base/file.h"
#include "tests/launch/server.h"

namespace volley {
namespace {

// All its experts then tie, so the last layer always uses the first three.
void clear_last_router(const TemporaryFolder& model) {
  std::string file = read_file(model.path() / "model.safetensors", kGiB);
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
  const auto header = nlohmann::json::parse(file.substr(sizeof header_bytes, header_bytes));
  const std::vector<size_t> offsets = header.at("model.language_model.layers.3.mlp.gate.weight").at("data_offsets");
  std::fill_n(&file[sizeof header_bytes + header_bytes + offsets[0]], offsets[1] - offsets[0], 0);
  model.write("model.safetensors", file);
}

// The second stage has no rank 0, so its reports can only have come by gRPC.
TEST_F(Serve, RebalancesATensorGroupWhileItAnswersAndSavesItsHeat) {
  const std::string heat = model.folder.path() / "heat.json";
  clear_last_router(model.folder);
  start({"--tp", "2", "--pp", "2", "--expert-slots", "5", "--heat", heat, "--max-sequences", "1", "--context",
         std::to_string(kLongContext)});
  Json ranks;
  ASSERT_EQ(status()["ranks"][2]["expert_residents"], Json({3, 2}));
  {
    HttpExchange stream(port, kText, seeded(1, 2, kLongContext / 2));
    stream.advance_until([&] { return (ranks = status()["ranks"])[2]["expert_residents"] == Json({2, 3}); });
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
