#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "tests/kernels/conformance.h"

namespace volley {
namespace {

constexpr int kRealVocabulary = 248320;

const std::vector<SamplingSettings> kSettings{
    {},
    {.temperature = 1},
    {.temperature = 0.3F},
    {.temperature = 5, .top_k = 1},
    {.temperature = 5, .top_k = 3},
    {.temperature = 2, .top_k = 700},
    {.temperature = 1, .top_k = 1000000},
    {.temperature = 1, .top_p = 0.43F},
    {.temperature = 2, .top_p = 0.87F},
    {.temperature = 1, .top_p = 1e-6F},
    {.temperature = 1.5F, .min_p = 0.45F},
    {.temperature = 1, .min_p = 1},
    {.temperature = 1, .top_k = 20, .top_p = 0.95F},
    {.temperature = 3, .top_k = 4, .top_p = 0.61F, .min_p = 0.1F},
    {.repetition_penalty = 1.3F},
    {.presence_penalty = 1.5F},
    {.frequency_penalty = -0.7F},
    {.temperature = 0.8F,
     .top_k = 5,
     .top_p = 0.9F,
     .repetition_penalty = 1.1F,
     .presence_penalty = 0.4F,
     .frequency_penalty = 0.3F},
};

std::string describe(const SampleRequest& request) {
  const SamplingSettings& settings = request.settings;
  return text("temperature {}, top_k {}, top_p {}, min_p {}, penalties {} {} {}, forced {}", settings.temperature,
              settings.top_k, settings.top_p, settings.min_p, settings.repetition_penalty, settings.presence_penalty,
              settings.frequency_penalty, request.forced);
}

// A few contenders, two at the ends, have about as much weight as the rest; every other one has been seen.
// Returns the seen tokens.
std::vector<SeenToken> fill_logits(Twin& twin, std::span<float> logits, bool tied) {
  const int vocabulary = static_cast<int>(logits.size());
  const float level = twin.random_below(2) == 0 ? 0.0F : -20.0F;  // a penalty depends on the sign
  twin.randomize(logits, level, 1);
  std::set<int32_t> contenders{0, vocabulary - 1};
  for (int i = 0; i < 10; ++i) contenders.insert(twin.random_below(vocabulary));
  std::vector<SeenToken> seen;
  for (const int32_t token : contenders) {
    twin.randomize(logits.subspan(token, 1), level + std::log(static_cast<float>(vocabulary)) - 1.5F, 0.7F);
    if (tied) logits[token] = std::round(logits[token]);
    if (twin.random_below(2) == 0) seen.push_back({token, twin.random_below(3)});
  }
  return seen;
}

Sampling make_requests(Twin& twin, int vocabulary, int count, int first_settings, bool tied = false) {
  const Rows<float> logits = twin.output("logits", count, vocabulary);
  std::vector<SampleRequest> requests;
  std::vector<SeenToken> all_seen;
  for (int row = 0; row < count; ++row) {
    const std::vector<SeenToken> seen = fill_logits(twin, logits.row(row), tied);
    requests.push_back({.settings = kSettings[(first_settings + row) % kSettings.size()],
                        .position = twin.random_below(100000),
                        .seen = {static_cast<int>(all_seen.size()), static_cast<int>(seen.size())}});
    requests.back().settings.seed = mix_bits(twin.random_below(100000));
    all_seen.insert(all_seen.end(), seen.begin(), seen.end());
  }
  all_seen.resize(static_cast<size_t>(count) * 12);
  return {logits, twin.array("requests", requests), twin.array("seen", all_seen),
          twin.table<Sample>("out", count, 1).flat()};
}

bool same_logprob(float got, float want) { return got == want || std::abs(got - want) < kSingleNoise * (1 - want); }

// The likeliest tokens are found here one by one, so that the reference is checked too.
void check_alternatives(std::span<const float> logits, const RankedSample& got, const RankedSample& want) {
  std::vector<bool> taken(logits.size(), want.sample.token == kNoToken);
  for (int place = 0; place < kMaxAlternatives; ++place) {
    int32_t best = kNoToken;
    for (int32_t token = 0; token < std::ssize(logits); ++token) {
      if (!taken[token] && (best == kNoToken || logits[token] > logits[best])) best = token;
    }
    const auto [token, logprob] = got.alternatives[place];
    ASSERT_EQ(token, best) << "in place " << place;
    if (best == kNoToken) continue;
    taken[best] = true;
    ASSERT_PRED2(same_logprob, logprob, want.alternatives[place].logprob) << "in place " << place;
    if (token == got.sample.token) {
      EXPECT_EQ(logprob, got.sample.logprob);
    }
  }
}

void check_ranked(const Twin& twin, const Sampling& op) {
  for (int row = 0; row < std::ssize(op.ranked); ++row) {
    SCOPED_TRACE(text("request {} over {} tokens", row, op.logits.cols));
    const RankedSample& got = twin.result<RankedSample>("ranked")[row];
    const auto same_bytes = [](const auto& a, const auto& b) {
      return std::ranges::equal(std::as_bytes(std::span(&a, 1)), std::as_bytes(std::span(&b, 1)));
    };
    EXPECT_TRUE(same_bytes(got.sample, twin.result<Sample>("out")[row]));
    if (op.requests[row].ranked) {
      check_alternatives(op.logits.row(row), got, op.ranked[row]);
    } else {
      EXPECT_TRUE(same_bytes(got.alternatives, op.ranked[row].alternatives));
    }
  }
}

void check_samples(Twin& twin, const Sampling& op) {
  const std::string what = text("sample, {} requests over {} tokens", op.logits.rows, op.logits.cols);
  // The samples are compared below, field by field.
  expect_agreement(twin, what, sampling_scratch_bytes(op.logits.cols, op.logits.rows),
                   {{"out", {1e30, 1}}, {"ranked", {1e30, 1}}}, [=](const Twin::Side& on) {
                     on->sample({on(op.logits), on(op.requests), on(op.seen), on(op.out), on(op.masks), on(op.ranked)});
                   });
  const std::span<const Sample> results = twin.result<Sample>("out");
  std::string report;
  int wrong = 0;
  for (size_t row = 0; row < results.size(); ++row) {
    const Sample got = results[row];
    const Sample want = op.out[row];
    const bool close = same_logprob(got.logprob, want.logprob);
    if (got.token == want.token && (want.token == kNoToken || (got.argmax == want.argmax && close))) continue;
    if (++wrong > 6) continue;
    report +=
        text("\n  request {} ({}): got token {}, logprob {}, argmax {}; want {}, {}, {}", row,
             describe(op.requests[row]), got.token, got.logprob, got.argmax, want.token, want.logprob, want.argmax);
  }
  if (wrong > 0) ADD_FAILURE() << what << ": " << wrong << " are wrong" << report;
  check_ranked(twin, op);
}

std::span<SampleRequest> editable_requests(const Sampling& op) {
  return {const_cast<SampleRequest*>(op.requests.data()), op.requests.size()};
}

// Every `step`-th request asks for alternatives.
Sampling with_alternatives(Twin& twin, Sampling op, int step = 1) {
  for (int row = 0; row < op.logits.rows; row += step) editable_requests(op)[row].ranked = true;
  op.ranked = twin.table<RankedSample>("ranked", op.logits.rows, 1).flat();
  return op;
}

// Gives the requests these settings in turn, each with its own seed.
void use_settings(const Sampling& op, std::span<const SamplingSettings> settings) {
  for (size_t row = 0; SampleRequest& request : editable_requests(op)) {
    const uint64_t seed = request.settings.seed;
    request.settings = settings[row++ % settings.size()];
    request.settings.seed = seed;
  }
}

const int kAllSettings = static_cast<int>(kSettings.size());

TEST_P(Conformance, SampleOnlyWhatAMaskAllows) {
  for (const int vocabulary : {70, 4099}) {
    Sampling op = make_requests(twin(), vocabulary, 4 * kAllSettings, 0);
    std::vector<SampleRequest> requests(op.requests.begin(), op.requests.end());
    std::vector<uint32_t> masks;
    // Request 0 allows nothing, and every fifth has no mask. Odd ones' masks end early.
    for (int row = 0; row < op.logits.rows; ++row) {
      if (row % 5 == 4) continue;
      requests[row].mask = {static_cast<int>(masks.size()), mask_words(vocabulary) - row % 2};
      for (int word = 0; word < requests[row].mask.count; ++word) {
        masks.push_back(row == 0 ? 0 : 1U << twin().random_below(32));
      }
    }
    op.requests = twin().array("masked requests", requests);
    op.masks = twin().array("masks", masks);
    check_samples(twin(), with_alternatives(twin(), op, 3));
    EXPECT_EQ(op.out[0].token, kNoToken);
    for (int row = 1; row < op.logits.rows; ++row) {
      const int32_t token = op.out[row].token;
      ASSERT_GE(token, 0);
      if (row % 5 == 4) continue;
      ASSERT_LT(token / 32, requests[row].mask.count);
      EXPECT_EQ(masks[requests[row].mask.first + token / 32], 1U << token % 32) << row;
    }
  }
}

TEST_P(Conformance, SampleWithBiases) {
  for (const int vocabulary : {70, 4099}) {
    Sampling op = make_requests(twin(), vocabulary, 4 * kAllSettings, 0);
    std::vector<SeenToken> seen(op.seen.begin(), op.seen.end());
    for (SeenToken& entry : seen) {
      entry.bias = std::array{-1e30F, -100.0F, -1.5F, 0.0F, 2.25F}[twin().random_below(5)];
      if (twin().random_below(2) == 0) entry.times_generated = SeenToken::kOnlyBiased;
    }
    // In one round of the settings, a large bias decides.
    std::vector<SampleRequest> requests(op.requests.begin(), op.requests.end());
    for (int row = 0; row < kAllSettings; ++row) {
      requests[row].seen = {static_cast<int>(seen.size()), 1};
      seen.push_back({row + 1, SeenToken::kOnlyBiased, 100});
    }
    op.requests = twin().array("biased requests", requests);
    op.seen = twin().array("biases", seen);
    check_samples(twin(), op);
    for (int row = 0; row < kAllSettings; ++row) EXPECT_EQ(op.out[row].token, row + 1);
  }
}

TEST_P(Conformance, SampleSmallVocabularies) {
  for (const int vocabulary : {1, 5, 1000, 4099}) {
    for (int round = 0; round < 6; ++round)
      check_samples(twin(), make_requests(twin(), vocabulary, 4 * kAllSettings, 0));
  }
}

TEST_P(Conformance, SampleRealVocabulary) {
  check_samples(twin(), make_requests(twin(), kRealVocabulary, kAllSettings, 0));
  for (const int settings : {0, 1, 12}) check_samples(twin(), make_requests(twin(), kRealVocabulary, 1, settings));
}

// Filters that leave many tokens, or whose cut depends on many.
const std::vector<SamplingSettings> kWideSettings{
    {.temperature = 1, .top_p = 0.95F},
    {.temperature = 0.6F, .top_p = 0.5F},
    {.temperature = 1, .top_p = 0.02F},
    {.temperature = 1, .min_p = 0.05F},
    {.temperature = 1.5F, .top_k = 64},
    {.temperature = 1, .top_k = 2500},
    {.temperature = 2, .top_k = 15000, .top_p = 0.7F},
    {.temperature = 1, .top_k = 1000, .top_p = 0.8F, .min_p = 1e-4F},
};

enum class Shape { kFlat, kVeryFlat, kPeaked, kTied };

void reshape(Twin& twin, std::span<float> logits, Shape shape) {
  const auto uniform = [&] { return (static_cast<float>(twin.random_below(1 << 23)) + 0.5F) * 0x1p-23F; };
  for (int token = 0; float& logit : logits) {
    logit = std::sqrt(-2 * std::log(uniform())) * std::cos(2 * std::numbers::pi_v<float> * uniform());
    if (shape == Shape::kVeryFlat) logit *= 0.003F;
    // As in a trained model, the likely tokens have low ids.
    if (shape == Shape::kPeaked) logit += 20 - 1.5F * std::log(static_cast<float>(++token));
    if (shape == Shape::kTied) logit = std::round(2 * logit) / 2;
  }
}

TEST_P(Conformance, SampleFlatPeakedAndTiedLogits) {
  for (const Shape shape : {Shape::kFlat, Shape::kVeryFlat, Shape::kPeaked, Shape::kTied}) {
    // The fewer the requests, the more blocks a GPU gives each.
    for (const int count : {1, 16}) {
      SCOPED_TRACE(text("shape {}", static_cast<int>(shape)));
      Sampling op = make_requests(twin(), kRealVocabulary, count, 0);
      for (int row = 0; row < count; ++row) reshape(twin(), op.logits.row(row), shape);
      use_settings(op, kWideSettings);
      // The second round of the settings has a mask, with some pieces wholly left out.
      std::vector<uint32_t> mask(mask_words(kRealVocabulary));
      for (size_t word = 0; word < mask.size(); ++word) mask[word] = word / 50 % 2 == 0 ? random_bits(1, word) : 0;
      op.masks = twin().array("masks", mask);
      for (int row = 8; row < count; ++row) editable_requests(op)[row].mask = {0, static_cast<int>(mask.size())};
      check_samples(twin(), with_alternatives(twin(), op, 9));
    }
  }
}

// Most of the weight lies in a narrow band of logits, so only the exact threshold tells which of them stay.
TEST_P(Conformance, SampleWhereAFilterCutsAmongCloseLogits) {
  constexpr int kVocabulary = 20000;
  for (const int every : {1, 7}) {
    for (const bool tied : {false, true}) {
      const Sampling op = make_requests(twin(), kVocabulary, 24, 0);
      for (int row = 0; row < op.logits.rows; ++row) {
        for (int token = 0; token < kVocabulary; token += every) {
          op.logits[row][token] =
              30 + static_cast<float>(twin().random_below(tied ? 5 : 5000)) * (tied ? 2e-3F : 2e-6F);
        }
        op.logits[row][twin().random_below(kVocabulary)] = 32.5F;
      }
      use_settings(op, kWideSettings);
      check_samples(twin(), op);
    }
  }
}

TEST_P(Conformance, SampleWithThousandsOfSeenTokens) {
  for (const int vocabulary : {1000, kRealVocabulary}) {
    Sampling op = make_requests(twin(), vocabulary, 4, 14);
    std::vector<SeenToken> seen;
    for (int row = 0; row < op.logits.rows; ++row) {
      // All but one of the first and last tokens, and a sprinkling between.
      const int spared = twin().random_below(300);
      const int first = static_cast<int>(seen.size());
      for (int token = 0; token < vocabulary; ++token) {
        const bool at_an_end = token < 300 || token >= vocabulary - 300;
        if (token == spared || (!at_an_end && twin().random_below(1 + 10 * row) != 0)) continue;
        seen.push_back({token, 1 + twin().random_below(3), -100});
        op.logits[row][token] += 50;
      }
      editable_requests(op)[row].seen = {first, static_cast<int>(seen.size()) - first};
    }
    op.seen = twin().array("many seen", seen);
    check_samples(twin(), op);
    for (int row = 0; row < op.logits.rows; ++row) EXPECT_LT(op.logits[row][op.out[row].token], 20);
  }
}

TEST_P(Conformance, SampleAlternatives) {
  for (const int vocabulary : {1, 5, kMaxAlternatives, 1000, 20000}) {
    for (const bool tied : {false, true}) {
      check_samples(twin(), with_alternatives(twin(), make_requests(twin(), vocabulary, kAllSettings, 0, tied), 2));
    }
  }
  // A back end may have a path of its own for a greedy request that asks for none.
  const Sampling greedy = with_alternatives(twin(), make_requests(twin(), 1000, 1, 0));
  editable_requests(greedy)[0].ranked = false;
  check_samples(twin(), greedy);
}

TEST_P(Conformance, SampleOddStrides) {
  twin().start_case(true);
  for (const int vocabulary : {5, 1000}) check_samples(twin(), make_requests(twin(), vocabulary, kAllSettings, 0));
}

TEST_P(Conformance, SampleTies) {
  for (const int vocabulary : {5, 1000, 20000}) {
    check_samples(twin(), make_requests(twin(), vocabulary, 4 * kAllSettings, 0, true));
    const Sampling flat = make_requests(twin(), vocabulary, kAllSettings, 0);
    std::fill_n(flat.logits.data, flat.logits.rows * vocabulary, 0.0F);
    for (int row = 0; row < flat.logits.rows; ++row) flat.logits[row][0] = -0.0F;
    check_samples(twin(), with_alternatives(twin(), flat, 5));
    EXPECT_EQ(flat.out[0].token, 0);
  }
}

TEST_P(Conformance, SampleForcedTokens) {
  for (const int vocabulary : {5, 1000, kRealVocabulary}) {
    const Sampling op = make_requests(twin(), vocabulary, 5, 13);
    const std::span<SampleRequest> requests = editable_requests(op);
    requests[0].forced = vocabulary / 2;
    requests[1].forced = 0;
    requests[4].forced = vocabulary - 1;
    check_samples(twin(), with_alternatives(twin(), op, 4));
    EXPECT_EQ(op.out[0].token, vocabulary / 2);
  }
}

TEST_P(Conformance, SampleLogitsThatAreNotFinite) {
  for (const int vocabulary : {5, 1000, 20000}) {
    for (const int settings : {0, 7, 12}) {
      const Sampling op = make_requests(twin(), vocabulary, 6, settings);
      op.logits[0][vocabulary - 2] = kNan;
      op.logits[1][0] = kNan;
      op.logits[2][vocabulary / 2] = kInfinity;
      std::fill_n(op.logits[3], vocabulary, -kInfinity);
      std::fill_n(op.logits[4], vocabulary - 2, -kInfinity);
      check_samples(twin(), with_alternatives(twin(), op));
      for (int row = 0; row < 4; ++row) EXPECT_EQ(op.out[row].token, kNoToken);
      EXPECT_GE(op.out[4].token, vocabulary - 2);
    }
  }
}

TEST_P(Conformance, SampleReplaysOnNewRequests) {
  twin().replay_first_run();
  for (int first = 0; first < kAllSettings; first += 2) {
    check_samples(twin(), with_alternatives(twin(), make_requests(twin(), 20000, 2, first), 1 + first / 2 % 2));
  }
}

// Draws from probabilities of 1, 8, 2, 5 and 4 twentieths, having generated token 1 twice and been given token 3.
void expect_shares(const SamplingSettings& settings, std::vector<double> weights) {
  constexpr int kDraws = 20000;
  std::vector<float> logits{1, 8, 2, 5, 4};
  for (float& logit : logits) logit = std::log(logit);
  std::vector<SampleRequest> requests(kDraws, {.settings = settings, .seen = {0, 2}});
  for (int draw = 0; draw < kDraws; ++draw) {
    requests[draw].settings.seed = draw % 100;
    requests[draw].position = draw / 100;
  }
  std::vector<Sample> samples(kDraws);
  make_reference_backend()->sample(
      {{logits.data(), kDraws, 5, 0}, requests, std::array<SeenToken, 2>{{{1, 2}, {3, 0}}}, samples});

  double total = 0;
  for (const double weight : weights) total += weight;
  for (int token = 0; token < 5; ++token) {
    const double share = weights[token] / total;
    EXPECT_NEAR(std::ranges::count(samples, token, &Sample::token), share * kDraws,
                4.5 * std::sqrt(kDraws * share * (1 - share)))
        << "token " << token << " with " << describe(requests[0]);
  }
  EXPECT_EQ(samples[0].argmax, 1);
  EXPECT_NEAR(samples[0].logprob, logits[samples[0].token] - std::log(20.0), 1e-6);
}

TEST(ReferenceSampling, ABiasComesBeforeThePenaltiesAndCausesNone) {
  const SamplingSettings settings{.repetition_penalty = 2, .presence_penalty = 1, .frequency_penalty = 0.25F};
  EXPECT_EQ(penalized(3, settings, {0, SeenToken::kOnlyBiased, 5}), 8);
  EXPECT_EQ(penalized(3, settings, {0, 0, 5}), 4);
  EXPECT_EQ(penalized(3, settings, {0, 2, -5}), -5.5F);
}

TEST(ReferenceSampling, DrawsWithTheExactProbabilities) {
  expect_shares({}, {0, 1, 0, 0, 0});
  expect_shares({.temperature = 1}, {1, 8, 2, 5, 4});
  expect_shares({.temperature = 0.5F}, {1, 64, 4, 25, 16});
  expect_shares({.temperature = 1, .top_k = 3}, {0, 8, 0, 5, 4});
  expect_shares({.temperature = 1, .top_p = 0.64F}, {0, 8, 0, 5, 0});
  expect_shares({.temperature = 1, .top_p = 0.66F}, {0, 8, 0, 5, 4});
  expect_shares({.temperature = 1, .top_k = 3, .top_p = 0.75F}, {0, 8, 0, 5, 0});
  expect_shares({.temperature = 0.5F, .top_p = 0.8F}, {0, 64, 0, 25, 0});
  expect_shares({.temperature = 1, .min_p = 0.2F}, {0, 8, 2, 5, 4});
  expect_shares({.temperature = 1, .repetition_penalty = 2}, {1, std::sqrt(8), 2, std::sqrt(5), 4});
  expect_shares({.temperature = 1, .presence_penalty = std::log(2.0F)}, {1, 4, 2, 5, 4});
  expect_shares({.temperature = 1, .frequency_penalty = std::log(2.0F)}, {1, 2, 2, 5, 4});
  expect_shares({.presence_penalty = 1}, {0, 0, 0, 1, 0});
}

}  // namespace
}  // namespace volley
