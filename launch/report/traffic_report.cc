#include "launch/report/traffic_report.h"

#include <fmt/format.h>

#include "base/bytes.h"

namespace volley {

nlohmann::ordered_json traffic_json(const Plan& plan) {
  using Json = nlohmann::ordered_json;
  const auto of = [](TokenTraffic traffic) {
    return Json{{"tensor_group_bytes", traffic.group_bytes}, {"stage_hop_bytes", traffic.hop_bytes}};
  };
  return {{"decode", of(plan.decode_traffic)},
          {"prefill", of(plan.prefill_traffic)},
          {"overlapped_from_rows", plan.halved_rows <= plan.limits().rows ? Json(plan.halved_rows) : Json()}};
}

std::string traffic_line(const Plan& plan) {
  const auto of = [&](TokenTraffic traffic) {
    const std::string group = format_bytes(static_cast<size_t>(traffic.group_bytes)) + " among tensor ranks";
    const std::string hop = format_bytes(static_cast<size_t>(traffic.hop_bytes)) + " between stages";
    return plan.pp == 1 ? group : plan.tp == 1 ? hop : group + " and " + hop;
  };
  return fmt::format("a decoded token sends {}; a prompt's {}", of(plan.decode_traffic), of(plan.prefill_traffic));
}

}  // namespace volley
