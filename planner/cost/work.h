#pragma once

#include <algorithm>

#include "model/memory/stage_memory.h"
#include "planner/cost/costs.h"
#include "planner/cost/routing.h"
#include "planner/hardware/hardware.h"

namespace volley {

// What a rank does to decode one token at the end of a full context, and to prefill a full context. For a step of
// several rows, the amounts are those of one unit of each scale.
ByCost count_work(const StageMemory& memory, const StepLimits& limits);
// The prefill alone, of `prompts` prompts of that many tokens, which share their chunks.
ByCost prefill_work(const StageMemory& memory, int tokens, int chunk, int prompts = 1);

// A decode step. Its further rows read no further weights, but for their experts.
struct DecodeLoad {
  int context = 0;  // the tokens behind each sequence
  int sequences = 1;
  double experts = 0;  // the distinct ones that a layer uses, if they are more than those of one row
  int drafts = 0;      // the passes of the MTP head that follow the step
};

// What the step does on this rank, without drafting. Only the bytes of decode follow the load.
ByCost decode_work(const StageMemory& memory, const DecodeLoad& load);

// The same for a pass of the MTP head, if the rank has one.
ByCost draft_work(const StageMemory& memory, int context);

// The bytes that the step and its drafting move on this rank: each weight that a pass uses once, and for each sequence
// the recurrent state in and out, and the visible KV.
size_t decode_bytes(const StageMemory& memory, const DecodeLoad& load);

// The chunks of a prefill of the full context.
int prefill_chunks(const StepLimits& limits);
constexpr int chunk_rows(const StepLimits& limits) { return std::min(limits.rows, limits.context); }

struct StepTimes {
  Times decode;
  Times prefill;
};

StepTimes time_work(const ByCost& work, const DeviceSpec& device);
// The part of a prefill's time that goes by its chunks, not by their rows.
double chunk_overhead(const ByCost& work, const DeviceSpec& device);

}  // namespace volley
