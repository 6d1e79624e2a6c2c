#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "launch/report/plan_reports.h"
#include "launch/report/traffic_report.h"
#include "planner/cost/speed_ranges.h"
#include "planner/cost/work.h"

namespace volley {
namespace {

constexpr int kBarWidth = 40;

// Draws the weights, the expert slots, the rest, and what is free. Bytes beyond the capacity are drawn as '!'.
std::string memory_bar(const RankPlan& rank) {
  using enum LedgerItem;
  const Ledger& ledger = rank.ledger;
  const size_t weights = ledger[kEmbedding] + ledger[kTrunk] + ledger[kScaleTables] + ledger[kHyperConnections];
  const auto whole = static_cast<double>(std::max(rank.capacity_bytes, ledger.total()));
  std::string bar;
  const auto fill = [&](size_t bytes, char mark) {
    bar.resize(std::lround(kBarWidth * static_cast<double>(std::min(bytes, rank.capacity_bytes)) / whole), mark);
  };
  fill(weights, '#');
  fill(weights + ledger[kExpertSlots] + ledger[kDraftExperts], '=');
  fill(ledger.total(), '+');
  bar.resize(kBarWidth, rank.fits() ? '.' : '!');
  return bar;
}

std::string slots_line(const RankPlan& rank) {
  std::vector<std::string> pools;
  pools.reserve(rank.pools.size());
  for (const PoolPlan& pool : rank.pools)
    pools.push_back(fmt::format("{} of {}", pool.slots, format_bytes(pool.slot_bytes)));
  const std::string slots = fmt::format("slots: {}", fmt::join(pools, " and "));
  if (rank.expert_slots == rank.experts) return slots + ", for every expert";
  return fmt::format("{}, for {:.0f}% of the experts and {:.0f}% of their uses", slots,
                     100.0 * rank.expert_slots / rank.experts, 100 * rank.hit_rate);
}

std::string rank_lines(const Plan& plan) {
  size_t width = 0;
  std::vector<std::string> places;
  for (const RankPlan& rank : plan.ranks) {
    const RankDevice& device = rank.device;
    places.push_back(device.spec.gpu() ? fmt::format("{}:{} {}", device.host, device.index, device.name)
                                       : fmt::format("{} {}", device.host, device.name));
    width = std::max(width, places.back().size());
  }
  std::string text;
  for (size_t index = 0; index < plan.ranks.size(); ++index) {
    const RankPlan& rank = plan.ranks[index];
    if (rank.shard.tp_rank == 0) {
      text +=
          fmt::format("Stage {}: layers {} to {}", rank.stage, rank.shard.layers.first, rank.shard.layers.end() - 1);
      if (plan.tp > 1) text += fmt::format(", over {}", link_within(plan, rank.stage).name);
      text += rank.experts > 0 ? fmt::format("; {}\n", slots_line(rank)) : "\n";
    }
    text += fmt::format("  {:<{}}  [{}] {:>10} of {}\n", places[index], width, memory_bar(rank),
                        format_bytes(rank.ledger.total()), format_bytes(rank.capacity_bytes));
  }
  return text;
}

// A column for the first rank of each stage, which holds at least as much as the others.
std::string ledger_lines(const Plan& plan) {
  constexpr int kColumns = 8;
  std::string text;
  for (int first = 0; first < plan.pp; first += kColumns) {
    const auto add_row = [&](std::string_view name, const auto& cell) {
      text += fmt::format("{:<20}", name);
      for (int stage = first; stage < std::min(plan.pp, first + kColumns); ++stage) {
        text += fmt::format("{:>12}", cell(plan.ranks[static_cast<size_t>(stage) * plan.tp]));
      }
      text += '\n';
    };
    text += '\n';
    add_row("On each rank of", [](const RankPlan& rank) { return fmt::format("stage {}", rank.stage); });
    for (size_t item = 0; item < kLedgerItems; ++item) {
      if (std::ranges::all_of(plan.ranks, [&](const RankPlan& rank) { return rank.ledger.bytes[item] == 0; })) continue;
      add_row("  " + spaced(item_name(static_cast<LedgerItem>(item))),
              [&](const RankPlan& rank) { return format_bytes(rank.ledger.bytes[item]); });
    }
    add_row("  planned", [](const RankPlan& rank) { return format_bytes(rank.ledger.total()); });
    add_row("  reserve, beside it", [](const RankPlan& rank) { return format_bytes(rank.reserve_bytes); });
  }
  return text;
}

std::string prediction_lines(const PlanReport& report) {
  const Plan& plan = report.plan;
  const Prediction& predicted = plan.predicted;
  std::string text = fmt::format("\nPredicted for one request ({})\n", prediction_basis(plan));
  text += fmt::format("  decode   {:.1f} tok/s at the end of the context\n", plan.decode_tokens_per_second());
  if (plan.drafts() > 0) {
    text += fmt::format("           {:.1f} tok/s with drafts, if {:.0f}% of them are right\n", report.speculative_speed,
                        100 * report.demand.workload.acceptance);
  }
  if (plan.pp > 1 && report.loads.empty()) {
    text += fmt::format("           {:.1f} tok/s in all with {} requests, one in each stage\n",
                        1 / predicted.slowest_stage, plan.pp);
  }
  text +=
      fmt::format("  prefill  {:.0f} tok/s; the first token after {} comes in {}\n", plan.prefill_tokens_per_second(),
                  plan.limits().context, format_seconds(predicted.prefill_seconds));
  if (const std::string ranges = ranges_line(plan); !ranges.empty()) text += fmt::format("  {}\n", ranges);
  if (plan.ranks.size() > 1) text += fmt::format("  traffic  {}\n", traffic_line(plan));
  text += load_table(report);
  text += fmt::format("\nA token takes {}; the bottleneck is {}\n", format_seconds(predicted.decode.total()),
                      spaced(part_name(predicted.decode.largest())));
  for (size_t part = 0; part < kParts; ++part) {
    const double share = predicted.decode.seconds[part] / predicted.decode.total();
    if (share < 0.0005) continue;
    text += fmt::format("  {:<18}{:>10}  {:>3.0f}% {}\n", spaced(part_name(static_cast<Part>(part))),
                        format_seconds(predicted.decode.seconds[part]), 100 * share,
                        std::string(std::lround(kBarWidth * share), '#'));
  }
  if (!report.suggestions.empty()) text += "\nWhat would help\n";
  for (const Suggestion& suggestion : report.suggestions) {
    text += fmt::format("  {:<18}{}\n", suggestion.flags, gain_line(suggestion));
  }
  return text;
}

std::string launch_lines(const PlanReport& report) {
  std::string text =
      fmt::format("\nTo run it{}\n  {}\n", report.saved ? "" : ", add --out plan.json; then", report.command);
  if (report.hostfile.empty()) return text;
  if (report.for_server) text += "With --cluster in place of mpirun, a server recovers from faults.\n";
  text += fmt::format("{} has a line for each rank:\n", report.hostfile_path);
  for (const RankPlan& rank : report.plan.ranks) text += fmt::format("  {}\n", rank.device.host);
  return text;
}

}  // namespace

std::string spaced(std::string_view name) {
  std::string words(name);
  std::ranges::replace(words, '_', ' ');
  return words;
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? fmt::format("{:.2f} ms", 1e3 * seconds) : fmt::format("{:.2f} s", seconds);
}

std::string plan_headline(const PlanReport& report) {
  const Plan& plan = report.plan;
  if (report.refusal)
    return fmt::format("{} does not fit; the nearest is tp {} x pp {}", report.model.family, plan.tp, plan.pp);
  const char* store = plan.store_on_disk ? ", with experts on disk" : ", with experts in host RAM";
  return fmt::format("{} fits at {}{}", report.model.family, layout_name(report.replicas(), plan.tp, plan.pp),
                     plan.all_experts_resident() ? "" : store);
}

std::string settings_line(const PlanReport& report) {
  const StageShard& shard = report.plan.ranks.front().shard;
  const WeightSettings& weights = shard.weights;
  std::string line = fmt::format("context {}, chunk {}", shard.limits.context, shard.limits.rows);
  if (shard.limits.sequences > 1) line += fmt::format(", {} sequences", shard.limits.sequences);
  line += fmt::format(", {} trunk", name_of(weights.trunk));
  if (weights.hyper_connections == Precision::kInt8) line += ", int8 hyper-connections";
  if (weights.kv == Precision::kInt8) line += ", int8 KV";
  if (weights.qpn8) line += ", QPN8";
  if (report.model.draft)
    line += shard.drafts > 0 ? fmt::format(", {} drafts", shard.drafts) : ", without its MTP head";
  if (shard.lookup > 0) line += fmt::format(", lookup {}", shard.lookup);
  if (shard.image_tokens > 0) line += fmt::format(", images of up to {} tokens", shard.image_tokens);
  return report.objective == Objective::kThroughput ? line + ", for throughput" : line;
}

std::string model_line(const ModelSpec& model) {
  std::vector<std::string> formats;
  for (const LayerSpec& layer : model.layers) {
    if (layer.feed_forward != FeedForwardKind::kMoe) continue;
    // What follows a comma is how a device holds them.
    const std::string format = describe(layer.experts);
    const std::string name = format.substr(0, format.find(','));
    if (std::ranges::count(formats, name) == 0) formats.push_back(name);
  }
  std::string line = fmt::format("{} layers", model.layers.size());
  if (!formats.empty()) {
    line += fmt::format(
        ", {} experts a layer in {}", model.moe.experts,
        formats.size() > 2 ? fmt::format("{} formats", formats.size()) : fmt::to_string(fmt::join(formats, " or ")));
  }
  const bool quantized =
      std::ranges::any_of(model.stored, [](const auto& matrix) { return matrix.second.quantized(); });
  return line + (quantized ? "; the trunk is stored quantized" : "; the trunk is stored unquantized");
}

std::vector<HostPlan> PlanReport::hosts() const {
  std::vector<HostPlan> all = plan.hosts;
  for (const Plan& replica : further_replicas) {
    for (const HostPlan& more : replica.hosts) {
      const auto host = std::ranges::find(all, more.name, &HostPlan::name);
      if (host == all.end()) {
        all.push_back(more);
        continue;
      }
      if (const auto ram = host->ram_bytes) host->ram_bytes = *ram + more.ram_bytes.value_or(0);
      host->expert_store_bytes += more.expert_store_bytes;
      host->disk_store_bytes += more.disk_store_bytes;
      host->staging_bytes += more.staging_bytes;
      host->arena_bytes += more.arena_bytes;
      host->parked_bytes += more.parked_bytes;
      host->ple_table_bytes = std::max(host->ple_table_bytes, more.ple_table_bytes);
    }
  }
  return all;
}

std::string host_line(const HostPlan& host) {
  std::string line = fmt::format("needs {} of RAM", format_bytes(host.need_bytes()));
  if (host.ram_bytes) line += " and has " + format_bytes(*host.ram_bytes);
  line += fmt::format(": expert store {}, staging {}", format_bytes(host.expert_store_bytes),
                      format_bytes(host.staging_bytes));
  if (host.arena_bytes > 0) line += ", arenas " + format_bytes(host.arena_bytes);
  if (host.parked_bytes > 0) line += ", parked prefixes " + format_bytes(host.parked_bytes);
  if (host.disk_store_bytes > 0) line += fmt::format("; {} of experts go to disk", format_bytes(host.disk_store_bytes));
  if (host.ple_table_bytes == 0) return line;
  return line + fmt::format("; the PLE table of {} is read from disk", format_bytes(host.ple_table_bytes));
}

std::string prediction_basis(const Plan& plan) {
  const DeviceSpec& first = plan.ranks.front().device.spec;
  const auto measured = [](const RankPlan& rank) { return rank.device.spec.measured; };
  const bool links = plan.ranks.size() > 1 || !plan.all_experts_resident();
  if (std::ranges::all_of(plan.ranks, measured))
    return links ? "measured kernels, published link speeds" : "measured kernels";
  return fmt::format("{}; volley bench --calibrate measures your own",
                     first.gpu() ? "kernels scaled from an H100" : "a guess at the processor");
}

std::string ranges_line(const Plan& plan) {
  const std::optional<SpeedRanges> ranges = speed_ranges(plan);
  if (!ranges) return "";
  return fmt::format(
      "Not measured on this hardware: expect {:.1f} to {:.1f} tok/s of decode, and {:.0f} to {:.0f} of prefill",
      ranges->decode.low, ranges->decode.high, ranges->prefill.low, ranges->prefill.high);
}

std::string gain_line(const Suggestion& suggestion) {
  return fmt::format("decode {:+.0f}%, prefill {:+.0f}%{}", 100 * suggestion.decode_gain, 100 * suggestion.prefill_gain,
                     suggestion.lossy ? " (lossy)" : "");
}

Link link_within(const Plan& plan, int stage) {
  std::vector<RankDevice> group;
  for (const RankPlan& rank : plan.ranks) {
    if (rank.stage == stage) group.push_back(rank.device);
  }
  return slowest_link(group);
}

std::vector<RankDevice> unused_devices(const PlanReport& report) {
  std::vector<RankDevice> unused = report.devices;
  const auto remove_those_of = [&](const Plan& plan) {
    for (const RankPlan& rank : plan.ranks) {
      std::erase_if(unused, [&](const RankDevice& device) {
        return rank.device.host == device.host && rank.device.index == device.index;
      });
    }
  };
  remove_those_of(report.plan);
  std::ranges::for_each(report.further_replicas, remove_those_of);
  return unused;
}

std::string plan_table(const PlanReport& report) {
  const Plan& plan = report.plan;
  std::string text =
      fmt::format("{} ({})\n{}\n\n", plan_headline(report), settings_line(report), model_line(report.model));
  if (report.replicas() > 1) text += "Replica 0\n";
  text += rank_lines(plan);
  for (int replica = 1; replica < report.replicas(); ++replica) {
    text += fmt::format("Replica {}\n{}", replica, rank_lines(report.further_replicas[replica - 1]));
  }
  text += "  # weights  = expert slots  + the rest\n";
  if (const size_t unused = unused_devices(report).size(); unused > 0 && !report.refusal) {
    text += fmt::format("{} of the {} GPUs are not used.{}\n", unused, report.devices.size(),
                        report.loads.empty() ? " With --users N, the plan is the fastest for several requests." : "");
  }
  if (!report.head_left_out.empty()) text += fmt::format("The MTP head is left out: {}.\n", report.head_left_out);
  if (!report.tower_left_out.empty()) text += fmt::format("The vision tower is left out: {}.\n", report.tower_left_out);
  text += ledger_lines(plan) + '\n';
  for (const HostPlan& host : report.hosts()) text += fmt::format("Host {} {}\n", host.name, host_line(host));
  return report.refusal ? text : text + prediction_lines(report) + launch_lines(report);
}

std::string calibration_table(const Calibration& calibration) {
  const auto cells = [&](const Measurement& measured) {
    const double error = predicted_seconds(measured.work, calibration.device) / measured.seconds - 1;
    return fmt::format("{:>12}{:>+7.1f}%", format_seconds(measured.seconds), 100 * error);
  };
  std::string text = fmt::format("{:<98}{:>12}{:>8}{:>12}{:>8}\n", "setting", "step", "fit", "prefill", "fit");
  for (const auto& [name, token, prefill, steps] : calibration.settings) {
    text += fmt::format("{:<98}{}{}\n", name, cells(token), cells(prefill));
    for (const auto& [step, measured] : steps) text += fmt::format("  {:<96}{}\n", step, cells(measured));
  }
  return calibration.host ? text + "\n" + host_rates_table(*calibration.host) : text;
}

std::string host_rates_table(const HostSpec& host) {
  std::string text = host.pcie_bandwidth ? fmt::format("PCIe copies {:.1f} GB/s\n", *host.pcie_bandwidth / 1e9) : "";
  text += fmt::format("{:<28}{:>10}{:>14}\n", "GB/s of experts on the CPU", "one row", "several rows");
  for (const auto& [name, rates] : host.expert_rates)
    text += fmt::format("{:<28}{:>10.1f}{:>14.1f}\n", name, rates.one_row / 1e9, rates.rows / 1e9);
  return text;
}

}  // namespace volley
