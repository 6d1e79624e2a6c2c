#include <gmock/gmock.h>

#include "runtime/engine/scheduler/save_points.h"
#include "tests/runtime/engine/requests.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::Pair;

// A chat as a template renders it: each answer has an opening, which history spells another way.
class Chat {
 public:
  explicit Chat(uint64_t seed, Tokens system = {}) : seed_(seed), history_(std::move(system)) {}

  // Returns how many tokens of the prompt had to be read.
  int ask(Client& client, int question_tokens, bool keeps_answer = false) {
    boundaries_.push_back(static_cast<int>(history_.size()));
    history_ = history_ + random_text(seed_ += 1000, question_tokens);
    boundaries_.push_back(static_cast<int>(history_.size()));
    Request request = sampled(history_ + Tokens{191, 192, 193}, kAnswerTokens, seed_);
    request.boundaries = boundaries_;
    const uint64_t rows_before = client.stats().rows;
    const Exchange& exchange = client.ask(request);
    history_ =
        keeps_answer ? request.prompt + exchange.tokens : history_ + Tokens{191, 194} + first(exchange.tokens, 5);
    const int read = static_cast<int>(request.prompt.size()) - exchange.last.cached_tokens;
    EXPECT_EQ(client.stats().rows - rows_before,
              read + kAnswerTokens - 1 + exchange.last.drafts.proposed - exchange.last.drafts.accepted);
    return read;
  }

 private:
  static constexpr int kAnswerTokens = 12;

  uint64_t seed_;
  Tokens history_;
  std::vector<int> boundaries_;
};

TEST_P(EngineTest, AFollowUpCostsOnlyItsNewTokens) {
  const Settings settings{.pp = on_gpu() ? 1 : 2, .context = 1024, .chunk = 50, .saved_states = 8};
  const auto converse = [&](Engine& engine) {
    Client client(engine);
    // The first answer opens in the middle of a page and of an indexer's block, and then at the end of both.
    for (const int length : {197, 7, 2 * kPageTokens}) {
      for (const bool interrupted : {false, true}) {
        SCOPED_TRACE(length);
        Chat chat(length + (interrupted ? 1 : 0));
        EXPECT_EQ(chat.ask(client, length), length + 3);
        if (interrupted) Chat(length + 2).ask(client, 90);
        EXPECT_EQ(chat.ask(client, 20, /*keeps_answer=*/true), 7 + 20 + 3) << "after a rewritten answer";
        if (interrupted) Chat(length + 3).ask(client, 90);
        EXPECT_EQ(chat.ask(client, 20), 1 + 20 + 3) << "after the answer as it was";
      }
    }
    client.finish_and_check();
  };
  for (const char* name : {"qwen4_exp", "qwen4_exp_mtp"}) {
    SCOPED_TRACE(name);
    run_job(*RecordedModel(name).weights, settings, converse);
  }
}

TEST_P(EngineTest, AFollowUpResumesInAPoolOfOneContextWithOneSavedState) {
  const RecordedModel model("qwen3_5");
  run_job(*model.weights, {.context = 3 * kPageTokens, .saved_states = 1}, [&](Engine& engine) {
    Client client(engine);
    Chat chat(1);
    chat.ask(client, 100);
    for (int turn = 0; turn < 7; ++turn) EXPECT_EQ(chat.ask(client, 3), 7 + 3 + 3) << turn;
    client.finish_and_check();
  });
}

TEST_P(EngineTest, ConversationsInTurnKeepTheirStatesAndTheirSystemPrompt) {
  const RecordedModel model("qwen3_5");
  run_job(*model.weights, {.context = 1024, .sequences = 4, .saved_states = 8}, [&](Engine& engine) {
    Client client(engine);
    const Tokens system = random_text(99, 100);
    std::vector<Chat> chats;
    for (int seed = 0; seed < 4; ++seed) {
      EXPECT_EQ(chats.emplace_back(seed, system).ask(client, 40), seed == 0 ? 143 : 43);
    }
    for (int round = 0; round < 4; ++round) {
      for (Chat& chat : chats) EXPECT_EQ(chat.ask(client, 40), 7 + 43) << round;
    }
    EXPECT_EQ(Chat(5, system).ask(client, 40), 43);
    client.finish_and_check();
  });
}

TEST_P(EngineTest, AnEditResumesAtAnIntervalAndIsSavedWhereItForks) {
  const RecordedModel model("qwen3_5_moe");
  run_job(*model.weights, {.context = 1024, .chunk = 30, .saved_states = 8}, [&](Engine& engine) {
    Client client(engine, {.save_interval = 100});
    const Tokens text = random_text(1, 350);
    const auto cached = [&](const Tokens& prompt) { return client.ask(sampled(prompt, 10)).last.cached_tokens; };
    EXPECT_EQ(cached(text), 0);
    EXPECT_EQ(cached(text), 349);
    EXPECT_EQ(cached(first(text, 270) + Tokens(20, 191)), 200);
    EXPECT_EQ(cached(first(text, 270) + Tokens(20, 192)), 270);
    client.finish_and_check();
  });
}

