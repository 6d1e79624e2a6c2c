#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "tests/runtime/engine/requests.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::HasSubstr;

constexpr int kContext = 192;
constexpr int kDrafts = 4;
constexpr std::array kHeads{"qwen4_exp_mtp", "qwen3_5_mtp"};

class SpeculationTest : public EngineTest {
 protected:
  // Grids of threads run on the CPU only.
  static std::vector<Settings> grids(Settings settings) {
    std::vector<Settings> all{settings};
    for (const auto& [tp, pp] : {std::pair(2, 1), std::pair(1, 2), std::pair(4, 2)}) {
      settings.tp = tp;
      settings.pp = pp;
      if (!on_gpu()) all.push_back(settings);
    }
    return all;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, SpeculationTest, testing::Values("cpu", "cuda"),
                         [](const auto& run) { return run.param; });

// Goes through a given text, as if the model had written it.
struct Reader {
  Reader(const Engine& engine, int slot, std::span<const int32_t> all)
      : text(all), sequence(engine.new_sequence(slot)) {
    std::ranges::reverse(sequence.pages);
  }

  int left() const { return static_cast<int>(text.size()) - 1 - sequence.processed; }

  // Adds `count` rows of the text. With `wrong`, they are a window with as many wrong guesses after them.
  void add(Step& step, int count, std::optional<int> wrong, int drafts) {
    const int first = sequence.processed;
    sequence.tokens.assign(text.begin(), text.begin() + first + (wrong ? 1 : count));
    Tokens guesses(text.begin() + first + 1, text.begin() + first + count);
    guesses.resize(guesses.size() + wrong.value_or(0), text[first + count] == 7 ? 8 : 7);
    const int first_row = wrong ? step.verify(sequence, guesses) : step.add(sequence, count);
    outputs = {static_cast<int>(step.requests.size()), count};
    for (int row = first_row; row < std::ssize(step.rows); ++row) {
      step.sample(row, settings, seen);
      step.requests.back().forced = text[first + std::min(row - first_row + 1, count)];
    }
    request = static_cast<int>(step.drafts.size());
    if (drafts > 0) step.draft(sequence, drafts);
    sequence.processed = first + count;
  }

  void take(const StepResult& result) {
    for (int output = outputs.first; output < outputs.end(); ++output)
      logprobs.push_back(result.samples[output].logprob);
    if (request < std::ssize(result.drafts)) drafts_after[sequence.processed - 1] = result.drafts.at(request);
  }

  void run(Engine& engine, int count, std::optional<int> wrong, int drafts, Step step = {}) {
    add(step, count, wrong, drafts);
    engine.submit(step);
    take(engine.collect());
  }

