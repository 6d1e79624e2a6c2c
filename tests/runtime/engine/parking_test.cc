#include "runtime/engine/parking/parking.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "base/descriptor.h"
#include "base/file.h"
#include "base/random.h"
#include "tests/runtime/engine/requests.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr const char* kModel = "qwen4_exp_mtp";
constexpr int kPrompt = 200;

class ParkingTest : public EngineTest {
 protected:
  static int two() { return on_gpu() ? 1 : 2; }

  // A device that keeps two prefixes. Its prefill is said to be slow, so that every return pays.
  static Plan plan_for(const WeightSource& weights, Settings settings = {}) {
    settings.context = settings.context.value_or(512);
    settings.saved_states = std::max(settings.saved_states, 1);
    settings.prefix_ram = settings.prefix_ram.value_or(64 * kMiB);
    const int ranks = settings.tp.value_or(1) * settings.pp.value_or(1);
    Plan plan = make_plan(weights.model(), settings, std::vector<RankDevice>(ranks, {"host", GetParam(), 64 * kGiB}));
    plan.predicted.prefill_seconds = 1000;
    return plan;
  }

  ParkingOptions with_store() {
    return {.store = PrefixStoreConfig{folder_.path()}, .notice = [this](std::string_view text) {
              const std::scoped_lock lock(mutex_);
              notices_ += text;
            }};
  }

  // One life of a server, which stops in good order.
  static void serve(const WeightSource& weights, const Plan& plan, const ParkingOptions& options,
                    const std::function<void(Client&)>& use) {
    const auto drive = [&](Engine& engine) {
      Client client(engine);
      use(client);
      client.store_prefixes();
      client.finish_and_check();
    };
    run_plan(weights, plan, drive, {}, options);
  }

  static int cached(Client& client, uint64_t text, uint8_t sender = 0) {
    Request request = sampled(random_text(text, kPrompt), 4);
    request.partition = {sender};
    return client.ask(request).last.cached_tokens;
  }

  // Leaves nothing earlier on the device.
  static void crowd_out(Client& client) {
    for (const int text : {901, 902, 903, 904}) client.ask(sampled(random_text(text, 500), 2));
  }

  std::vector<fs::path> files_ending(std::string_view ending) const {
    std::vector<fs::path> files;
    for (const fs::path& file : fs::recursive_directory_iterator(folder_.path())) {
      if (file.string().ends_with(ending)) files.push_back(file);
    }
    std::ranges::sort(files);
    return files;
  }

  TemporaryFolder folder_;
  std::mutex mutex_;
  std::string notices_;
};

INSTANTIATE_TEST_SUITE_P(Devices, ParkingTest, testing::Values("cpu", "cuda"),
                         [](const auto& run) { return run.param; });

