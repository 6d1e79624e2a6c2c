#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "tests/kernels/conformance.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

void check_draft_norms(Twin& twin, int width, int streams, int rows, bool skewed) {
  twin.start_case(skewed);
  const auto make = [&](const std::string& name, int cols, float deviation) {
    return StreamNorm{twin.input(name, rows, cols, deviation), twin.parameter(name + " weights", cols, 1, 0.3F),
                      twin.output("normed " + name, rows, cols)};
  };
  const StreamNorm hidden = make("hidden", streams * width, 3);
  const StreamNorm embedding = make("embedding", width, 0.02F);
  expect_agreement(twin, text("norm_draft_inputs, {} rows of {} streams of {}", rows, streams, width), 0,
                   {{"normed hidden", {kSingleNoise}}, {"normed embedding", {kSingleNoise}}},
                   [=](const Twin::Side& on) {
                     const auto there = [&](const StreamNorm& norm) {
                       return StreamNorm{on(norm.in), on(norm.weights), on(norm.out)};
                     };
                     on->norm_draft_inputs({width, 1e-4F, there(hidden), there(embedding)});
                   });
}

TEST_P(Conformance, DraftNorms) {
  for (const int rows : {1, 5, 37}) {
    check_draft_norms(twin(), 2560, 4, rows, false);
    check_draft_norms(twin(), 100, 1, rows, true);
    check_draft_norms(twin(), 9, 3, rows, true);
  }
}

// Chain i has i % 16 guesses, of which the first i % 5 at most are right. Sample n is token 1000 + n.
DraftStart make_chains(Twin& twin, int count, bool shifted) {
  constexpr int kPasses = 2;
  constexpr int kOutputs = DraftChain::kMostGuesses + 1;
  std::vector<DraftChain> chains;
  for (int index = 0; index < count; ++index) {
    DraftChain& chain = chains.emplace_back(
        DraftChain{index * kOutputs, 60 + index, count - 1 - index, count * kOutputs + index * kPasses, index % 16});
    std::iota(chain.guesses, chain.guesses + DraftChain::kMostGuesses, 1000 + chain.first_output);
    chain.guesses[index % 5] = 7;
  }
  const std::span<Sample> samples = twin.table<Sample>("samples", count, kOutputs + kPasses).flat();
  const std::span<SampleRequest> requests = twin.table<SampleRequest>("requests", count, kOutputs).flat();
  const std::span<SampleRequest> pass_requests = twin.table<SampleRequest>("pass requests", count, 1).flat();
  // A back end need not copy the padding.
  for (const std::span<SampleRequest> all : {requests, pass_requests}) {
    std::ranges::fill(std::as_writable_bytes(all), std::byte{0});
  }
  for (int output = 0; output < count * kOutputs; ++output) {
    samples[output] = {1000 + output, -1, 3};
    requests[output].settings.seed = output;
    requests[output].forced = 5;
    requests[output].seen = {output, 2};
    requests[output].mask = {4, 4};
  }
  const Rows<RowShifts> ahead = twin.table<RowShifts>("shifts ahead", shifted ? count : 0, kOutputs + kPasses);
  for (int index = 0; index < std::ssize(ahead.flat()); ++index) ahead.data[index] = {{index, 1, 2}, {3, 4, -index}};
  const History history = twin.history("history", count, 17, 700);
  twin.randomize(std::span(history.data, static_cast<size_t>(count) * history.length * history.width));
  return {.pass = {twin.array("chains", chains), samples, ahead, twin.table<BatchRow>("rows", count, 1).flat(),
                   twin.table<Segment>("segments", count, 1).flat(),
                   twin.table<RowShifts>("shifts", shifted ? count : 0, 1).flat(), pass_requests},
          .requests = requests,
          .history = history,
          .hidden = twin.output("hidden", count, history.width)};
}

void start_and_advance(Twin& twin, const DraftStart& op, std::span<Sample> first, std::span<Sample> second) {
  expect_agreement(twin, text("{} chains of drafts", op.pass.chains.size()), 0, {}, [=](const Twin::Side& on) {
    const auto& [chains, samples, ahead, rows, segments, shifts, requests] = op.pass;
    const DraftChains pass{on(chains), on(samples), on(ahead), on(rows), on(segments), on(shifts), on(requests)};
    on->start_drafts({pass, on(op.requests), on(op.history), on(op.hidden)});
    on->advance_drafts(pass, on(first));
    on->advance_drafts(pass, on(second));
  });
}

