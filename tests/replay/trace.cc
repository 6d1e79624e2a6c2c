#include "tests/replay/trace.h"

#include <algorithm>
#include <sstream>

#include "base/bytes.h"
#include "base/error.h"
#include "base/file.h"

namespace volley {

Trace Trace::part(int first, int count) const {
  const auto begin = routes.begin() + first * layers * top_k;
  return {experts, layers, top_k, {begin, begin + count * layers * top_k}};
}

void Trace::append(const Trace& more) { routes.insert(routes.end(), more.routes.begin(), more.routes.end()); }

std::vector<uint64_t> Trace::uses() const {
  std::vector<uint64_t> counts(layers * experts);
  for (size_t route = 0; route < routes.size(); ++route) ++counts[route / top_k % layers * experts + routes[route]];
  return counts;
}

Trace generated_trace(int tokens, int layers, Locality locality, uint64_t seed) {
  return {512, layers, 10, generate_routes(tokens, layers, 512, 10, locality, seed)};
}

Workload generated_workload(int tokens, int layers) {
  constexpr int kEarlierTexts = 8;
  Workload workload{generated_trace(0, layers, Locality::kProse, 0),
                    generated_trace(tokens, layers, Locality::kProse, 0)};
  workload.trace.append(generated_trace(tokens, layers, Locality::kCode, 0));
  for (int seed = 1; seed <= kEarlierTexts; ++seed) {
    workload.history.append(generated_trace(tokens / 2, layers, Locality::kProse, seed));
  }
  return workload;
}

Workload recorded_workload(const std::string& file) {
  std::istringstream content(read_file(file, kGiB));
  Trace all;
  content >> all.experts >> all.layers >> all.top_k;
  const bool has_header = content.get() == '\n' && all.layers > 0 && all.top_k > 0;
  for (int route = 0; (route = content.get()) != EOF;) all.routes.push_back(static_cast<int16_t>(route));
  if (!has_header || all.tokens() < 3 || std::ranges::max(all.routes) >= all.experts) {
    throw BadInput("{} is not a file of tests/data/record_routes.py", file);
  }
  const int third = all.tokens() / 3;
  return {all.part(0, third), all.part(third, 2 * third)};
}

}  // namespace volley
