#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "runtime/checkpoint/gguf/projector.h"
#include "runtime/diagnostics/benchmark.h"
#include "runtime/image/image_file.h"
#include "runtime/image/patches.h"
#include "tests/runtime/engine/requests.h"
#include "tests/support/errors.h"
#include "tests/support/vision_model.h"

namespace volley {
namespace {

using testing::HasSubstr;

constexpr int32_t kPad = 198;

// A chat of tests/data/vision, whose answer is forced to be the one that transformers scored.
struct RecordedChat {
  Request request;
  std::vector<float> logprobs;
};

enum Chats : uint8_t { kOneImage, kAnotherOfItsSize, kTwoImages };

struct SeeingModel {
  explicit SeeingModel(const std::string& model) : name(model) {
    add_vision_tower(name, folder.path());
    weights = open_checkpoint(folder.path());
  }

  RecordedChat chat(Chats which) const {
    const nlohmann::json recorded =
        nlohmann::json::parse(std::ifstream(kVisionData / name / "expected.json")).at(which);
    const Tokens answer = recorded.at("answer");
    RecordedChat chat{
        {.prompt = recorded.at("prompt"), .max_tokens = static_cast<int>(answer.size()), .constraint = forcing(answer)},
        recorded.at("logprobs")};
    const Tokens& prompt = chat.request.prompt;
    auto next = prompt.begin();
    for (const std::string picture : recorded.at("images")) {
      const auto file = std::make_shared<const std::string>(read_file(kVisionData / picture, kMiB));
      const PatchGrid grid = choose_grid(read_image_size(*file), weights->model().tower.value_or(TowerSpec{}), 64);
      EXPECT_EQ(recorded.at("grids").at(chat.request.images.size()), nlohmann::json({grid.rows, grid.cols}));
      next = std::find(next, prompt.end(), kPad);
      chat.request.images.push_back({static_cast<int>(next - prompt.begin()), grid, file, digest_image(*file)});
      next += grid.tokens();
    }
    return chat;
  }