// The drafts show whether the MTP head's pages and state came back, which no log probability does. Answers of several
// lengths end with an open speculative window, and on both sides of a page's end.
TEST_P(ParkingTest, AConversationGoesOnFromRamAndFromTheStoreAsIfItHadNeverLeft) {
  const std::vector<std::pair<const char*, Settings>> jobs{{kModel, {.tp = two(), .pp = two(), .drafts = 3}},
                                                           {kModel, {.weights = {.kv = Precision::kInt8}, .drafts = 2}},
                                                           {"qwen3_5_mtp", {.pp = two(), .drafts = 3}}};
  for (const auto& [name, settings] : jobs) {
    SCOPED_TRACE(name);
    const auto weights = predictable(without_choices(RecordedModel(name).weights, /*indexers_choose=*/true));
    const Plan plan = plan_for(*weights, settings);
    const auto greedy = [](Tokens prompt, int length) {
      return Request{.prompt = std::move(prompt), .max_tokens = length};
    };
    std::vector<Exchange> stayed;
    const auto open = [&](Client& client, int index) {
      const Exchange& opening = client.ask(greedy(random_text(index, 119), 7 + index));
      return greedy(opening.request.prompt + opening.tokens + random_text(99, 9), 30);
    };
    const auto go_on = [&](Client& client) {
      for (const Exchange& want : stayed) {
        const Exchange& got = client.ask(want.request);
        EXPECT_EQ(got.last.cached_tokens, want.last.cached_tokens);
        EXPECT_EQ(got.logprobs, want.logprobs);
        EXPECT_EQ(got.last.drafts.proposed, want.last.drafts.proposed);
        EXPECT_EQ(got.last.drafts.accepted, want.last.drafts.accepted);
      }
    };
    constexpr int kConversations = 6;
    serve(*weights, plan, {}, [&](Client& client) {
      for (int index = 0; index < kConversations; ++index) stayed.push_back(client.ask(open(client, index)));
      EXPECT_EQ(client.stats().parking.tokens_from_ram, 0);
      EXPECT_GT(client.stats().drafts.accepted, 0);
    });
    int resumed = 0;
    for (const Exchange& exchange : stayed) resumed += exchange.last.cached_tokens;
    EXPECT_GT(resumed, kConversations * 124);

    serve(*weights, plan, {}, [&](Client& client) {
      for (int index = 0; index < kConversations; ++index) open(client, index);
      crowd_out(client);
      go_on(client);
      EXPECT_EQ(client.stats().parking.tokens_from_ram, resumed);
    });
    serve(*weights, plan, with_store(), [&](Client& client) {
      for (int index = 0; index < kConversations; ++index) open(client, index);
    });
    serve(*weights, plan, with_store(), [&](Client& client) {
      go_on(client);
      EXPECT_EQ(client.stats().parking.tokens_from_store, resumed);
    });
  }
  EXPECT_EQ(notices_, "");
}

TEST_P(ParkingTest, AModelWithoutRecurrentStateComesBackByWholePages) {
  const RecordedModel model("llama");
  const Plan plan = plan_for(*model.weights, {.pp = two()});
  serve(*model.weights, plan, {}, [](Client& client) {
    cached(client, 1);
    crowd_out(client);
    EXPECT_EQ(client.ask(sampled(first(random_text(1, kPrompt), 150) + random_text(2, 30), 4)).last.cached_tokens, 128);
    EXPECT_EQ(cached(client, 1), 192) << "the first two pages from the device, and the third from RAM";
  });
  serve(*model.weights, plan, with_store(), [](Client& client) { cached(client, 1); });
  serve(*model.weights, plan, with_store(), [](Client& client) { EXPECT_EQ(cached(client, 1), 192); });
}

// The MTP head's entry for the last position of a page is made from the first token of the next.
TEST(PrefixKeys, OfAPageCoverTheNextTokenWhereThereIsState) {
  const Tokens page = random_text(1, kPageTokens);
  const Tokens one = page + Tokens{-2};
  const Tokens other = page + Tokens{1 << 30};
  EXPECT_NE(PrefixKeys({}, {}, one, true).page(0), PrefixKeys({}, {}, other, true).page(0));
  EXPECT_EQ(PrefixKeys({}, {}, one, true).tail(kPageTokens), PrefixKeys({}, {}, other, true).tail(kPageTokens));
  EXPECT_EQ(PrefixKeys({}, {}, one, false).page(0), PrefixKeys({}, {}, other, false).page(0));
}

TEST_P(ParkingTest, SharedPagesAreKeptOnce) {
  const RecordedModel model(kModel);
  const Plan plan = plan_for(*model.weights);
  serve(*model.weights, plan, with_store(), [&](Client& client) {
    for (const int text : {1, 2, 3}) client.ask(sampled(random_text(0, 270) + random_text(text, 20), 4));
    client.store_prefixes();
    const size_t tails = files_ending(".tail").size();
    EXPECT_GE(tails, 6);
    EXPECT_EQ(files_ending(".page").size(), 4);
    EXPECT_EQ(client.stats().parking.ram_used_bytes,
              (4 + tails * (1 + plan.parking.state_blocks)) * plan.ranks[0].parked.block_bytes);
  });
}

