#include <gmock/gmock.h>

#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/bytes.h"
#include "base/file.h"
#include "planner/hardware/host_rates.h"
#include "runtime/startup/detection.h"
#include "tests/launch/tiny_model.h"

namespace volley {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

Words words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

Words plan_command(const std::string& flags) { return Words{volley_binary(), "plan"} + words_of(flags); }

TEST(PlanCommand, ARefusalsSettingFits) {
  for (const char* flags :
       {"--gpus rtx-3070 --experts q2_0", "--gpus t4 --experts q2_0 --device-memory 2GiB",
        "--cluster small-card --experts fp8 --expert-store ram", "--gpus t4 --experts q2_0 --context 262144",
        "--gpus 4xrtx-3070 --experts awq --tp 1 --pp 1"}) {
    const Outcome refused = run_to_end(plan_command(flags) + Words{"--json"});
    ASSERT_EQ(refused.status, 3) << flags;
    const auto answer = nlohmann::json::parse(refused.out);
    EXPECT_EQ(answer.at("fits"), false);
    Words changed = words_of(answer.at("fits_with"));
    const Words asked = words_of(flags);
    for (size_t flag = 0; flag < asked.size(); flag += 2) {
      if (std::ranges::count(changed, asked[flag]) == 0) changed = changed + Words{asked[flag], asked[flag + 1]};
    }
    EXPECT_EQ(json_of(plan_command("--json") + changed).at("fits"), true) << flags;
  }
}

TEST(PlanCommand, SaysWhatItAssumesOfTheModel) {
  EXPECT_THAT(run_to_end(plan_command("--gpus rtx-4090")).err, HasSubstr("with BF16 experts"));
  EXPECT_EQ(run_to_end(plan_command("--gpus rtx-4090 --experts q2_0")).err, "");
}

TEST(PlanCommand, ItsOwnLaunchLineRunsThePlanUnchanged) {
  const TinyModel model("qwen4_exp");
  const std::string file = model.folder.path() / "plan.json";
  const auto plan = json_of(model.command("plan", {"--tp", "2", "--pp", "2", "--chunk", "9", "--json", "--out", file}));
  const Words line = words_of(plan.at("command"));
  EXPECT_EQ(line[0], volley_binary());
  const Words ask{"--raw", "--max-tokens", "2", "--json", TinyModel::text_of(std::span(model.tokens).first(20))};
  for (const Words& command :
       {line, Words{VOLLEY_MPIRUN, "--allow-run-as-root", "--oversubscribe", "-np", "4"} + line}) {
    const auto ranks = json_of(command + ask).at("ranks");
    ASSERT_EQ(ranks.size(), 4);
    for (int rank = 0; rank < 4; ++rank) {
      EXPECT_EQ(ranks[rank].at("allocated_bytes"),
                plan.at("stages")[rank / 2].at("ranks")[rank % 2].at("planned_bytes"));
    }
  }
  EXPECT_EQ(run_to_end(TinyModel("llama").score({"--plan", file})).status, 2);
  EXPECT_EQ(run_to_end(model.score({"--plan", file, "--tp", "2"})).status, 2);
  EXPECT_EQ(run_to_end(model.score({"--plan", file, "--device-memory", "1KiB"})).status, 3);
}

TEST(PlanCommand, TheLaunchLineOfAServersPlanServes) {
  const auto plan = json_of(plan_command("--gpus 4xv100-sxm2-32gb --experts awq --max-sequences 2 --json"));
  EXPECT_THAT(plan.at("command").get<std::string>(), HasSubstr(" serve --model "));
}

TEST(PlanCommand, RefusesACardFromBeforeVolta) {
  const TemporaryFolder folder;
  const auto plan_for = [&](const std::string& capability) {
    const std::string file = folder.write("card.toml", R"([[device]]
name = "card"
memory = "24 GiB"
context = "300 MiB"
bandwidth_gb_s = 346
tensor_tflops = 12
fp32_tflops = 12
pcie = 3
compute_capability = )" + capability);
    return run_to_end(plan_command("--gpus 4xcard --experts awq --device-file") + Words{file});
  };
  EXPECT_EQ(plan_for("7.0").status, 0);
  const Outcome pascal = plan_for("6.1");
  EXPECT_EQ(pascal.status, 2);
  EXPECT_THAT(pascal.err, AllOf(HasSubstr("line 9"), HasSubstr("from Volta on")));
}

TEST(PlanCommand, UnderMpirunEveryRankReportsItsDevice) {
  const TinyModel model("llama");
  const auto plan = json_of(Words{VOLLEY_MPIRUN, "--allow-run-as-root", "--oversubscribe", "-np", "2"} +
                            model.command("plan", {"--pp", "2", "--device-memory", "40MiB,50MiB", "--json"}));
  EXPECT_EQ(plan.at("stages")[1].at("ranks")[0].at("capacity_bytes"), 50 * kMiB);
}

TEST(PlanCommand, SavedHeatGivesAPlansHitRate) {
  const TinyModel model("qwen4_exp");
  const std::string heat = model.folder.path() / "heat.json";
  json_of(model.command("run", {"--raw", "--max-tokens", "1", "--json", "--heat", heat,
                                TinyModel::text_of(std::span(model.tokens).first(1))}));
  // One token uses three experts in each of four layers.
  const auto plan = json_of(model.command("plan", {"--expert-slots", "12", "--heat", heat, "--json"}));
  EXPECT_EQ(plan.at("stages")[0].at("ranks")[0].at("hit_rate"), 1);
}

TEST(PlanCommand, WritesAHostfileAndAPageThatNeedsNothingElse) {
  const TemporaryFolder folder;
  const Outcome done = run_to_end(plan_command("--cluster two-v100-nodes --experts fp8 --tp 4 --pp 2 --trunk int8") +
                                  Words{"--out", folder.path() / "p", "--html", folder.path() / "p.html"} +
                                  Words{"--expert-slots", "99999"});
  ASSERT_EQ(done.status, 0) << done.err;
  EXPECT_THAT(words_of(read_file(folder.path() / "p.hosts", kMiB)), testing::Contains("node2").Times(4));
  EXPECT_THAT(read_file(folder.path() / "p.html", kMiB),
              AllOf(HasSubstr("node2"), HasSubstr("expert slots"), Not(HasSubstr("src=")), Not(HasSubstr("href="))));
}

TEST(PlanCommand, TakesTheConstantsThatBenchMeasured) {
  const TinyModel model("qwen4_exp");
  const std::string file = model.folder.path() / "cpu.toml";
  EXPECT_GE(json_of(model.command("bench", {"--calibrate", file, "--json"})).at("settings").size(), 8);
  const auto plan = json_of(model.command("plan", {"--device-file", file, "--json"}));
  EXPECT_EQ(plan.at("predicted").at("basis"), "measured kernels");
}

TEST(PlanCommand, TakesTheHostsRatesThatBenchMeasured) {
  const TinyModel model("qwen4_exp");
  const std::string file = model.folder.path() / "host.toml";
  const auto timed = json_of(model.command("bench", {"--calibrate-host", file, "--json"})).at("host");
  Catalogue catalogue;
  catalogue.add(read_file(file, kMiB), file);
  ASSERT_EQ(catalogue.host().expert_rates.size(), kTimedExpertFormats.size());
  for (const auto& [name, rates] : catalogue.host().expert_rates)
    EXPECT_NEAR(rates.rows / 1e9 / timed.at("experts_gb_s").at(name).at(1).get<double>(), 1, 1e-3) << name;
  EXPECT_TRUE(json_of(model.command("plan", {"--device-file", file, "--json"})).at("fits"));
}

TEST(Detection, APcieLinkIsAsFastAsItsSlowerEndAndItsLanes) {
  const TemporaryFolder root;
  const std::string card = "sys/bus/pci/devices/0000:3b:00.0/";
  EXPECT_EQ(pcie_generation("0000:3b:00.0", root.path()), std::nullopt);
  std::filesystem::create_directories(root.path() / card);
  root.write(card + "max_link_speed", "32.0 GT/s PCIe\n");
  root.write(card + "current_link_width", "16\n");
  EXPECT_EQ(pcie_generation("0000:3b:00.0", root.path()), 5);
  root.write(card + "../max_link_speed", "16.0 GT/s PCIe\n");
  root.write(card + "current_link_width", "4\n");
  EXPECT_EQ(pcie_generation("0000:3b:00.0", root.path()), 2);
}

}  // namespace
}  // namespace volley