  std::string name;
  TemporaryFolder folder;
  std::unique_ptr<WeightSource> weights;
};

// The images start inside a block of the indexer, and cross chunks.
Settings seeing(Settings settings = {}) {
  settings.context = 256;
  settings.chunk = settings.chunk.value_or(19);
  settings.vision = Vision::kOn;
  settings.image_tokens = 64;
  return settings;
}

void expect_recorded(const Exchange& exchange, const RecordedChat& chat) {
  ASSERT_EQ(exchange.last.finish_reason, FinishReason::kMaxTokens) << exchange.last.error;
  EXPECT_LT(mean_difference(exchange.logprobs, chat.logprobs), kLossless);
}

int ask_recorded(Client& client, const RecordedChat& chat) {
  const Exchange& exchange = client.ask(chat.request);
  expect_recorded(exchange, chat);
  return exchange.last.cached_tokens;
}

TEST_P(EngineTest, SeesImagesAsTransformersDoes) {
  for (const char* name : {"qwen4_exp_mtp", "qwen3_5_mtp"}) {
    const SeeingModel model(name);
    for (const auto& [tp, pp, chunk, drafts] :
         std::vector<std::array<int, 4>>{{1, 1, 19, 0}, {1, 1, 1, 0}, {1, 1, 256, 3}, {2, 1, 19, 0}, {2, 2, 7, 2}}) {
      if (on_gpu() && tp * pp > 1) continue;
      SCOPED_TRACE(testing::Message() << name << " at tp " << tp << ", pp " << pp << ", chunk " << chunk);
      run_job(*model.weights, seeing({.tp = tp, .pp = pp, .chunk = chunk, .drafts = drafts}), [&](Engine& engine) {
        Client client(engine, {.prefix_cache = false});
        for (const Chats which : {kOneImage, kAnotherOfItsSize, kTwoImages}) ask_recorded(client, model.chat(which));
        for (const RankReport& report : engine.reports()) EXPECT_EQ(report.allocated_bytes, report.planned_bytes);
      });
    }
  }
}

TEST_P(EngineTest, SeesImagesWhereRanksShareTheRowsOfTwoHalves) {
  if (on_gpu()) GTEST_SKIP() << "a GPU job here has one rank";
  const SeeingModel model("qwen4_exp_mtp");
  Plan plan = plan_job(*model.weights, seeing({.tp = 2, .chunk = 256, .sequences = 2}));
  plan.halved_rows = kFewestSharedRows;
  run_plan(*model.weights, plan, [&](Engine& engine) {
    Client client(engine, {.prefix_cache = false});
    engine.start_trace();
    for (const Chats which : {kOneImage, kTwoImages}) {
      const RecordedChat chat = model.chat(which);
      const Exchange& exchange = client.send(chat.request);
      // Short prompts share the image's steps and come first in them, so that the cut falls inside the image.
      while (!exchange.last.finish_reason) client.ask({.prompt = random_text(1, 29), .max_tokens = 1});
      expect_recorded(exchange, chat);
    }
    EXPECT_TRUE(
        std::ranges::any_of(engine.take_trace().at(0), [](const StepSpan& step) { return !step.parts.empty(); }));
  });
}

TEST_P(EngineTest, SeesImagesThroughAProjectorFile) {
  for (const char* name : {"qwen4_exp_mtp", "qwen3_5_mtp"}) {
    const SeeingModel model(name);
    const auto weights = with_projector(open_checkpoint("tests/data/models/" + model.name + "/gguf/model.gguf"),
                                        kVisionData / name / "mmproj-BF16.gguf");
    run_job(*weights, seeing({.tp = on_gpu() ? 1 : 2}), [&](Engine& engine) {
      Client client(engine);
      ask_recorded(client, model.chat(kTwoImages));
    });
  }
}

TEST_P(EngineTest, ABenchmarkTimesAnImageOnlyWithATower) {
  const SeeingModel model("qwen3_5_mtp");
  for (const Settings& settings : {seeing(), Settings{.context = 256, .vision = Vision::kOff}}) {
    run_job(*model.weights, settings, [&](Engine& engine) {
      EXPECT_EQ(benchmark(engine, {.runs = 1}).image > Seconds::zero(), settings.vision == Vision::kOn);
    });
  }
}

TEST_P(EngineTest, ThePrefixCacheTellsImagesApart) {
  const SeeingModel model("qwen4_exp_mtp");
  run_job(*model.weights, seeing({.saved_states = 40}), [&](Engine& engine) {
    Client client(engine, {.save_interval = 5});
    const RecordedChat chat = model.chat(kOneImage);
    const PromptImage& image = chat.request.images.front();
    EXPECT_EQ(ask_recorded(client, chat), 0);

    // The same tokens, with another picture behind them.
    Request other = model.chat(kOneImage).request;
    other.images = model.chat(kAnotherOfItsSize).request.images;
    const Exchange& differs = client.ask(other);
    EXPECT_EQ(differs.last.cached_tokens, image.first_token);
    EXPECT_GT(mean_difference(differs.logprobs, chat.logprobs), 10 * kLossless);
    EXPECT_EQ(client.stats().encoded_images, 2);

    EXPECT_GE(ask_recorded(client, model.chat(kOneImage)), image.end_token());
    EXPECT_EQ(client.stats().encoded_images, 2);
  });
}

TEST_P(EngineTest, TheStoreTellsImagesApartAndTheirTextGoesOnAtItsPositions) {
  const SeeingModel model("qwen4_exp_mtp");
  const int two = on_gpu() ? 1 : 2;
  const Settings settings = seeing({.tp = two, .pp = two, .saved_states = 2, .drafts = 2, .prefix_ram = 64 * kMiB});
  const int ranks = two * two;
  Plan plan =
      make_plan(model.weights->model(), settings, std::vector<RankDevice>(ranks, {"host", GetParam(), 64 * kGiB}));
  // So that every return pays.
  plan.predicted.prefill_seconds = 1000;
  const TemporaryFolder store;
  const ParkingOptions options{.store = PrefixStoreConfig{store.path()}};
  const auto fills_it = [&](Engine& engine) {
    Client client(engine);
    for (const Chats which : {kOneImage, kTwoImages}) ask_recorded(client, model.chat(which));
    client.store_prefixes();
  };
  run_plan(*model.weights, plan, fills_it, {}, options);
  const auto reads_it = [&](Engine& engine) {
    Client client(engine);
    Request other = model.chat(kOneImage).request;
    other.images = model.chat(kAnotherOfItsSize).request.images;
    EXPECT_LE(client.ask(other).last.cached_tokens, other.images.front().first_token);
    for (const Chats which : {kOneImage, kTwoImages}) {
      const RecordedChat chat = model.chat(which);
      EXPECT_GE(ask_recorded(client, chat), chat.request.images.back().end_token());
    }
    EXPECT_EQ(client.stats().encoded_images, 1);
  };
  run_plan(*model.weights, plan, reads_it, {}, options);
}

TEST_P(EngineTest, APromptResumesInsideAnImage) {
  const SeeingModel model("qwen4_exp_mtp");
  run_job(*model.weights, seeing({.saved_states = 8}), [&](Engine& engine) {
    Client client(engine);
    const RecordedChat chat = model.chat(kTwoImages);
    const Exchange& dropped = client.send(model.chat(kTwoImages).request);
    client.advance_until(
        [&] { return client.stats().rows > static_cast<uint64_t>(chat.request.images[0].first_token); });
    dropped.answer->cancel();
    ask_recorded(client, model.chat(kAnotherOfItsSize));
    EXPECT_THAT(ask_recorded(client, chat), testing::AllOf(testing::Gt(chat.request.images[0].first_token),
                                                           testing::Lt(chat.request.images[0].end_token())));
  });
}

TEST_P(EngineTest, StreamsGoOnWhileImagesAreEncoded) {
  const SeeingModel model("qwen4_exp_mtp");
  const Settings settings = seeing({.pp = on_gpu() ? 1 : 2, .sequences = 4, .drafts = 0});
  run_job(*model.weights, settings, [&](Engine& engine) {
    Client client(engine, {.prefix_cache = false});
    const Tokens alone = client.ask(sampled(random_text(1, 9), 8)).tokens;
    const Exchange& stream = client.send(sampled(random_text(1, 9), 240));
    client.advance_until([&] { return !stream.tokens.empty(); });
    std::vector<std::pair<const Exchange*, RecordedChat>> seers;
    for (const Chats which : {kTwoImages, kAnotherOfItsSize, kOneImage}) {
      const RecordedChat chat = model.chat(which);
      seers.emplace_back(&client.send(chat.request), chat);
    }
    client.advance_until([&] { return client.stats().encoded_images == 1; });
    const size_t before = stream.tokens.size();
    client.advance_until([&] { return client.stats().encoded_images == 2; });
    EXPECT_GT(stream.tokens.size(), before + 8);
    for (const auto& seer : seers) {
      client.advance_until([&] { return seer.first->last.finish_reason.has_value(); });
      expect_recorded(*seer.first, seer.second);
    }
    EXPECT_EQ(first(stream.tokens, 8), alone);
  });
}

TEST_P(EngineTest, TextIsTheSameWithATower) {
  const SeeingModel model("qwen4_exp_mtp");
  std::vector<float> without;
  run_job(*model.weights, {.context = 256, .chunk = 19}, [&](Engine& engine) {
    Client client(engine, {.prefix_cache = false});
    without = client.ask(sampled(random_text(1, 50), 20)).logprobs;
    EXPECT_THAT(message_of<BadInput>([&] { client.send(model.chat(kOneImage).request); }),
                HasSubstr("no vision tower"));
  });
  run_job(*model.weights, seeing(), [&](Engine& engine) {
    Client client(engine, {.prefix_cache = false});
    ask_recorded(client, model.chat(kOneImage));
    EXPECT_EQ(client.ask(sampled(random_text(1, 50), 20)).logprobs, without);
  });
}

TEST_P(EngineTest, ABadImageEndsOnlyItsOwnRequest) {
  const SeeingModel model("qwen3_5_mtp");
  run_job(*model.weights, seeing(), [&](Engine& engine) {
    Client client(engine);
    Request request = model.chat(kOneImage).request;
    PromptImage& image = request.images.front();
    image.file = std::make_shared<std::string>(image.file->substr(0, 200));
    EXPECT_THAT(client.ask(request).last.error, HasSubstr("cut short"));
    image.first_token += 10;
    EXPECT_THAT(message_of<BadInput>([&] { client.send(request); }), HasSubstr("ends after the prompt"));
    image.grid.rows *= 2;
    EXPECT_THAT(message_of<BadInput>([&] { client.send(request); }), HasSubstr("a tower for 64 tokens"));
    ask_recorded(client, model.chat(kOneImage));
  });
}

}  // namespace
}  // namespace volley