TEST_P(ParkingTest, FullRamGivesUpEarlierTurnsAndThenTheOldestConversation) {
  const RecordedModel model(kModel);
  Plan plan = plan_for(*model.weights);
  // For five conversations, each with three pages and two tails.
  plan.parking.blocks = 5 * (3 + 2 * (1 + plan.parking.state_blocks));
  serve(*model.weights, plan, {}, [&](Client& client) {
    cached(client, 1);
    Tokens history = random_text(2, 100);
    for (int turn = 0; turn < 20; ++turn) history = history + client.ask(sampled(history, 3)).tokens + Tokens{5, 6};
    EXPECT_EQ(cached(client, 1), kPrompt - 1);
    for (int text = 10; text < 22; ++text) cached(client, text);
    EXPECT_EQ(cached(client, 18), kPrompt - 1);
    EXPECT_EQ(cached(client, 1), 0);
  });
}

TEST_P(ParkingTest, NothingIsParkedThatIsFasterToReadAgainOrLargerThanTheRam) {
  const RecordedModel model(kModel);
  Plan fast = plan_for(*model.weights);
  fast.predicted.prefill_seconds = 1e-9;
  Plan small = plan_for(*model.weights);
  small.parking.blocks = small.parking.state_blocks + 1;
  for (const Plan& plan : {fast, small}) {
    serve(*model.weights, plan, with_store(), [](Client& client) {
      cached(client, 1);
      crowd_out(client);
      EXPECT_EQ(cached(client, 1), 0);
      EXPECT_EQ(client.stats().parking.prefixes, 0);
    });
  }
}

TEST(ReturnCosts, AStoreThatProvedSlowIsPassedOverForAWhile) {
  Plan plan{.ranks = {{.shard = {.limits = {.context = 32768}}, .parked = {.block_bytes = kMiB}}},
            .hosts = {{.parked_bytes = kGiB}},
            .predicted = {.prefill_seconds = 2},
            .parking = {.blocks = 1024}};
  ReturnCosts costs(plan);
  EXPECT_FALSE(costs.store_pays(100, 80, 80)) << "a state outweighs a few tokens";
  EXPECT_TRUE(costs.store_pays(10, 3, 3)) << "a short read leaves the device to others";
  EXPECT_TRUE(costs.store_pays(32768, 600, 600));
  for (int read = 0; read < 5; ++read) costs.note_read(600, Seconds{10});
  EXPECT_FALSE(costs.store_pays(32768, 600, 600));
  EXPECT_TRUE(costs.ram_pays(32768, 600));
  int refusals = 0;
  while (refusals < 100 && !costs.store_pays(32768, 600, 600)) ++refusals;
  EXPECT_LT(refusals, 100);
}

TEST_P(ParkingTest, TheStoreHasATurnBeforeTheJobStopsAndASpareAfterwards) {
  const RecordedModel model(kModel);
  const Plan plan = plan_for(*model.weights, {.saved_states = 8});
  const auto with_system_prompt = [](uint64_t text) {
    Request request = sampled(random_text(0, 100) + random_text(text, 100), 300);
    request.boundaries = {100, 195};
    return request;
  };
  const auto dies_while_answering = [&](Engine& engine) {
    Client client(engine);
    const Exchange& exchange = client.send(with_system_prompt(1));
    client.advance_until([&] { return !exchange.tokens.empty(); });
    EXPECT_TRUE(engine.parking()->finish_disk_jobs(kDefaultTimeout));
  };
  run_plan(*model.weights, plan, dies_while_answering, {}, with_store());
  const auto resumes_at = [&](uint64_t text, int length) {
    serve(*model.weights, plan, with_store(), [&](Client& client) {
      Request request = with_system_prompt(text);
      request.max_tokens = 4;
      EXPECT_EQ(client.ask(request).last.cached_tokens, length);
    });
  };
  resumes_at(1, 195);
  resumes_at(2, 0);
  resumes_at(3, 100);
}