TEST_P(Conformance, DraftChains) {
  for (const int count : {1, 8, 40}) {
    twin().start_case();
    const DraftStart op = make_chains(twin(), count, count != 8);
    std::vector<Sample> guesses(count, {11, -2, 12});
    guesses.front().token = kNoToken;
    start_and_advance(twin(), op, twin().array("first", guesses),
                      twin().array("second", std::vector<Sample>(count, {13, -3, 14})));
    const std::span<const Sample> drafts = twin().result<Sample>("samples").last(2 * count);
    EXPECT_EQ(drafts[1].token, kNoToken);
    if (count < 40) continue;
    // Chain 8 accepts three of its eight guesses, and chain 18 both of its two.
    for (const auto& [index, accepted] : {std::pair(8, 3), std::pair(18, 2)}) {
      const int position = 60 + index + accepted;
      const int slot = count - 1 - index;
      EXPECT_THAT(drafts.subspan(2 * index, 2), ElementsAre(FieldsAre(11, -2, 12), FieldsAre(13, -3, 14)));
      EXPECT_THAT(twin().result<BatchRow>("rows")[index], FieldsAre(13, position + 2, index));
      EXPECT_THAT(twin().result<Segment>("segments")[index], FieldsAre(index, 1, position + 2, slot, 0));
      EXPECT_EQ(twin().result<RowShifts>("shifts")[index].own.time, 18 * index + accepted + 2);
      const SampleRequest request = twin().result<SampleRequest>("pass requests")[index];
      const int output = 16 * index + accepted;
      EXPECT_EQ(request.settings.seed, output);
      EXPECT_EQ(request.position, position + 3);
      EXPECT_EQ(request.seen, (Range{output, 2}));
      EXPECT_EQ(request.forced, kNoToken);
      EXPECT_EQ(request.mask.count, 0);
      EXPECT_EQ(twin().result<float>("hidden")[index * 700 + 699], op.history.at(slot, position)[699]);
    }
  }
}

TEST_P(Conformance, DraftLogitsSpread) {
  for (const int vocabulary : {248320, 4100, 13}) {
    twin().start_case(vocabulary < 5000);
    // Groups that start at odd tokens, so that some lie across the parts of a GPU's blocks.
    std::vector<int32_t> list = twin().shuffled((vocabulary - 1) / kRowGroupSize);
    list.resize(std::min<size_t>(list.size(), 11264));
    for (int32_t& first : list) first = first * kRowGroupSize + 1;
    list[1] = kNoToken;
    const std::span<int32_t> first_tokens = twin().array("first tokens", list);
    for (const int rows : {1, 3}) {
      const Rows<float> in = twin().input("in", rows, static_cast<int>(list.size()) * kRowGroupSize);
      const Rows<float> out = twin().output("out", rows, vocabulary);
      expect_agreement(twin(), text("spread_logits, {} rows of {}", rows, vocabulary), 0, {},
                       [=](const Twin::Side& on) { on->spread_logits({on(in), on(first_tokens), on(out)}); });
      EXPECT_EQ(out[rows - 1][list[2] + 3], in[rows - 1][2 * kRowGroupSize + 3]);
      EXPECT_EQ(std::ranges::count(out.row(0), -kInfinity), vocabulary - in.cols + kRowGroupSize);
    }
  }
}

// More pieces and more bytes than one launch takes, and some that are empty, large or not of whole words.
TEST_P(Conformance, UploadsTogether) {
  std::vector<size_t> sizes(70, 8);
  sizes.insert(sizes.end(), {0, 1792, 1792, 4, 1600, 1796, 20000, 3, 8, 1, 12});
  constexpr size_t kGap = 4;
  std::vector<std::byte> source(std::reduce(sizes.begin(), sizes.end()) + kGap * sizes.size());
  for (std::byte& byte : source) byte = static_cast<std::byte>(1 + twin().random_below(255));
  Backend& backend = twin().tested();
  const DeviceMemory memory = backend.allocate(source.size());
  backend.zero_bytes(memory.bytes());
  std::vector<Upload> uploads;
  size_t at = 0;
  for (const size_t size : sizes) {
    uploads.push_back({std::span(source).subspan(at, size), memory.bytes().data() + at});
    std::fill_n(source.data() + at + size, kGap, std::byte{0});
    at += size + kGap;
  }
  backend.upload_together({});
  backend.upload_together(uploads);
  EXPECT_TRUE(backend.download(memory.bytes()) == source);
}

}  // namespace
}  // namespace volley
