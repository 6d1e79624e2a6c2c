#include "launch/process/order.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "launch/cli/command_line.h"
#include "launch/cli/resolve.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Optional;

constexpr const char* kModel = "tests/data/models/qwen3";

JobConfig resolved(const std::vector<std::string>& arguments) {
  return resolve_job(parse_command_line(arguments).options.value_or(Options{})).config;
}

template <class Config>
Config as_received(const Config& config) {
  return std::get<Config>(unpack_order(pack_order({.command = config})).command);
}

TEST(Order, CarriesAnyBytesOfAPrompt) {
  const std::string prompt = "a : b\0\xff $HOME"s;
  EXPECT_THAT(as_received(RunConfig{
                  {prompt, "system", true, false, 1, {0.5F, 2, 0.25F, 0.125F, 3, 4, 5, UINT64_MAX}, {"a.png"}},
                  true,
                  false,
                  {prompt}}),
              FieldsAre(FieldsAre(prompt, "system", true, false, 1,
                                  FieldsAre(0.5F, 2, 0.25F, 0.125F, 3, 4, 5, UINT64_MAX), testing::_),
                        true, false, testing::ElementsAre(prompt)));
}

TEST(Order, TellsAZeroOrEmptyValueFromOneThatIsUnset) {
  const RunOptions set = as_received(RunConfig{{.prompt = "", .sampling = {.temperature = 0, .seed = 0}}}).options;
  EXPECT_EQ(set.prompt, "");
  EXPECT_EQ(set.sampling.temperature, 0);
  EXPECT_EQ(set.sampling.seed, 0);
  EXPECT_EQ(set.system, std::nullopt);
  EXPECT_EQ(set.sampling.top_k, std::nullopt);
}

TEST(Order, CarriesTheOtherCommandsWhole) {
  EXPECT_THAT(as_received(ScoreConfig{{"file", "saved", "reference", true}, "text", true}),
              FieldsAre(FieldsAre("file", "saved", "reference", true), "text", true));
  EXPECT_THAT(
      as_received(BenchConfig{{true, "awq", "q8_0", 2, 3, true, 4, {.top_k = 5}, 6}, true}),
      FieldsAre(FieldsAre(true, "awq", "q8_0", 2, 3, true, 4, testing::Field(&SamplingFlags::top_k, 5), 6), true));
}

TEST(Order, HoldsTheInputFilesSoThatNoRankReadsThemAgain) {
  std::string packed;
  {
    const TemporaryFolder folder;
    packed =
        pack_order(resolved({"score", "--model", kModel, "--device", "cpu", "--text", folder.write("text", "words"),
                             "--device-file", folder.write("devices", "version = 1\ndevice = []\n")}));
  }
  const JobConfig job = unpack_order(packed);
  EXPECT_EQ(std::get<ScoreConfig>(job.command).text, "words");
  EXPECT_THAT(job.engine.devices.device_files, ElementsAre(FieldsAre(HasSubstr("devices"), HasSubstr("version = 1"))));
}

TEST(Order, NeverHoldsAnApiKey) {
  JobConfig job = resolved({"serve", "--model", kModel, "--device", "cpu", "--port", "0", "--api-key", "sesame"});
  EXPECT_THAT(std::get<ServerConfig>(job.command).api_server.api_keys, ElementsAre("sesame"));
  EXPECT_THAT(message_of<Failure>([&] { pack_order(job); }), HasSubstr("cannot be sent"));
  job.command = SupervisedConfig{};
  EXPECT_THAT(pack_order(job), testing::Not(HasSubstr("sesame")));
}

TEST(Order, GivesTheFirstOfTheErrorsThatRanksAppend) {
  EXPECT_EQ(unpack_first_error(""), std::nullopt);
  EXPECT_THAT(unpack_first_error(pack_error({3, "first"}) + pack_error({1, "second"})),
              Optional(FieldsAre(3, "first")));
}

}  // namespace
}  // namespace volley