TEST_P(ParkingTest, AStoredPrefixServesOnlyTheSameWeightsSettingsLayoutBuildAndPartition) {
  const RecordedModel model(kModel);
  const auto finds = [&](const WeightSource& weights, const Settings& settings, uint64_t build = 0,
                         uint8_t sender = 0) {
    ParkingOptions options = with_store();
    options.build = build;
    int tokens = 0;
    serve(weights, plan_for(weights, settings), options, [&](Client& client) { tokens = cached(client, 1, sender); });
    return tokens > 0;
  };
  EXPECT_FALSE(finds(*model.weights, {}));
  EXPECT_TRUE(finds(*model.weights, {.context = 300, .chunk = 50, .sequences = 2, .saved_states = 3}));
  EXPECT_FALSE(finds(*model.weights, {}, 0, /*sender=*/1));
  EXPECT_FALSE(finds(*model.weights, {}, /*build=*/1));
  EXPECT_FALSE(finds(*model.weights, {.weights = {.trunk = Precision::kInt8, .trunk_group = 0}}));
  EXPECT_FALSE(finds(*model.weights, {.drafts = 0}));
  const RecordedModel stretched(kModel);
  stretched.weights->stretch_context({.factor = 2});
  EXPECT_FALSE(finds(*stretched.weights, {}));
  if (!on_gpu()) {
    EXPECT_FALSE(finds(*model.weights, {.pp = 2}));
    EXPECT_FALSE(finds(*model.weights, {.tp = 2}));
  }

  const TemporaryFolder copy;
  fs::copy(fs::path("tests/data/models") / kModel, copy.path());
  finds(*open_checkpoint(copy.path()), {});
  EXPECT_TRUE(finds(*open_checkpoint(copy.path()), {}));
  const fs::path tensors = copy.path() / "model.safetensors";
  std::string bytes = read_file(tensors, kGiB);
  bytes[bytes.size() - 4] ^= 1;
  copy.write("model.safetensors", bytes);
  EXPECT_FALSE(finds(*open_checkpoint(copy.path()), {}));
  EXPECT_EQ(notices_, "");
}

TEST_P(ParkingTest, ABadFileOfOneRankCostsOnePrefill) {
  const RecordedModel model(kModel);
  const Plan plan = plan_for(*model.weights, {.tp = two(), .pp = two()});
  const auto flip = [](const fs::path& file, size_t at) {
    std::string bytes = read_file(file, kGiB);
    bytes[at] ^= 1;
    std::ofstream(file, std::ios::binary) << bytes;
  };
  const std::vector<std::pair<const char*, std::function<void(const fs::path&)>>> harms{
      {"a bit of its contents", [&](const fs::path& file) { flip(file, fs::file_size(file) - 1); }},
      {"its version", [&](const fs::path& file) { flip(file, 12); }},
      {"its window", [&](const fs::path& file) { flip(file, 16); }},
      {"cut short", [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); }},
      {"empty", [](const fs::path& file) { fs::resize_file(file, 0); }},
      {"too long", [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) + 1); }},
      {"another part's",
       [&](const fs::path& file) {
         std::vector<fs::path> alike = files_ending(file.string().substr(file.string().rfind('-')));
         std::erase(alike, file);
         fs::copy_file(alike.at(0), file, fs::copy_options::overwrite_existing);
       }},
      {"a pipe", [](const fs::path& file) { ASSERT_TRUE(fs::remove(file) && mkfifo(file.c_str(), S_IRWXU) == 0); }},
      {"missing", [](const fs::path& file) { fs::remove(file); }}};
  serve(*model.weights, plan, with_store(), [](Client& client) { cached(client, 1); });
  for (size_t index = 0; index < harms.size(); ++index) {
    SCOPED_TRACE(harms[index].first);
    const std::string ending = fmt::format("-{}.{}", plan.ranks.size() - 1, index % 2 == 0 ? "tail" : "page");
    serve(*model.weights, plan, with_store(), [&](Client& client) {
      harms[index].second(files_ending(ending).at(0));
      EXPECT_EQ(cached(client, 1), 0);
      EXPECT_EQ(client.stats().parking.failed_reads, 1);
    });
    EXPECT_THAT(std::exchange(notices_, {}), HasSubstr(index + 1 < harms.size() ? "1 are damaged" : "1 are missing"));
    serve(*model.weights, plan, with_store(), [](Client& client) { EXPECT_EQ(cached(client, 1), kPrompt - 1); });
  }
}

