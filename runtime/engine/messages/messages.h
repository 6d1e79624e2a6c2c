#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "parallel/world.h"
#include "planner/cost/work.h"
#include "runtime/diagnostics/rank/self_test.h"
#include "runtime/engine/distribution.h"
#include "runtime/engine/parking/order.h"
#include "runtime/engine/rank_report.h"
#include "runtime/engine/step.h"
#include "runtime/engine/step_span.h"
#include "runtime/experts/coordinator.h"

// The messages of engine.proto as plain types, so that only messages.cc reads protobuf's slow headers.
namespace volley {

// The commands that have no argument.
enum class RankAction : uint8_t { kTakeDistributions, kReport, kSelfTest, kStartTrace, kTakeTrace, kStop };

// What rank 0 tells the other ranks to do. A DecodeLoad asks for their parts of Engine::decode_floor.
using RankCommand = std::variant<Step, Placement, ParkingOrder, DecodeLoad, RankAction>;

Message encode_command(const Step& step);
Message encode_command(const Placement& placement);
Message encode_command(const ParkingOrder& order);
Message encode_command(const DecodeLoad& load);
Message encode_command(RankAction action);
RankCommand decode_command(const Message& message);

Message encode_reply(const StepResult& result);
Message encode_reply(const std::vector<Distribution>& distributions);
Message encode_reply(const RankReport& report);
Message encode_reply(const CacheShape& shape);
Message encode_reply(const SelfTestResult& result);
Message encode_reply(Seconds decode_floor);
Message encode_reply(const std::vector<StepSpan>& trace);
Message encode_reply(const std::vector<EndedJob>& jobs);

template <class Reply>
Reply decode_reply(const Message& message);
template <>
StepResult decode_reply(const Message& message);
template <>
std::vector<Distribution> decode_reply(const Message& message);
template <>
RankReport decode_reply(const Message& message);
template <>
CacheShape decode_reply(const Message& message);
template <>
SelfTestResult decode_reply(const Message& message);
template <>
Seconds decode_reply(const Message& message);
template <>
std::vector<StepSpan> decode_reply(const Message& message);
template <>
std::vector<EndedJob> decode_reply(const Message& message);

}  // namespace volley
