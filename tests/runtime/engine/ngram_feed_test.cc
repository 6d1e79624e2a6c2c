#include "runtime/engine/ngram_feed.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "kernels/reference/reference_backend.h"
#include "tests/runtime/engine/job.h"

namespace volley {
namespace {

class NeverPinning final : public ReferenceBackend {
 public:
  DeviceMemory map_host(std::span<std::byte> /*memory*/) override { return {}; }
};

TEST(NgramFeed, GivesEachRowWhatOneLookUpOfItsWholeSequenceGives) {
  const RecordedModel recorded("qwen4_exp");
  const ModelSpec& model = recorded.weights->model();
  const int layer =
      static_cast<int>(std::ranges::find_if(model.layers, [](const LayerSpec& each) { return each.ngram_index >= 0; }) -
                       model.layers.begin());
  const int width = model.ngram.embedding;
  const std::unique_ptr<NgramTable> table = recorded.weights->ngram_table(layer);

  Step step;
  std::vector<float> wanted;
  for (const auto& [processed, rows] : {std::pair{40, 1}, {0, 3}, {1, 530}, {9, 1100}}) {
    const int length = processed + rows;
    Sequence sequence{.processed = processed, .slot = static_cast<int>(step.segments.size())};
    for (int i = 0; i < length; ++i) sequence.tokens.push_back(recorded.tokens[(i + rows) % recorded.tokens.size()]);
    sequence.pages.resize(ceil_div(length, kPageTokens));
    step.add(sequence, rows);
    std::vector<float> whole(static_cast<size_t>(length) * width);
    table->look_up({}, sequence.tokens, {whole.data(), length, width, width});
    wanted.insert(wanted.end(), whole.begin() + int64_t{processed} * width, whole.end());
  }

  ReferenceBackend pinning;
  NeverPinning refusing;
  for (Backend* backend : std::array<Backend*, 2>{&pinning, &refusing}) {
    std::vector<float> got(wanted.size());
    NgramFeed feed(*backend, 3);
    feed.add(recorded.weights->ngram_table(layer), {got.data(), static_cast<int>(step.rows.size()), width, width});
    feed.upload(step);
    EXPECT_EQ(got, wanted);
  }
}

}  // namespace
}  // namespace volley
