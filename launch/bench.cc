#include "base/error.h"
#include "launch/command.h"
#include "launch/reports.h"
#include "runtime/engine/benchmark.h"

namespace volley {
namespace {

// Qwen3.8-Flash-Next's own defaults, so that sampling costs what it does in use.
constexpr SamplingSettings kSampling{.temperature = 1, .top_k = 20, .top_p = 0.95F};

class BenchCommand final : public Command {
 public:
  explicit BenchCommand(const Options& options) : json_(options.json), options_(options.bench) {
    const std::optional<int> asked = options.settings.context;
    if (asked && *asked <= BenchmarkOptions::kDecodeTokens) {
      throw BadInput("bench decodes {} tokens after a prompt, which --context {} cannot hold",
                     BenchmarkOptions::kDecodeTokens, *asked);
    }
  }

  void drive(Engine& engine, const Output& output) override {
    const BenchmarkResult result = benchmark(engine, {.runs = options_.runs, .sampling = kSampling});
    output.write(json_ ? bench_json(result, engine.plan(), options_) : bench_table(result, engine.plan(), options_));
  }

 private:
  bool json_;
  BenchOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_bench_command(const Options& options) { return std::make_unique<BenchCommand>(options); }

}  // namespace volley