TEST_P(EngineTest, WithoutRecurrentStateAnyCommonPrefixServes) {
  const RecordedModel model("llama");
  run_job(*model.weights, {.context = 16 * kPageTokens}, [&](Engine& engine) {
    Client client(engine);
    const Tokens text = random_text(1, 200);
    const auto cached = [&](const Tokens& prompt) { return client.ask(sampled(prompt, 10)).last.cached_tokens; };
    EXPECT_EQ(cached(text), 0);
    for (const int common : {1, 63, 64, 65, 170}) EXPECT_EQ(cached(first(text, common) + Tokens{191, 192}), common);
    EXPECT_EQ(cached(text), 199);
    // All pages but two go to another prompt, and the text loses its end only.
    cached(Tokens(14 * kPageTokens - 20, 193));
    EXPECT_EQ(cached(text), 2 * kPageTokens);
    client.finish_and_check();
  });
}

TEST_P(EngineTest, RequestsThatArriveTogetherReadTheirCommonPrefixOnce) {
  for (const char* name : {"qwen4_exp", "llama"}) {
    SCOPED_TRACE(name);
    const auto weights = without_choices(RecordedModel(name).weights);
    const Settings settings{.pp = on_gpu() ? 1 : 2, .context = 512, .chunk = 48, .sequences = 4, .saved_states = 4};
    run_job(*weights, settings, [&](Engine& engine) {
      Client client(engine);
      for (int i = 0; i < 4; ++i) client.send(sampled(random_text(1, 300) + Tokens(20, 191 + i), 30));
      client.advance_until([&] { return client.stats().running == 4; });
      EXPECT_EQ(client.stats().cached_tokens, 3 * 300);
      EXPECT_EQ(client.stats().kv_pages_running, 4 + 4 * 2);
      client.finish_and_check();
    });
  }
}

TEST_P(EngineTest, ASpoiledPrefixIsDroppedAndFailsNobody) {
  for (const char* name : {"qwen4_exp", "llama"}) {
    SCOPED_TRACE(name);
    const auto weights = poisoned(RecordedModel(name).weights);
    run_job(*weights, {.context = 256, .saved_states = 2}, [&](Engine& engine) {
      Client client(engine);
      const auto ask = [&] {
        return client.ask({.prompt = random_text(1, 100), .max_tokens = 30, .constraint = forcing(random_text(2, 30))})
            .last;
      };
      ask();
      for (int slot = 0; slot < 3; ++slot) {
        Sequence intruder{.tokens = Tokens(256, kPoison), .slot = slot, .pages = {0, 1, 2, 3}};
        Step step;
        step.add(intruder, 256);
        engine.run(step);
      }
      const OutputUpdate second = ask();
      EXPECT_EQ(second.finish_reason, FinishReason::kMaxTokens) << second.error;
      EXPECT_EQ(second.cached_tokens, 0);
      EXPECT_EQ(ask().cached_tokens, 99);
      client.finish_and_check();
    });
  }
}

TEST_P(EngineTest, APrefixServesOnlyItsOwnPartition) {
  for (const char* name : {"qwen4_exp", "llama"}) {
    SCOPED_TRACE(name);
    run_job(*RecordedModel(name).weights, {.context = 512, .sequences = 2, .saved_states = 8}, [&](Engine& engine) {
      Client client(engine);
      const auto from = [](uint8_t sender, uint64_t text) {
        Request request = sampled(random_text(text, 300), 2);
        request.partition = {sender};
        return request;
      };
      EXPECT_EQ(client.ask(from(1, 1)).last.cached_tokens, 0);
      EXPECT_EQ(client.ask(from(2, 1)).last.cached_tokens, 0);
      EXPECT_EQ(client.ask(from(2, 1)).last.cached_tokens, 299);

      // Waiting for a prompt that another is still reading would give it away too.
      client.send(from(1, 2));
      const Exchange& stranger = client.send(from(2, 2));
      client.advance();
      EXPECT_EQ(client.stats().running, 2);
      client.finish_and_check();
      EXPECT_EQ(stranger.last.cached_tokens, 0);
    });
  }
}

TEST(SavePoints, AreFewHoweverManyTurnsAPromptHas) {
  const std::vector<int> boundaries{100, 200, 300, 400, 500, 600};
  EXPECT_THAT(choose_save_points(605, boundaries, {}),
              ElementsAre(Pair(100, Worth::kSpare), Pair(500, Worth::kSpare), Pair(600, Worth::kTurn)));
  EXPECT_THAT(choose_save_points(605, boundaries, {.length = 490, .known = 490}), ElementsAre(Pair(600, Worth::kTurn)));
  EXPECT_THAT(choose_save_points(605, boundaries, {.length = 600, .known = 604}), ElementsAre());
  EXPECT_THAT(choose_save_points(700, boundaries, {.length = 100, .known = 304}),
              ElementsAre(Pair(300, Worth::kLikely), Pair(600, Worth::kTurn), Pair(699, Worth::kTurn)));
  EXPECT_THAT(choose_save_points(1, {}, {}), ElementsAre());
}

TEST(SequenceMemory, ThinsOutTheIntervalsOfALongPromptEvenly) {
  SequenceMemory memory(100, 5, /*recurrent=*/true, /*parking=*/nullptr);
  Sequence sequence{.tokens = random_text(1, 3300)};
  ASSERT_TRUE(memory.start(sequence, {}, {}));
  for (sequence.processed = 100; sequence.processed <= 3200; sequence.processed += 100) {
    memory.save(sequence, Worth::kSpare, {});
  }
  for (int length = 1; length <= 3300; ++length) {
    ASSERT_LE(length - memory.find(first(sequence.tokens, length), {}).length, 1600);
  }
}

}  // namespace
}  // namespace volley