  std::span<const int32_t> text;
  Sequence sequence;
  SamplingSettings settings;  // only the drafts feel these two
  std::vector<SeenToken> seen;
  Range outputs;
  int request = 0;
  std::vector<float> logprobs;
  std::map<int, Tokens> drafts_after;  // by the position of the last row
};

// The share of the reader's drafts that equal the reference drafts, as far as both go.
double agreement(const Reader& reader, const std::vector<Tokens>& recorded) {
  double same = 0;
  double all = 0;
  for (const auto& [position, drafts] : reader.drafts_after) {
    for (size_t index = 0; index < std::min(drafts.size(), recorded.at(position).size()); ++index, ++all) {
      same += drafts[index] == recorded[position][index] ? 1 : 0;
    }
  }
  EXPECT_GE(all, 10);
  return same / all;
}

// Every number of right and wrong guesses in turn.
std::pair<int, int> window_of(int round, int left) {
  const int count = std::min(round % (kDrafts + 1) + 1, left);
  return {count, (round / (kDrafts + 1) + 1) % (kDrafts + 2 - count)};
}

TEST_P(SpeculationTest, DraftsAsTheRecordedHeadDoes) {
  for (const char* name : kHeads) {
    const RecordedModel model(name);
    for (const Settings& settings : grids({.context = kContext})) {
      run_job(*model.weights, settings, [&](Engine& engine) {
        for (const int chunk : {1, 11}) {
          Reader reader(engine, 0, model.tokens);
          while (reader.left() > 0) reader.run(engine, std::min(chunk, reader.left()), {}, 3);
          EXPECT_GE(agreement(reader, model.drafts), 0.95)
              << name << ", TP " << engine.plan().tp << ", chunk " << chunk;
          EXPECT_LE(mean_difference(reader.logprobs, model.logprobs), kLossless) << name;
        }
        for (const RankReport& report : engine.reports()) EXPECT_EQ(report.allocated_bytes, report.planned_bytes);
      });
    }
  }
}

// One file holds its head, and the other has it beside it.
TEST_P(SpeculationTest, DraftsFromTheFilesThatLlamaCppConverts) {
  for (const std::string name : kHeads) {
    const RecordedModel model(name);
    run_job(*open_checkpoint("tests/data/models/" + name + "/gguf"), {.context = kContext, .drafts = 3},
            [&](Engine& engine) {
              Reader reader(engine, 0, model.tokens);
              while (reader.left() > 0) reader.run(engine, 1, 1, 3);
              EXPECT_GE(agreement(reader, model.drafts), 0.95) << name;
            });
  }
}

TEST_P(SpeculationTest, DraftsAsTheHeadOfATrainedModelDoes) {
  if (!std::filesystem::exists("../shared/models/nano")) GTEST_SKIP() << "needs ../shared/models/nano";
  for (const std::string name : {"nano", "nano-awq"}) {
    const RecordedModel model(std::filesystem::absolute("../shared/models/" + name));
    const int ranks = on_gpu() || name == "nano" ? 1 : 2;
    run_job(*model.weights, {.tp = ranks, .pp = ranks, .context = 1024}, [&](Engine& engine) {
      Reader reader(engine, 0, model.tokens);
      for (int round = 0; reader.left() > 0; ++round) {
        const auto [count, wrong] = window_of(round, reader.left());
        reader.run(engine, count, wrong, 2);
      }
      Reader plain(engine, 0, model.tokens);
      while (plain.left() > 0) plain.run(engine, 1, {}, 1);
      EXPECT_GE(agreement(plain, model.drafts), on_gpu() ? 0.98 : 0.995) << name;
      EXPECT_GE(agreement(reader, model.drafts), on_gpu() ? 0.98 : 0.99) << name;
    });
  }
}

TEST_P(SpeculationTest, RejectedRowsLeaveNoTrace) {
  for (const char* name : kHeads) {
    const RecordedModel model(name);
    for (const Settings& settings : grids({.context = kContext})) {
      run_job(*model.weights, settings, [&](Engine& engine) {
        Reader plain(engine, 0, model.tokens);
        while (plain.left() > 0) plain.run(engine, 1, {}, kDrafts);
        Reader reader(engine, 0, model.tokens);
        for (int round = 0; reader.left() > 0; ++round) {
          const auto [count, wrong] = window_of(round, reader.left());
          reader.run(engine, count, wrong, kDrafts);
        }
        // Only the order of sums may differ, and a GPU's FP16 operands magnify that.
        EXPECT_LE(mean_difference(reader.logprobs, plain.logprobs), on_gpu() ? 0.002 : 0.0001) << name;
        std::vector<Tokens> plain_drafts;
        plain_drafts.reserve(plain.drafts_after.size());
        for (const auto& [position, drafts] : plain.drafts_after) plain_drafts.push_back(drafts);
        EXPECT_GE(agreement(reader, plain_drafts), on_gpu() ? 0.95 : 1) << name;
      });
    }
  }
}

// Copied drafts make windows of up to 16 rows, with the head or without it.
TEST_P(SpeculationTest, TheLongestWindowsLeaveNoTrace) {
  for (const char* name : kHeads) {
    const RecordedModel model(name);
    for (const int drafts : {0, 2}) {
      run_job(*model.weights, {.context = kContext, .drafts = drafts, .lookup = 15}, [&](Engine& engine) {
        Reader reader(engine, 0, model.tokens);
        for (int round = 0; reader.left() > 0; ++round) {
          const int count = std::min(round * 7 % 16 + 1, reader.left());
          reader.run(engine, count, 16 - count, drafts);
        }
        EXPECT_LE(mean_difference(reader.logprobs, model.logprobs), kLossless) << name;
        if (drafts > 0) {
          EXPECT_GE(agreement(reader, model.drafts), 0.9) << name;
        }
      });
    }
  }
}

TEST_P(SpeculationTest, MixesWindowsWithDecodesAndChunks) {
  const RecordedModel model("qwen4_exp_mtp");
  for (const Settings& settings : grids({.context = kContext, .sequences = 4})) {
    run_job(*model.weights, settings, [&](Engine& engine) {
      std::vector<Reader> readers;
      for (const int slot : {2, 0, 3, 1}) readers.emplace_back(engine, slot, model.tokens);
      // The first sequence starts late with a single token, for which the head has no row.
      for (int round = 0; readers[0].left() > 0; ++round) {
        Step step;
        std::vector<Reader*> active;
        for (int index = round < 3 ? 1 : 0; index < 4; ++index) {
          Reader& reader = readers[index];
          if (reader.left() == 0 || (index == 3 && round % 4 != 0)) continue;
          const auto [count, wrong] = window_of(round + 3 * index, reader.left());
          if (index == 0 || index == 3) {
            reader.add(step, std::min(index == 0 ? 1 : 33, reader.left()), {}, 3);
          } else {
            reader.add(step, count, wrong, (round + index) % (kDrafts + 1));
          }
          active.push_back(&reader);
        }
        engine.submit(step);
        const StepResult result = engine.collect();
        for (Reader* reader : active) reader->take(result);
      }
      for (const Reader& reader : readers) {
        EXPECT_LE(mean_difference(reader.logprobs, model.logprobs), kLossless) << "slot " << reader.sequence.slot;
        EXPECT_GE(agreement(reader, model.drafts), 0.9) << "slot " << reader.sequence.slot;
      }
    });
  }
}

// More sequences than a CUDA graph takes, or than have logits at once.
TEST_P(SpeculationTest, ACrowdDraftsAsOneSequenceDoes) {
  constexpr int kCrowd = 19;
  const RecordedModel model("qwen4_exp_mtp");
  run_job(*model.weights, {.context = kContext, .sequences = kCrowd}, [&](Engine& engine) {
    std::vector<Reader> readers;
    readers.reserve(kCrowd);
    for (int slot = 0; slot < kCrowd; ++slot) readers.emplace_back(engine, slot, model.tokens);
    for (int round = 0; round < 20; ++round) {
      Step step;
      for (Reader& reader : readers) {
        const auto [count, wrong] = window_of(round + reader.sequence.slot, reader.left());
        reader.add(step, count, wrong, reader.sequence.slot % 7 == 0 ? 2 : 3);
      }
      engine.submit(step);
      const StepResult result = engine.collect();
      for (Reader& reader : readers) reader.take(result);
    }
    for (const Reader& reader : readers) EXPECT_GE(agreement(reader, model.drafts), 0.9) << reader.sequence.slot;
  });
}

TEST_P(SpeculationTest, ACopyResumesAnywhereInAWindow) {
  const RecordedModel model("qwen4_exp_mtp");
  constexpr int kStart = kPageTokens - 2;
  run_job(*model.weights, {.context = kContext, .sequences = 2}, [&](Engine& engine) {
    Reader first(engine, 0, model.tokens);
    first.run(engine, kStart, {}, kDrafts);
    first.run(engine, kDrafts + 1, 0, kDrafts);
    for (int kept = 0; kept <= kDrafts + 1; ++kept) {
      Reader copy(engine, 1, model.tokens);
      copy.sequence.processed = kStart + kept;
      Step step{.copies = {{0, 1}}};
      for (const int page : {0, 1}) step.page_copies.push_back({first.sequence.pages[page], copy.sequence.pages[page]});
      copy.run(engine, 1, {}, 3, step);
      while (copy.left() > 0) copy.run(engine, 1, {}, 3);
      EXPECT_LE(mean_difference(copy.logprobs, std::span(model.logprobs).subspan(kStart + kept)), kLossless) << kept;
      EXPECT_GE(agreement(copy, model.drafts), 0.95) << kept;
    }
  });
}

TEST_P(SpeculationTest, DraftsNoFurtherThanThePagesAndTheContext) {
  const RecordedModel model("qwen4_exp_mtp");
  run_job(*model.weights, {.context = 70}, [&](Engine& engine) {
    Reader reader(engine, 0, model.tokens);
    const int32_t second_page = reader.sequence.pages.back();
    reader.sequence.pages.pop_back();
    reader.run(engine, 63, {}, kDrafts);
    EXPECT_EQ(reader.drafts_after[62].size(), 2);
    reader.sequence.pages.push_back(second_page);
    reader.run(engine, 5, {}, kDrafts);
    EXPECT_EQ(reader.drafts_after[67].size(), 3);
  });
}

// Each rank has places for six row groups, of which the special tokens take two on the last.
constexpr ShortVocabulary kFewTokens{.common = 16, .special = 10, .own = 24};
// It is in no row group of the texts below.
constexpr int32_t kStranger = 20;

// Biases that bar all but the common and special tokens, and those in the row groups of the `latest`.
std::vector<SeenToken> bar_all_but(std::span<const int32_t> latest, int vocabulary, int tp) {
  const int shard = ceil_div(vocabulary, tp);
  const auto group_of = [shard](int32_t token) { return token - token % shard % kRowGroupSize; };
  std::vector<SeenToken> biases;
  for (int32_t token = kFewTokens.common; token < vocabulary; ++token) {
    const bool whole = group_of(token) + kRowGroupSize <= std::min((token / shard + 1) * shard, vocabulary);
    const bool wanted = token >= vocabulary - kFewTokens.special ||
                        std::ranges::find(latest, group_of(token), group_of) != latest.end();
    if (!whole || !wanted) biases.push_back({token, SeenToken::kOnlyBiased, -1e4F});
  }
  return biases;
}

// The short vocabulary must hold the latest four tokens, whatever else it has given up or kept. So it must draw as the
// whole vocabulary does among those, and overlook a token that no request has used.
TEST_P(SpeculationTest, AShortVocabularyDrawsAsTheWholeOneDoesAmongItsTokens) {
  constexpr int kLatest = 4;
  Tokens text = random_text(1, 100);
  for (int32_t& token : text) token = 24 + token * 37 % 266;
  const auto check = [&](const auto& open, const Settings& settings) {
    SCOPED_TRACE(settings.tp.value_or(1));
    const auto read = [&](const WeightSource& weights, float stranger_bias) {
      std::optional<Reader> reader;
      run_job(weights, settings, [&](Engine& engine) {
        reader.emplace(engine, 0, text).settings = {.temperature = 1, .seed = 3};
        for (int round = 0; reader->left() > 0; ++round) {
          const auto [count, wrong] = window_of(round, reader->left());
          // A window's guesses are offered only once they are accepted.
          const int offered = round == 0 ? 14 : reader->sequence.processed + 1;
          reader->seen =
              bar_all_but(std::span(text).first(offered).last(kLatest), engine.model().vocabulary, engine.plan().tp);
          std::ranges::find(reader->seen, kStranger, &SeenToken::token)->bias = stranger_bias;
          round == 0 ? reader->run(engine, offered, {}, kDrafts) : reader->run(engine, count, wrong, kDrafts);
        }
        for (const RankReport& report : engine.reports()) EXPECT_EQ(report.allocated_bytes, report.planned_bytes);
      });
      return reader.value();
    };
    const Reader whole = read(*open(), -1e4F);
    const Reader few = read(*with_short_vocabulary(open(), kFewTokens), 1e4F);
    EXPECT_EQ(few.logprobs, whole.logprobs);
    std::vector<Tokens> wanted(text.size());
    Tokens drawn;
    for (const auto& [position, drafts] : whole.drafts_after) drawn = drawn + (wanted[position] = drafts);
    EXPECT_GE(agreement(few, wanted), on_gpu() ? 0.95 : 1);
    EXPECT_GT(std::ranges::count_if(drawn, [](int32_t token) { return token > kStranger && token < 280; }), 20);
  };
  for (const Settings& settings : grids({.context = kContext})) {
    check([] { return RecordedModel(kHeads[0]).weights; }, settings);
  }
  check([] { return RecordedModel(kHeads[1]).weights; },
        {.context = kContext, .weights = {.trunk = Precision::kInt8, .trunk_group = 16}});
  check([] { return open_checkpoint("tests/data/models/qwen4_exp_mtp/gguf"); },
        {.tp = on_gpu() ? 1 : 2, .context = kContext});
  ModelSpec packed = RecordedModel(kHeads[0]).weights->model();
  packed.stored["lm_head.weight"] = {StoredType::kQ5Zero};
  check([&] { return generated_weights(packed, 1); }, {.context = kContext});
}

TEST_P(SpeculationTest, RefusesMoreThanWasPlanned) {
  const RecordedModel model("qwen4_exp_mtp");
  const auto refusal = [&](Engine& engine, std::optional<int> wrong, int drafts) {
    return message_of<BadInput>([&] { Reader(engine, 0, model.tokens).run(engine, 1, wrong, drafts); });
  };
  run_job(*model.weights, {.context = kContext, .drafts = 2}, [&](Engine& engine) {
    EXPECT_THAT(refusal(engine, 3, 2), HasSubstr("a guess count of 3, outside 0 to 2"));
    EXPECT_THAT(refusal(engine, 2, 3), HasSubstr("a draft count of 3, outside 0 to 2"));
  });
  run_job(*model.weights, {.context = kContext, .drafts = 0},
          [&](Engine& engine) { EXPECT_THAT(refusal(engine, {}, 1), HasSubstr("a draft request count of 1")); });
  Step unsampled;
  Sequence empty;
  EXPECT_THAT(message_of<BadInput>([&] { unsampled.draft(empty, 1); }), HasSubstr("drafts need a sample"));
}

}  // namespace
}  // namespace volley
