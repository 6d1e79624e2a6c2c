#include "tests/runtime/engine/requests.h"

#include <algorithm>

#include "base/random.h"

namespace volley {
namespace {

// Within the vocabulary of every recorded model.
constexpr int kTextTokens = 190;

class EditedWeights final : public WeightSource {
 public:
  using Edit = std::function<void(const StageMemory&, Backend&)>;

  EditedWeights(std::unique_ptr<WeightSource> source, Edit edit) : source_(std::move(source)), edit_(std::move(edit)) {}

  ModelSpec& spec() { return model_; }

  const ModelSpec& model() const override { return model_; }
  std::vector<FileStamp> files() const override { return source_->files(); }
  std::unique_ptr<NgramTable> ngram_table(int layer) const override { return source_->ngram_table(layer); }
  void load(const LoadTargets& targets, Backend& backend, int threads, const Progress& progress) const override {
    source_->load(targets, backend, threads, progress);
    edit_(targets.stage, backend);
  }

 private:
  std::unique_ptr<WeightSource> source_;
  Edit edit_;
  ModelSpec model_ = source_->model();
};

class ScriptedConstraint final : public Constraint {
 public:
  explicit ScriptedConstraint(std::function<Tokens(const Tokens&)> choose) : choose_(std::move(choose)) {}

  std::span<const uint32_t> allowed_after(std::span<const int32_t> guesses) override {
    mask_.clear();
    for (const int32_t token : choose_(answer_ + Tokens(guesses.begin(), guesses.end()))) {
      mask_.resize(std::max<size_t>(mask_.size(), token / 32 + 1));
      mask_[token / 32] |= 1U << (token % 32);
    }
    return mask_;
  }
  void accept(int32_t token) override { answer_.push_back(token); }

 private:
  std::function<Tokens(const Tokens&)> choose_;
  Tokens answer_;
  std::vector<uint32_t> mask_;
};

}  // namespace

Tokens random_text(uint64_t seed, int length) {
  Tokens tokens(length);
  for (int i = 0; i < length; ++i) tokens[i] = 1 + static_cast<int32_t>(random_bits(mix_bits(seed), i) % kTextTokens);
  return tokens;
}

Tokens operator+(Tokens head, const Tokens& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

Tokens first(const Tokens& tokens, int count) { return {tokens.begin(), tokens.begin() + count}; }

Request sampled(Tokens prompt, int max_tokens, uint64_t seed) {
  return {.prompt = std::move(prompt), .sampling = {.temperature = 1, .seed = seed}, .max_tokens = max_tokens};
}

std::unique_ptr<WeightSource> poisoned(std::unique_ptr<WeightSource> weights) {
  return std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory& memory, Backend& backend) {
    if (!memory.embedding || memory.embedding->first_token != kPoison) return;
    const Matrix& table = memory.embedding->table;
    backend.upload_bytes(std::vector(table.row_bytes(), std::byte{0xFF}), table.codes);
  });
}

std::unique_ptr<WeightSource> overflowing(std::unique_ptr<WeightSource> weights) {
  return std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory& memory, Backend& backend) {
    if (!memory.head) return;
    const std::span<const float> norm = memory.head->read.norm;
    backend.upload<float>(std::vector(norm.size(), 1e6F), const_cast<float*>(norm.data()));
  });
}

std::unique_ptr<WeightSource> with_ties(std::unique_ptr<WeightSource> weights) {
  return std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory& memory, Backend& backend) {
    const auto clear = [&](const Matrix& matrix) {
      backend.upload_bytes(std::vector<std::byte>(matrix.code_bytes()), matrix.codes);
    };
    for (const Layer& layer : memory.layers) {
      clear(std::get<MoeBlock>(layer.feed_forward).weights.router);
      if (const auto* attention = std::get_if<AttentionBlock>(&layer.mixer)) clear(attention->index);
    }
  });
}

std::unique_ptr<WeightSource> without_choices(std::unique_ptr<WeightSource> weights, bool indexers_choose) {
  auto edited = std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory&, Backend&) {});
  ModelSpec& model = edited->spec();
  model.moe.top_k = model.moe.experts;
  if (model.attention.indexer.heads > 0 && !indexers_choose) model.attention.indexer.budget = 2048;
  return edited;
}

std::unique_ptr<WeightSource> predictable(std::unique_ptr<WeightSource> weights) {
  return std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory& memory, Backend& backend) {
    if (!memory.head) return;
    const Matrix& head = memory.head->matrix;
    for (int row = 0; row < head.rows; ++row) {
      const int token = memory.head->first_token + row;
      if (token != 2 && token != 3) backend.zero_bytes({head.slice(row, 1).codes, head.row_bytes()});
    }
  });
}

