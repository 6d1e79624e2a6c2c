#include "runtime/checkpoint/ngram_hash.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/random.h"

namespace volley {
namespace {

constexpr uint64_t kLayerSeedStep = 10007;

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number >= 2;
}

int64_t first_prime_from(int64_t number) {
  while (!is_prime(number)) ++number;
  return number;
}

}  // namespace

std::vector<int64_t> NgramHash::rows(std::span<const int32_t> preceding, std::span<const int32_t> tokens) const {
  std::vector<int32_t> earlier(multipliers.size() - 1, reset_token);  // the latest first
  const auto remember = [&](int32_t token) {
    std::shift_right(earlier.begin(), earlier.end(), 1);
    earlier.front() = token;
    if (token == reset_token) std::ranges::fill(earlier, reset_token);
  };
  for (const int32_t token : preceding.last(std::min(preceding.size(), earlier.size()))) remember(token);

  const size_t heads_per_ngram = sizes.size() / earlier.size();
  std::vector<int64_t> found;
  found.reserve(tokens.size() * sizes.size());
  for (const int32_t token : tokens) {
    uint64_t hash = static_cast<uint64_t>(token) * multipliers[0];
    for (size_t back = 0; back < earlier.size(); ++back) {
      hash ^= static_cast<uint64_t>(earlier[back]) * multipliers[back + 1];
      for (size_t head = back * heads_per_ngram; head < (back + 1) * heads_per_ngram; ++head) {
        found.push_back(offsets[head] + static_cast<int64_t>(hash % sizes[head]));
      }
    }
    remember(token);
  }
  return found;
}

NgramHash derive_ngram_hash(const ModelSpec& model, int layer) {
  const NgramSpec& spec = model.ngram;
  const int index = model.layers.at(layer).ngram_index;
  if (index < 0) throw Failure("layer {} has no n-gram table", layer);

  NgramHash hash{.reset_token = spec.reset_token};
  const uint64_t bound = std::max<uint64_t>(std::numeric_limits<int64_t>::max() / model.vocabulary / 2, 1);
  for (int i = 0; i < spec.ngram_size; ++i) {
    const uint64_t bits = mix_bits(spec.seed + kLayerSeedStep * index + kGoldenGamma * (i + 2));
    hash.multipliers.push_back(static_cast<int64_t>(2 * (bits % bound) + 1));
  }
  // Every head of every layer has its own prime.
  int64_t prime = spec.vocabulary_base - 1;
  for (int head = 0; head < index * spec.heads(); ++head) prime = first_prime_from(prime + 1);
  int64_t offset = 0;
  for (int head = 0; head < spec.heads(); ++head) {
    prime = first_prime_from(prime + 1);
    hash.sizes.push_back(prime);
    hash.offsets.push_back(offset);
    offset += prime;
  }
  return hash;
}

}  // namespace volley