// Makes every write past the first bytes of a file fail, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

TEST_P(ParkingTest, AFullDiskLeavesNoFileAndRamStillServes) {
  const RecordedModel model(kModel);
  const Plan plan = plan_for(*model.weights, {.pp = two()});
  serve(*model.weights, plan, with_store(), [&](Client& client) {
    {
      const FileSizeLimit full(20);
      cached(client, 1);
      crowd_out(client);
      client.store_prefixes();
    }
    EXPECT_GT(client.stats().parking.failed_writes, 0);
    EXPECT_THAT(files_ending(""), testing::SizeIs(2)) << "the folder and its lock";
    EXPECT_EQ(cached(client, 1), kPrompt - 1);
    cached(client, 2);
  });
  EXPECT_THAT(notices_, HasSubstr("cannot write"));
  serve(*model.weights, plan, with_store(), [](Client& client) { EXPECT_EQ(cached(client, 2), kPrompt - 1); });
}

TEST_P(ParkingTest, RequestsAndReadsGoOnWhileWritesAreStuck) {
  const RecordedModel model(kModel);
  const Plan plan = plan_for(*model.weights, {.pp = two()});
  serve(*model.weights, plan, with_store(), [](Client& client) { cached(client, 1); });
  const size_t tails = files_ending(".tail").size();
  serve(*model.weights, plan, with_store(), [&](Client& client) {
    const Descriptor lock(open(files_ending("usage").at(0).c_str(), O_RDWR | O_CLOEXEC));
    ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
    cached(client, 2);
    EXPECT_EQ(cached(client, 1), kPrompt - 1);
    EXPECT_EQ(files_ending(".tail").size(), tails);
  });
  EXPECT_GT(files_ending(".tail").size(), tails);
  EXPECT_EQ(notices_, "");
}

TEST_P(ParkingTest, ARequestGivesUpOnARankThatNeverEndsItsReadWhoseBlocksStayTaken) {
  const RecordedModel model(kModel);
  const Plan plan = plan_for(*model.weights);
  serve(*model.weights, plan, with_store(), [](Client& client) { cached(client, 1); });
  const auto drive = [](Engine& engine) {
    Parking& parking = *engine.parking();
    const Tokens tokens = random_text(1, kPrompt - 1);
    const PrefixQuery query{.tokens = tokens, .recurrent = true};
    const std::shared_ptr<DiskJob> read = std::const_pointer_cast<DiskJob>(parking.fetch(query));
    ASSERT_TRUE(read && read->pending());
    EXPECT_EQ(parking.fetch(query), read);
    ++read->ranks_left;
    wait_until([&] { return parking.poll(), read->ranks_left == 1; }, kDefaultTimeout, "the read");
    EXPECT_TRUE(read->pending());
    read->patience = {};
    Client client(engine);
    EXPECT_EQ(cached(client, 1), 0);
    EXPECT_GT(read.use_count(), 1);
    client.finish_and_check();
  };
  run_plan(*model.weights, plan, drive, {}, with_store());
}

