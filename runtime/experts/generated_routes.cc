#include "runtime/experts/generated_routes.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/random.h"

namespace volley {
namespace {

// A route either repeats one of an earlier token, most likely a recent one, or is a fresh draw by the model's
// popularity. Repeats of repeats make a topic, which the fresh draws slowly replace.
struct Habits {
  float fresh;       // the share of fresh draws
  float previous;    // the share that repeats the token before
  float lag_spread;  // of the other repeats; see skewed()
  float popularity_spread;
};

// Fitted to the figures in docs/cache.md.
constexpr Habits kProseHabits{0.136F, 0.254F, 0.0485F, 0.095F};
constexpr Habits kCodeHabits{0.336F, 0.291F, 0.0367F, 0.115F};
constexpr int kLongestLag = 256;

// From uniform in (0, 1) to a density that falls as 1 / (spread + x)^2.
float skewed(float uniform, float spread) { return spread * uniform / (1 + spread - uniform); }

// No figures are published for single layers. Here each has between half and twice the usual share of fresh draws and
// spread of popularity, in part by its nature and in part by the kind of text.
Habits habits_of(int layer, Locality locality) {
  Habits habits = locality == Locality::kProse ? kProseHabits : kCodeHabits;
  for (const uint64_t cause : {uint64_t{0}, 1 + static_cast<uint64_t>(locality)}) {
    const float draw = unit_interval(random_bits(mix_bits(cause + 1), layer));
    const float factor = (1 + 0.414F * draw) / (1.414F - 0.414F * draw);
    habits.fresh *= factor;
    habits.popularity_spread *= factor;
  }
  return habits;
}

std::vector<int16_t> by_popularity(int layer, int experts) {
  std::vector<int16_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  for (int place = 1; place < experts; ++place) {
    std::swap(order[place], order[random_bits(mix_bits(layer), place) % (place + 1)]);
  }
  return order;
}

// [tokens, top_k]
std::vector<int16_t> layer_routes(int tokens, int layer, int experts, int top_k, const Habits& habits, uint64_t key) {
  const std::vector<int16_t> popular = by_popularity(layer, experts);
  std::vector<int16_t> routes;
  routes.reserve(static_cast<size_t>(tokens) * top_k);
  std::vector<int> last_token(experts, -1);
  for (int token = 0, count = 0; token < tokens; count = 0, ++token) {
    for (uint64_t draw = 0; count < top_k; ++draw) {
      const uint64_t bits = random_bits(key, (static_cast<uint64_t>(token) << 32) + draw);
      const float kind = unit_interval(bits);
      const float where = unit_interval(bits << 23);
      const auto among = [&](int size, float spread) {
        return std::min(size - 1, static_cast<int>(skewed(where, spread) * static_cast<float>(size)));
      };
      const int lag = kind > 1 - habits.previous ? 1 : 1 + among(kLongestLag, habits.lag_spread);
      const int16_t expert = kind < habits.fresh || lag > token
                                 ? popular[among(experts, habits.popularity_spread)]
                                 : routes[static_cast<size_t>(token - lag) * top_k + ((bits & 0xFFFF) * top_k >> 16)];
      if (std::exchange(last_token[expert], token) == token) continue;
      routes.push_back(expert);
      ++count;
    }
  }
  return routes;
}

}  // namespace

std::vector<int16_t> generate_routes(int tokens, int layers, int experts, int top_k, Locality locality, uint64_t seed) {
  if (top_k > experts || experts > std::numeric_limits<int16_t>::max()) {
    throw BadInput("routes cannot be generated to {} of {} experts", top_k, experts);
  }
  // The first tokens have no topic yet.
  constexpr int kSkipped = 4 * kLongestLag;
  std::vector<int16_t> routes(static_cast<size_t>(tokens) * layers * top_k);
  for (int layer = 0; layer < layers; ++layer) {
    const uint64_t key = random_bits(mix_bits(seed), 2 * layer + static_cast<int>(locality));
    const auto own = layer_routes(kSkipped + tokens, layer, experts, top_k, habits_of(layer, locality), key);
    for (size_t token = 0; std::cmp_less(token, tokens); ++token) {
      std::copy_n(&own[(kSkipped + token) * top_k], top_k, &routes[(token * layers + layer) * top_k]);
    }
  }
  return routes;
}

}  // namespace volley
