#include <algorithm>
#include <nlohmann/json.hpp>

#include "launch/report/plan_reports.h"
#include "launch/report/traffic_report.h"
#include "planner/cost/speed_ranges.h"
#include "planner/cost/work.h"

namespace volley {
namespace {

using Json = nlohmann::ordered_json;

std::string line_of(const Json& object) { return object.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n'; }

size_t commonest_slot_bytes(const RankPlan& rank) {
  size_t commonest = 0;
  int most = -1;
  for (const PoolPlan& pool : rank.pools) {
    int slots = 0;
    for (const PoolPlan& other : rank.pools) slots += other.slot_bytes == pool.slot_bytes ? other.slots : 0;
    if (slots > most) commonest = pool.slot_bytes;
    most = std::max(most, slots);
  }
  return commonest;
}

Json rank_json(const RankPlan& rank) {
  Json items = Json::object();
  for (size_t item = 0; item < kLedgerItems; ++item) {
    items[std::string(item_name(static_cast<LedgerItem>(item)))] = rank.ledger.bytes[item];
  }
  Json pools = Json::array();
  for (const PoolPlan& pool : rank.pools) {
    pools.push_back({{"slot_bytes", pool.slot_bytes}, {"slots", pool.slots}, {"transit_slots", pool.transit_slots}});
  }
  return {{"host", rank.device.host},
          {"device", rank.device.name},
          {"gpu", rank.device.index},
          {"capacity_bytes", rank.capacity_bytes},
          {"reserve_bytes", rank.reserve_bytes},
          {"planned_bytes", rank.ledger.total()},
          {"items", items},
          {"expert_pools", pools},
          {"expert_slots", rank.expert_slots},
          {"expert_slot_bytes", commonest_slot_bytes(rank)},
          {"experts", rank.experts},
          {"hit_rate", rank.hit_rate}};
}

Json stages_json(const Plan& plan) {
  Json stages = Json::array();
  for (const RankPlan& rank : plan.ranks) {
    if (rank.shard.tp_rank == 0) {
      stages.push_back({{"first_layer", rank.shard.layers.first},
                        {"last_layer", rank.shard.layers.end() - 1},
                        {"link", link_within(plan, rank.stage).name},
                        {"decode_seconds", rank.decode_seconds}});
    }
    stages.back()["ranks"].push_back(rank_json(rank));
  }
  return stages;
}

Json load_json(const LoadPrediction& load) {
  return {{"users", load.users},
          {"tokens_per_second_per_user", load.tokens_per_second_per_user},
          {"tokens_per_second", load.tokens_per_second},
          {"first_token_seconds", load.first_token_seconds}};
}

Json prediction_json(const PlanReport& report) {
  const Plan& plan = report.plan;
  const Prediction& predicted = plan.predicted;
  Json parts = Json::object();
  for (size_t part = 0; part < kParts; ++part) {
    parts[std::string(part_name(static_cast<Part>(part)))] = predicted.decode.seconds[part];
  }
  Json object{{"decode_tokens_per_second", plan.decode_tokens_per_second()},
              {"speculative_tokens_per_second", report.speculative_speed},
              {"acceptance", report.demand.workload.acceptance},
              {"prefill_tokens_per_second", plan.prefill_tokens_per_second()},
              {"pipelined_tokens_per_second", 1 / predicted.slowest_stage},
              {"first_token_seconds", predicted.prefill_seconds},
              {"decode_seconds", parts},
              {"bottleneck", part_name(predicted.decode.largest())},
              {"prefill_bottleneck", part_name(predicted.prefill.largest())},
              {"basis", prediction_basis(plan)}};
  if (const std::optional<SpeedRanges> ranges = speed_ranges(plan)) {
    object["decode_range"] = {ranges->decode.low, ranges->decode.high};
    object["prefill_range"] = {ranges->prefill.low, ranges->prefill.high};
  }
  if (!report.loads.empty()) object["load"] = load_json(report.loads.front().load);
  if (report.max_users) object["max_users"] = *report.max_users;
  return object;
}

Json host_rates(const HostSpec& host) {
  Json object{{"pcie_gb_s", host.pcie_bandwidth ? Json(*host.pcie_bandwidth / 1e9) : Json()},
              {"ram_gb_s", host.ram_bandwidth / 1e9}};
  for (const auto& [name, rates] : host.expert_rates)
    object["experts_gb_s"][name] = {rates.one_row / 1e9, rates.rows / 1e9};
  return object;
}

}  // namespace

std::string plan_json(const PlanReport& report) {
  const Plan& plan = report.plan;
  Json object{{"fits", !report.refusal},
              {"replicas", report.replicas()},
              {"tp", plan.tp},
              {"pp", plan.pp},
              {"context", plan.limits().context},
              {"chunk", plan.limits().rows},
              {"draft", plan.drafts()},
              {"draft_left_out", report.head_left_out.empty() ? Json() : Json(report.head_left_out)},
              {"lookup", plan.lookup()},
              {"image_tokens", plan.image_tokens()},
              {"vision_left_out", report.tower_left_out.empty() ? Json() : Json(report.tower_left_out)},
              {"qpn8", plan.ranks.front().shard.weights.qpn8},
              {"stages", stages_json(plan)}};
  for (const Plan& replica : report.further_replicas) {
    object["further_replicas"].push_back({{"tp", replica.tp}, {"pp", replica.pp}, {"stages", stages_json(replica)}});
  }
  for (const HostPlan& host : report.hosts()) {
    object["hosts"].push_back({{"name", host.name},
                               {"ram_bytes", host.ram_bytes ? Json(*host.ram_bytes) : Json()},
                               {"needed_bytes", host.need_bytes()},
                               {"items",
                                {{"expert_store", host.expert_store_bytes},
                                 {"staging", host.staging_bytes},
                                 {"arenas", host.arena_bytes},
                                 {"parked_prefixes", host.parked_bytes}}},
                               {"mapped_store_bytes", host.disk_store_bytes},
                               {"mapped_ple_table_bytes", host.ple_table_bytes}});
  }
  if (report.refusal) {
    object["reason"] = report.refusal->message;
    object["fits_with"] = report.refusal->flags.empty() ? Json() : Json(report.refusal->flags);
    return line_of(object);
  }
  object["predicted"] = prediction_json(report);
  object["traffic"] = traffic_json(plan);
  for (const LayoutLoad& layout : report.loads) {
    object["layouts"].push_back(
        {{"replicas", layout.replicas}, {"tp", layout.tp}, {"pp", layout.pp}, {"load", load_json(layout.load)}});
  }
  object["suggestions"] = Json::array();
  for (const Suggestion& suggestion : report.suggestions) {
    object["suggestions"].push_back({{"flags", suggestion.flags},
                                     {"lossy", suggestion.lossy},
                                     {"decode_gain", suggestion.decode_gain},
                                     {"prefill_gain", suggestion.prefill_gain}});
  }
  object["command"] = report.command;
  object["hostfile"] = report.hostfile;
  return line_of(object);
}

std::string comparison_json(std::span<const FormatReport> formats) {
  Json rows = Json::array();
  for (const FormatReport& format : formats) {
    const std::optional<PlanReport>& report = format.report;
    Json row{{"flags", format.flags}, {"download_bytes", format.download_bytes}, {"fits", report && !report->refusal}};
    if (!report) {
      row["reason"] = format.problem;
    } else if (!report->refusal) {
      row.update({{"replicas", report->replicas()},
                  {"tp", report->plan.tp},
                  {"pp", report->plan.pp},
                  {"context", report->plan.limits().context},
                  {"ram_bytes", most_ram(*report)},
                  {"resident_share", resident_share(report->plan)},
                  {"predicted", prediction_json(*report)}});
    }
    rows.push_back(row);
  }
  return line_of({{"formats", rows}});
}

std::string calibration_json(const Calibration& calibration) {
  Json object{{"device", calibration.device.name}};
  for (const Cost cost : kAllCosts) {
    object["constants"][std::string(info(cost).name)] = calibration.device.constants[cost];
  }
  const auto fitted = [&](const Measurement& measured) { return predicted_seconds(measured.work, calibration.device); };
  for (const auto& [name, token, prefill, steps] : calibration.settings) {
    Json of_steps = Json::array();
    for (const auto& [step, measured] : steps)
      of_steps.push_back({{"name", step}, {"seconds", measured.seconds}, {"fitted_seconds", fitted(measured)}});
    object["settings"].push_back({{"name", name},
                                  {"decode_seconds", token.seconds},
                                  {"fitted_decode_seconds", fitted(token)},
                                  {"prefill_seconds", prefill.seconds},
                                  {"fitted_prefill_seconds", fitted(prefill)},
                                  {"steps", of_steps}});
  }
  if (calibration.host) object["host"] = host_rates(*calibration.host);
  return line_of(object);
}

std::string host_rates_json(const HostSpec& host) { return line_of({{"host", host_rates(host)}}); }

}  // namespace volley