TEST_P(ParkingTest, APrefixWithBadValuesLeavesRamAndTheStore) {
  const RecordedModel model(kModel);
  const auto bad = poisoned(RecordedModel(kModel).weights);
  const Plan plan = plan_for(*bad);
  const Request request = sampled(random_text(1, 50) + Tokens{kPoison} + random_text(2, 100), 4);
  serve(*bad, plan, with_store(), [&](Client& client) {
    cached(client, 3);
    EXPECT_EQ(client.ask(request).last.finish_reason, FinishReason::kFailed);
  });
  // The same files give the same keys, so what the fault left would be found now.
  serve(*model.weights, plan, with_store(), [&](Client& client) {
    EXPECT_EQ(client.ask(request).last.finish_reason, FinishReason::kMaxTokens);
    EXPECT_EQ(client.stats().parking.tokens_from_store, 0);
  });

  // A job that dies before it sees the logits leaves them, and the next one starts over without them.
  const Request other = sampled(Tokens{kPoison} + random_text(4, 100), 4);
  const auto dies = [&](Engine& engine) {
    Client client(engine);
    client.send(other);
    client.advance();
    EXPECT_TRUE(engine.parking()->finish_disk_jobs(kDefaultTimeout));
  };
  run_plan(*bad, plan, dies, {}, with_store());
  for (const int cached_tokens : {0, 100}) {
    serve(*model.weights, plan, with_store(), [&](Client& client) {
      const Exchange& exchange = client.ask(other);
      EXPECT_EQ(exchange.last.finish_reason, FinishReason::kMaxTokens);
      EXPECT_EQ(exchange.last.cached_tokens, cached_tokens);
      EXPECT_EQ(client.stats().parking.tokens_from_store, 100);
    });
  }
}

// Everything is short: slots, pages, RAM and the store, which two servers share.
TEST_P(ParkingTest, ConversationsThatCrowdEachOtherOutGetTheirOwnAnswers) {
  for (const char* name : {kModel, "llama"}) {
    SCOPED_TRACE(name);
    const auto weights = without_choices(RecordedModel(name).weights);
    Plan plan = plan_for(*weights, {.pp = two(), .chunk = 48, .sequences = 3});
    const size_t block_bytes = plan.hosts[0].parked_bytes / plan.parking.blocks;
    plan.parking.blocks = 16 + 6 * (1 + plan.parking.state_blocks);
    plan.hosts[0].parked_bytes = block_bytes * plan.parking.blocks;
    ParkingOptions options = with_store();
    options.store = PrefixStoreConfig{folder_.path(), 6 * plan.hosts[0].parked_bytes};
    const auto server = [&](uint64_t seed) {
      const auto drive = [&](Engine& engine) {
        Client client(engine, {.save_interval = 128, .kv_pages = 10});
        std::vector<Tokens> histories(9);
        for (size_t index = 0; index < histories.size(); ++index) {
          histories[index] = random_text(index % 2, 70) + random_text(10 + index, 70);
        }
        for (uint64_t round = 0; round < 12; ++round) {
          std::vector<std::pair<Tokens*, const Exchange*>> open;
          for (uint64_t index = 0; index < 3; ++index) {
            Tokens& history = histories[3 * (random_bits(seed, 3 * round + index) % 3) + index];
            open.emplace_back(&history, &client.send(sampled(history, 12, round)));
            client.advance();
          }
          if (round % 4 == 3) open.back().second->answer->cancel();
          client.advance_until([&] { return client.stats().running + client.stats().waiting == 0; });
          for (const auto& [history, exchange] : open) *history = *history + exchange->tokens + random_text(round, 9);
          if (round % 3 == 2) client.store_prefixes();
        }
        const ParkingStats stats = client.stats().parking;
        EXPECT_GT(stats.tokens_from_ram + stats.tokens_from_store, 0);
        client.finish_and_check();
      };
      run_plan(*weights, plan, drive, {}, options);
    };
    // A GPU captures graphs for one job at a time.
    std::jthread other(server, 1);
    if (on_gpu()) other.join();
    server(2);
  }
  EXPECT_THAT(notices_, testing::Not(testing::ContainsRegex("[1-9][0-9]* are damaged")));
}

}  // namespace
}  // namespace volley
