// Prints the tables of docs/cache.md: compare_cache_policies [FILE...], with files of tests/data/record_routes.py.

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/error.h"
#include "tests/replay/replay.h"

namespace volley {
namespace {

using Workloads = std::vector<std::pair<std::string, Workload>>;

// The share of resident experts. A small model uses a quarter of its experts for every token, so it needs more.
std::vector<int> sizes_for(const Trace& trace) {
  if (trace.experts > 8 * trace.top_k) return {trace.experts / 16, trace.experts / 6, trace.experts / 2};
  return {trace.experts * 3 / 8, trace.experts / 2, trace.experts * 3 / 4};
}

void print_policies(const Workloads& workloads, Miss miss) {
  fmt::println("| Routes | Slots a layer | Fixed set | LRU | Volley | Optimum |\n|---|--:|--:|--:|--:|--:|");
  for (const auto& [name, workload] : workloads) {
    for (const int slots : sizes_for(workload.trace)) {
      fmt::print("| {} | {} of {} |", name, slots, workload.trace.experts);
      for (const Policy policy : {Policy::kFixed, Policy::kLru, Policy::kRebalanced, Policy::kOptimum}) {
        const Replay result = replay(workload, policy, slots, policy == Policy::kOptimum ? Miss::kCopied : miss);
        fmt::print(" {:.1f}% ({:.1f}) |", 100 * result.hit_rate(), result.admissions_per_token());
      }
      fmt::println("");
    }
  }
}

void print_change(const Workloads& workloads) {
  fmt::println("| Routes | Policy | Prose | Code: first 8 tokens | Next 56 | The rest |\n|---|---|--:|--:|--:|--:|");
  for (const auto& [name, workload] : workloads) {
    const int slots = sizes_for(workload.trace)[1];
    const int half = workload.trace.tokens() / 2;
    for (const auto& [label, policy] :
         {std::pair("Fixed set", Policy::kFixed), std::pair("Even shares", Policy::kEvenShares),
          std::pair("Rebalanced", Policy::kRebalanced)}) {
      const Replay result = replay(workload, policy, slots);
      fmt::println("| {}, {} slots | {} | {:.1f}% | {:.1f}% | {:.1f}% | {:.1f}% |", name, slots, label,
                   100 * result.hit_rate(0, half), 100 * result.hit_rate(half, 8), 100 * result.hit_rate(half + 8, 56),
                   100 * result.hit_rate(half + 64, half - 64));
    }
  }
}

void print_tables(std::span<char*> files) {
  Workloads workloads{{"generated", generated_workload(1024, 48)}};
  for (const char* file : files) workloads.emplace_back(std::filesystem::path(file).stem(), recorded_workload(file));
  fmt::println("Hit rate (admissions a token), with misses copied to the device\n");
  print_policies(workloads, Miss::kCopied);
  fmt::println("\nThe same with misses computed on the host\n");
  print_policies(workloads, Miss::kComputed);
  fmt::println("\nA change of workload\n");
  print_change(workloads);
  const Workload& generated = workloads.front().second;
  Replay timed = replay(generated, Policy::kRebalanced, sizes_for(generated.trace)[1], Miss::kComputed);
  std::ranges::sort(timed.deciding);
  fmt::println("\nThe median step of 48 layers takes {:.0f} us to decide",
               timed.deciding[timed.deciding.size() / 2].count() * 1e6);
}

}  // namespace
}  // namespace volley

int main(int argc, char** argv) {
  try {
    volley::print_tables(std::span(argv, argc).subspan(1));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
