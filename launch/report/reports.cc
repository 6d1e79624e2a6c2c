#include "launch/report/reports.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/bytes.h"
#include "launch/report/traffic_report.h"

namespace volley {
namespace {

using Json = nlohmann::ordered_json;

struct EndingText {
  const char* name;
  const char* remark;
};

EndingText text_of(FinishReason finish_reason) {
  switch (finish_reason) {
    case FinishReason::kMaxTokens:
      return {"max_tokens", "; cut short by --max-tokens"};
    case FinishReason::kContextFull:
      return {"context_full", "; cut short by --context"};
    case FinishReason::kCancelled:
      return {"cancelled", "; cancelled"};
    case FinishReason::kFailed:
      return {"failed", "; failed"};
    case FinishReason::kStopToken:
      break;
  }
  return {"stop", ""};
}

std::string line_of(const Json& object) { return object.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n'; }

Json draft_json(const DraftCounts& drafts) { return {{"proposed", drafts.proposed}, {"accepted", drafts.accepted}}; }

// Each kind once, in rank order.
std::string device_names(const Plan& plan) {
  std::set<std::string> seen;
  std::string names;
  for (const RankPlan& rank : plan.ranks) {
    if (seen.insert(rank.device.name).second) names += (names.empty() ? "" : ", ") + rank.device.name;
  }
  return names;
}

double perplexity_of(const Scores& scores) {
  const double sum = std::accumulate(scores.logprobs.begin(), scores.logprobs.end(), 0.0);
  return std::exp(-sum / static_cast<double>(scores.logprobs.size()));
}

SelfTestResult combine(std::span<const SelfTestResult> ranks) {
  SelfTestResult all;
  for (const SelfTestResult& rank : ranks) {
    all = {all.matrices + rank.matrices, all.quantized + rank.quantized, std::max(all.worst_error, rank.worst_error),
           all.experts + rank.experts};
  }
  return all;
}

double milliseconds(Seconds time) { return std::chrono::duration<double, std::milli>(time).count(); }

double floor_share(const BenchmarkResult& result) {
  return result.decode_tokens_per_second / result.floor_tokens_per_second;
}

std::string row(std::string_view name, std::string_view value) { return fmt::format("{:<18}{}\n", name, value); }

Json profile_json(std::span<const ClassProfile> classes) {
  Json profile = Json::array();
  for (const auto& [name, launches, seconds, bytes, kernels] : classes) {
    Json list = Json::array();
    for (const KernelProfile& kernel : kernels) {
      list.push_back({{"name", kernel.name}, {"launches", kernel.launches}, {"seconds", kernel.seconds}});
    }
    profile.push_back(
        {{"class", name}, {"launches", launches}, {"seconds", seconds}, {"bytes", bytes}, {"kernels", list}});
  }
  return profile;
}

std::string profile_table(std::string_view title, std::span<const ClassProfile> classes) {
  std::string table = classes.empty() ? "" : fmt::format("\n{}\n", title);
  for (const auto& [name, launches, seconds, bytes, kernels] : classes) {
    table += row(name, fmt::format("{:.0f} us in {} launches", 1e6 * seconds, launches) +
                           (bytes > 0 ? fmt::format(", {:.0f} GB/s", 1e-9 * bytes / seconds) : ""));
    for (const KernelProfile& kernel : kernels) {
      table += fmt::format("  {:<28}{:7.0f} us = {:3} x {:.1f}\n", kernel.name, 1e6 * kernel.seconds, kernel.launches,
                           1e6 * kernel.seconds / kernel.launches);
    }
  }
  return table;
}

}  // namespace

std::string plan_summary(const Plan& plan, const ModelSpec& model) {
  size_t largest = 0;
  for (const RankPlan& rank : plan.ranks) largest = std::max(largest, rank.ledger.total());
  std::string summary =
      fmt::format("{} on {}: tp {} x pp {}, context {}, {}{}", model.family, device_names(plan), plan.tp, plan.pp,
                  plan.limits().context, format_bytes(largest), plan.ranks.size() > 1 ? " on the fullest rank" : "");
  if (plan.all_experts_resident()) return summary;
  double slots = 0;
  double experts = 0;
  for (const RankPlan& rank : plan.ranks) slots += rank.expert_slots, experts += rank.experts;
  summary += fmt::format("; experts are {}, with slots for {:.0f}%", plan.store_on_disk ? "on disk" : "in RAM",
                         100 * slots / experts);
  if (plan.slots_given_up > 0) summary += fmt::format("; the saved plan gave up {} slots to fit", plan.slots_given_up);
  return summary;
}

std::string answer_summary(const RunOutput& answer) {
  const Generation& generation = answer.generation;
  const std::string reused = generation.cached_tokens > 0 ? fmt::format(" ({} reused)", generation.cached_tokens) : "";
  const auto [proposed, accepted] = generation.drafts;
  const std::string drafts = proposed > 0 ? fmt::format(", {} of {} drafts accepted", accepted, proposed) : "";
  return fmt::format("{} prompt tokens{} in {:.2f} s, {} new tokens in {:.2f} s{}{}", answer.prompt_tokens, reused,
                     generation.prefill_time.count(), generation.tokens.size(), generation.decode_time.count(), drafts,
                     text_of(generation.finish_reason).remark);
}

std::string run_json(const RunOutput& answer, uint64_t seed, const Plan& plan, std::span<const RankReport> ranks) {
  std::set<std::string> kernels;
  Json rank_list = Json::array();
  for (const RankReport& rank : ranks) {
    kernels.insert(rank.kernels.begin(), rank.kernels.end());
    rank_list.push_back({{"device", rank.device},
                         {"planned_bytes", rank.planned_bytes},
                         {"allocated_bytes", rank.allocated_bytes},
                         {"expert_slots", rank.expert_slots},
                         {"expert_hits", rank.expert_hits},
                         {"expert_misses", rank.expert_misses},
                         {"expert_uploads", rank.expert_uploads},
                         {"expert_placement", rank.expert_placement},
                         {"expert_residents", rank.expert_residents}});
  }
  return line_of({{"text", answer.text},
                  {"prompt_tokens", answer.prompt_tokens},
                  {"tokens", answer.generation.tokens},
                  {"finish_reason", text_of(answer.generation.finish_reason).name},
                  {"seed", seed},
                  {"draft", draft_json(answer.generation.drafts)},
                  {"tp", plan.tp},
                  {"pp", plan.pp},
                  {"kernels", kernels},
                  {"ranks", rank_list}});
}

std::string score_json(const ScoreReport& report) {
  Json object{{"tokens", report.tokens},
              {"logprobs", report.scores.logprobs},
              {"argmax", report.scores.argmax},
              {"perplexity", perplexity_of(report.scores)}};
  if (const std::optional<Divergence>& divergence = report.divergence) {
    object["reference_perplexity"] = perplexity_of(report.reference);
    object["kl"] = {{"mean", divergence->kl_mean}, {"median", divergence->kl_median}, {"p99", divergence->kl_p99}};
    object["argmax_same"] = divergence->argmax_same;
    object["top10_overlap"] = divergence->top10_overlap;
  }
  if (!report.self_tests.empty()) {
    const SelfTestResult all = combine(report.self_tests);
    object["selftest"] = {{"matrices", all.matrices},
                          {"quantized", all.quantized},
                          {"experts", all.experts},
                          {"worst_error", all.worst_error}};
  }
  return line_of(object);
}

std::string score_table(const ScoreReport& report) {
  const std::vector<int32_t>& argmax = report.scores.argmax;
  int guessed = 0;
  for (size_t i = 0; i < argmax.size(); ++i) guessed += argmax[i] == report.tokens[i + 1] ? 1 : 0;
  const double perplexity = perplexity_of(report.scores);
  std::string table = row("tokens", std::to_string(report.tokens.size())) +
                      row("perplexity", fmt::format("{:.4f}", perplexity)) +
                      row("likeliest right", fmt::format("{} of {}", guessed, argmax.size()));
  if (const std::optional<Divergence>& divergence = report.divergence) {
    const double before = perplexity_of(report.reference);
    table += row("against reference", fmt::format("{:+.2f}% from {:.4f}", 100 * (perplexity / before - 1), before)) +
             row("KL in nats", fmt::format("mean {:.3g}, median {:.3g}, p99 {:.3g}", divergence->kl_mean,
                                           divergence->kl_median, divergence->kl_p99)) +
             row("same likeliest", fmt::format("{:.2f}%", 100 * divergence->argmax_same)) +
             row("top-10 overlap", fmt::format("{:.2f}%", 100 * divergence->top10_overlap));
  }
  if (!report.self_tests.empty()) {
    const SelfTestResult all = combine(report.self_tests);
    table +=
        row("self-test", fmt::format("{} matrices ({} quantized) and {} experts agree; worst error {:.2g} of its bound",
                                     all.matrices, all.quantized, all.experts, all.worst_error));
  }
  return table;
}

std::string bench_json(const BenchmarkResult& result, const std::optional<ReserveUse>& reserve, const Plan& plan,
                       const BenchOptions& options) {
  const RankPlan& first = plan.ranks.front();
  Json memory;
  if (reserve) {
    memory = {{"context_bytes",
               first.device.spec.memory_bytes - std::min(first.device.spec.memory_bytes, first.device.free_bytes)},
              {"listed_context_bytes", first.device.spec.context_bytes},
              {"reserve_bytes", first.reserve_bytes},
              {"used_when_ready", reserve->when_ready},
              {"used_at_end", reserve->at_end}};
  }
  return line_of({{"decode_tokens_per_second", result.decode_tokens_per_second},
                  {"prefill_tokens_per_second", result.prefill_tokens_per_second},
                  {"round_milliseconds", milliseconds(result.round)},
                  {"image_milliseconds", result.image ? Json(milliseconds(*result.image)) : Json()},
                  {"floor_tokens_per_second", result.floor_tokens_per_second},
                  {"floor_milliseconds", milliseconds(result.floor)},
                  {"floor_share", floor_share(result)},
                  {"decode_hit_rate", result.decode_hit_rate},
                  {"launches_per_token", result.launches_per_token},
                  {"distinct_experts_step", result.distinct_experts_step},
                  {"distinct_experts_4", result.distinct_experts_4},
                  {"distinct_experts_64", result.distinct_experts_64},
                  {"prompt_tokens", result.prompt_tokens},
                  {"sequences", options.sequences},
                  {"draft", draft_json(result.drafts)},
                  {"device", device_names(plan)},
                  {"tp", plan.tp},
                  {"pp", plan.pp},
                  {"predicted",
                   {{"decode_tokens_per_second", plan.decode_tokens_per_second()},
                    {"prefill_tokens_per_second", plan.prefill_tokens_per_second()},
                    {"run",
                     {{"round_milliseconds", milliseconds(result.predicted_round)},
                      {"prefill_tokens_per_second", result.predicted_prefill}}}}},
                  {"traffic", traffic_json(plan)},
                  {"profile", profile_json(result.profile)},
                  {"prefill_profile", profile_json(result.prefill_profile)},
                  {"outside_arena", memory},
                  {"shard", options.shard.value_or(1)},
                  {"synthetic", options.synthetic},
                  {"runs", options.runs}});
}

std::string bench_table(const BenchmarkResult& result, const std::optional<ReserveUse>& reserve, const Plan& plan,
                        const BenchOptions& options) {
  const bool several = options.sequences > 1;
  std::string decode = fmt::format("{:.1f} tok/s", result.decode_tokens_per_second);
  if (several) decode += fmt::format(" over {} sequences", options.sequences);
  decode += fmt::format(", {:.0f}% of the bandwidth floor of {:.1f}", 100 * floor_share(result),
                        result.floor_tokens_per_second);
  std::string table =
      row("device", fmt::format("{}, tp {} x pp {}", device_names(plan), plan.tp, plan.pp)) +
      row("weights", options.synthetic ? "generated" : "the checkpoint's") + row("runs", std::to_string(options.runs)) +
      row("prefill", fmt::format("{:.1f} tok/s over {}{} tokens", result.prefill_tokens_per_second,
                                 several ? fmt::format("{} x ", options.sequences) : "", result.prompt_tokens)) +
      row("decode", decode) +
      row("a round",
          fmt::format("{:.2f} ms, with a floor of {:.2f}", milliseconds(result.round), milliseconds(result.floor)));
  if (plan.drafts() > 0) {
    table += row("drafts", fmt::format("{} of {} accepted, after random prompts", result.drafts.accepted,
                                       result.drafts.proposed));
  }
  if (result.image)
    table += row("an image", fmt::format("{:.1f} ms for 1920 x 1080 pixels", milliseconds(*result.image)));
  if (plan.ranks.size() > 1) table += row("traffic", traffic_line(plan));
  if (options.shard) table += row("shard", fmt::format("one of {} tensor ranks, without transfers", *options.shard));
  table +=
      row("predicted",
          fmt::format("prefill {:.1f} tok/s, a round {:.2f} ms; decode {:.1f} for one request without drafts",
                      result.predicted_prefill, milliseconds(result.predicted_round), plan.decode_tokens_per_second()));
  if (reserve) {
    table += row("outside the arena",
                 fmt::format("{} of a reserve of {}", format_bytes(std::max<int64_t>(reserve->at_end, 0)),
                             format_bytes(plan.ranks.front().reserve_bytes)));
  }
  if (!plan.all_experts_resident()) {
    table += row("expert hits", fmt::format("{:.1f}% in decode", 100 * result.decode_hit_rate));
  }
  if (result.launches_per_token > 0) table += row("launches a token", std::to_string(result.launches_per_token));
  if (result.distinct_experts_64 > 0) {
    table += row("distinct experts",
                 fmt::format("{:.1f} a layer in one step, {:.1f} in 4, {:.1f} in all", result.distinct_experts_step,
                             result.distinct_experts_4, result.distinct_experts_64));
  }
  return table + profile_table("A decode step", result.profile) +
         profile_table("A prompt's chunk", result.prefill_profile);
}

std::string trace_json(std::span<const std::vector<StepSpan>> stages) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  Json events = Json::array();
  const auto name_track = [&](size_t track, const std::string& name) {
    events.push_back({{"name", "thread_name"}, {"ph", "M"}, {"pid", 0}, {"tid", track}, {"args", {{"name", name}}}});
  };
  const auto add_span = [&](size_t track, const std::string& name, const auto& span) {
    events.push_back({{"name", name},
                      {"ph", "X"},
                      {"pid", 0},
                      {"tid", track},
                      {"ts", Microseconds(span.begin - stages.front().front().begin).count()},
                      {"dur", Microseconds(span.end - span.begin).count()}});
  };
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const size_t transfers = stages.size() + stage;
    name_track(stage, fmt::format("stage {}", stage));
    if (std::ranges::any_of(stages[stage], [](const StepSpan& span) { return !span.parts.empty(); }))
      name_track(transfers, fmt::format("stage {}: transfers", stage));
    for (size_t step = 0; step < stages[stage].size(); ++step) {
      const StepSpan& span = stages[stage][step];
      add_span(stage, fmt::format("step {}", step), span);
      events.back()["args"] = {{"rows", span.rows}, {"sequences", span.sequences}, {"position", span.first_position}};
      for (const HalfSpan& part : span.parts)
        add_span(part.transfers ? transfers : stage, fmt::format("half {}", part.half), part);
    }
  }
  return line_of({{"traceEvents", events}});
}

std::string synth_json(const SynthReport& report) {
  return line_of({{"container", report.container},
                  {"experts", report.experts},
                  {"files", std::vector<std::string>(report.files.begin(), report.files.end())},
                  {"tensors", report.tensors},
                  {"bytes", report.bytes}});
}

std::string synth_summary(const SynthSettings& settings, const SynthReport& report) {
  return fmt::format("{}: {} of {}, {} tensors{}\n", settings.out.string(), format_bytes(report.bytes),
                     report.container, report.tensors, report.experts.empty() ? "" : ", experts in " + report.experts);
}

}  // namespace volley
