#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/rows.h"
#include "planner/ledger.h"
#include "rpc/rank_process.h"
#include "runtime/engine/rank_report.h"
#include "runtime/engine/scheduler/options.h"

namespace volley {

enum class JobState : uint8_t { kLoading, kReady, kDraining, kFailed };

// While the job loads, only the process is known.
struct RankStatus {
  RankProcess process;
  int stage = 0;
  Range layers;
  size_t capacity_bytes = 0;
  Ledger ledger;
  RankReport report;
};

struct JobStatus {
  JobState state = JobState::kLoading;
  std::vector<RankStatus> ranks;
  SchedulerStats scheduler;
};

// The tokens of one request. Destroying it cancels whatever is left of the request.
class TokenStream {
 public:
  virtual ~TokenStream() = default;

  // As Answer::wait.
  virtual AnswerUpdate wait(Seconds patience) = 0;
};

// All that the HTTP front knows of the job behind it. Any thread may call it.
class JobLink {
 public:
  virtual ~JobLink() = default;

  virtual JobState state() const = 0;
  virtual JobStatus status() = 0;
  // Null if the queue is full or the job is not ready. BadInput for a request that can never run.
  virtual std::unique_ptr<TokenStream> submit(Request request) = 0;
};

}  // namespace volley