std::unique_ptr<WeightSource> with_short_vocabulary(std::unique_ptr<WeightSource> weights, ShortVocabulary tokens) {
  auto edited = std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory&, Backend&) {});
  std::optional<DraftSpec>& draft = edited->spec().draft;
  if (!draft) throw Failure("the model has no MTP head");
  draft->vocabulary = tokens;
  return edited;
}

std::unique_ptr<WeightSource> with_poisoned_head(std::unique_ptr<WeightSource> weights) {
  return std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory& memory, Backend& backend) {
    if (!memory.draft) return;
    const Matrix& matrix = memory.draft->from_hidden;
    backend.upload_bytes(std::vector(matrix.row_bytes(), std::byte{0xFF}), matrix.codes);
  });
}

std::unique_ptr<WeightSource> tied(std::unique_ptr<WeightSource> weights) {
  return std::make_unique<EditedWeights>(std::move(weights), [](const StageMemory& memory, Backend& backend) {
    const auto clear = [&](const Matrix& matrix) {
      backend.zero_bytes({matrix.codes, matrix.rows * matrix.row_bytes()});
    };
    for (const Layer& layer : memory.layers) {
      clear(std::get<MoeBlock>(layer.feed_forward).weights.router);
      if (const auto* attention = std::get_if<AttentionBlock>(&layer.mixer)) clear(attention->index);
    }
  });
}

std::shared_ptr<Constraint> constraint_of(std::function<Tokens(const Tokens&)> choose) {
  return std::make_shared<ScriptedConstraint>(std::move(choose));
}

std::shared_ptr<Constraint> forcing(Tokens answer) {
  return constraint_of([answer = std::move(answer)](const Tokens& so_far) { return Tokens{answer.at(so_far.size())}; });
}

void Exchange::read(Seconds patience) {
  last = answer->wait(patience);
  std::ranges::copy(last.scored, std::back_inserter(scored));
  for (const OutputToken& token : last.tokens) {
    tokens.push_back(token.token);
    logprobs.push_back(token.logprob);
    alternatives.push_back(token.alternatives);
  }
}

void expect_solo_logprobs(Engine& engine, const std::list<Exchange>& exchanges) {
  // One choice of a router that flips can move a position by 0.1, so short answers count only in the pool.
  constexpr size_t kLongAnswer = 30;
  std::vector<float> all_got;
  std::vector<float> all_solo;
  for (const Exchange& exchange : exchanges) {
    if (exchange.tokens.empty() || exchange.last.finish_reason == FinishReason::kFailed) continue;
    const std::vector<float> scores = score(engine, exchange.request.prompt + exchange.tokens).logprobs;
    const auto solo = std::span(scores).last(exchange.tokens.size());
    const double difference = mean_difference(exchange.logprobs, solo);
    EXPECT_LE(difference,
              kLossless * static_cast<double>(kLongAnswer) / static_cast<double>(std::min(solo.size(), kLongAnswer)))
        << "a prompt of " << exchange.request.prompt.size() << ", cached to " << exchange.last.cached_tokens << ":\n"
        << testing::PrintToString(exchange.logprobs) << " against\n"
        << testing::PrintToString(solo);
    std::ranges::copy(exchange.logprobs, std::back_inserter(all_got));
    std::ranges::copy(solo, std::back_inserter(all_solo));
  }
  EXPECT_LE(mean_difference(all_got, all_solo), kLossless);
}

void expect_nothing_held(const SchedulerStats& stats, const Engine& engine) {
  const int saved_states = has_recurrent_state(engine) ? stats.saved_prefixes : 0;
  EXPECT_EQ(stats.waiting + stats.running, 0);
  EXPECT_EQ(stats.kv_pages_running, 0);
  EXPECT_EQ(stats.state_slots_free + saved_states, engine.plan().ranks.front().shard.state_slots);
  EXPECT_EQ(stats.kv_pages_cached > 0, stats.saved_prefixes > 0);
  EXPECT_EQ(engine.in_flight(), 0);
}

Exchange& Client::send(Request request) {
  batcher_.check(request);
  exchanges_.push_back({request, std::make_shared<RequestOutput>()});
  batcher_.add(std::move(request), exchanges_.back().answer);
  return exchanges_.back();
}

Exchange& Client::ask(Request request) {
  Exchange& exchange = send(std::move(request));
  advance_until([&] { return exchange.last.finish_reason.has_value(); });
  return exchange;
}

void Client::advance() {
  batcher_.advance();
  for (Exchange& exchange : exchanges_) {
    if (!exchange.last.finish_reason) exchange.read();
  }
}

void Client::advance_until(const std::function<bool()>& done) {
  constexpr int kMostAdvances = 50000;
  for (int count = 0; !done(); ++count) {
    if (count == kMostAdvances) throw Failure("the scheduler makes no progress");
    advance();
  }
}

void Client::finish_and_check() {
  advance_until([&] { return batcher_.idle(); });
  expect_nothing_held(stats(), engine_);
  expect_solo_logprobs(engine_, exchanges_);
}

}  // namespace volley
