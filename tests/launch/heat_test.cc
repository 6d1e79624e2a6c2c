#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/file.h"
#include "tests/launch/tiny_model.h"

namespace volley {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

class Heat : public testing::Test {
 protected:
  // One token, which uses three of the six experts in each of four layers.
  Words run(const std::string& heat, const Words& more = {"--expert-slots", "12"}) const {
    return model.command("run", more + Words{"--raw", "--max-tokens", "1", "--draft", "0", "--json", "--heat", heat,
                                             TinyModel::text_of(std::span(model.tokens).first(1))});
  }
  static int misses_of(const nlohmann::json& result) {
    int misses = 0;
    for (const auto& rank : result.at("ranks")) misses += rank.at("expert_misses").get<int>();
    return misses;
  }
  static uint64_t uses_in(const fs::path& path) {
    const auto profile = nlohmann::json::parse(read_file(path, kMiB));
    uint64_t uses = 0;
    for (const auto& layer : profile.at("uses")) {
      for (const auto& count : layer) uses += count.get<uint64_t>();
    }
    return uses;
  }

  TinyModel model{"qwen4_exp"};
  TemporaryFolder folder;
  fs::path file = folder.path() / "heat.json";
};

TEST_F(Heat, WarmsEveryRankOfTheNextStartAndAddsUp) {
  EXPECT_GT(misses_of(json_of(run(file))), 0);
  EXPECT_EQ(uses_in(file), 12);
  // Each rank's two layers use six experts, and five of those fill its slots.
  const auto split = json_of(run(file, {"--tp", "2", "--pp", "2", "--expert-slots", "5"}));
  for (const auto& rank : split.at("ranks")) {
    EXPECT_EQ(rank.at("expert_hits"), 5);
    EXPECT_EQ(rank.at("expert_misses"), 1);
  }
  EXPECT_EQ(uses_in(file), 24);
  EXPECT_EQ(misses_of(json_of(run(file, {"--expert-slots", "12", "--cold"}))), 12);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Heat, IsReadAsWindowsSavesItAndKeepsItsLinkAndPermissions) {
  folder.write("heat.json", "");
  json_of(run(file));
  folder.write("heat.json", "\xEF\xBB\xBF" + read_file(file, kMiB) + "\r\n");
  constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(file, kPrivate);
  fs::create_symlink(file, folder.path() / "link");
  EXPECT_EQ(misses_of(json_of(run(folder.path() / "link"))), 0);
  EXPECT_TRUE(fs::is_symlink(folder.path() / "link"));
  EXPECT_EQ(uses_in(file), 24);
  EXPECT_EQ(fs::status(file).permissions(), kPrivate);
}

TEST_F(Heat, OldCountsFade) {
  const std::vector<std::vector<uint64_t>> uses(4, {UINT64_MAX, UINT64_MAX, UINT64_MAX, 0, 0, 0});
  folder.write("heat.json", nlohmann::json{{"format", "volley-heat"}, {"version", 1}, {"uses", uses}}.dump());
  json_of(run(file));
  EXPECT_EQ(uses_in(file), 12 * (65536 + 1));
}

TEST_F(Heat, AFileThatCannotBeUsedIsAWarningAndStaysAsItIs) {
  const int cold_misses = misses_of(json_of(run(file)));
  const std::string whole = read_file(file, kMiB);
  for (const auto& [content, reason] : std::vector<std::pair<std::string, std::string>>{
           {whole.substr(0, whole.size() / 2), "is damaged"},
           {R"({"format": "volley-heat", "version": 2})", "version 2"},
           {R"({"format": "volley-heat", "version": 1, "uses": [[1]]})", "4 layers of 6 experts"},
           {R"({"model_type": "llama"})", "its format is not"}}) {
    folder.write("heat.json", content);
    const Outcome done = run_to_end(run(file));
    ASSERT_EQ(done.status, 0) << done.err;
    EXPECT_THAT(done.err, testing::AllOf(HasSubstr("warning: " + file.string()), HasSubstr(reason)));
    EXPECT_EQ(misses_of(nlohmann::json::parse(done.out)), cold_misses);
    EXPECT_EQ(read_file(file, kMiB), content);
  }
}

TEST_F(Heat, IsRefusedBeforeTheLoadWhereItCannotBeKept) {
  const TinyModel dense("llama");
  for (const auto& [command, reason] : std::vector<std::pair<Words, std::string>>{
           {run(folder.path()), "must name a regular file"},
           {run(folder.path() / "absent" / "heat.json"), "No such file or directory"},
           {dense.command("run", {"--heat", file, "hi"}), "no routed experts"}}) {
    const Outcome done = run_to_end(command);
    EXPECT_EQ(done.status, 2);
    EXPECT_THAT(done.err, testing::AllOf(HasSubstr(reason), Not(HasSubstr("tp 1 x pp 1"))));
  }
}

}  // namespace
}  // namespace volley
