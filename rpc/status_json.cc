#include "rpc/status_json.h"

#include <array>

#include "rpc/json_text.h"

namespace volley {
namespace {

const char* name_of(JobState state) {
  return std::array{"loading", "ready", "draining", "failed"}.at(static_cast<size_t>(state));
}

Json rank_json(size_t number, const RankStatus& rank, JobState state) {
  Json entry{{"rank", number}, {"host", rank.process.host}, {"pid", rank.process.pid}, {"state", name_of(state)}};
  if (rank.layers.count == 0) return entry;
  Json items;
  for (size_t item = 0; item < kLedgerItems; ++item) {
    items[std::string(item_name(static_cast<LedgerItem>(item)))] = rank.ledger.bytes[item];
  }
  entry.update({{"device", rank.report.device},
                {"stage", rank.stage},
                {"first_layer", rank.layers.first},
                {"last_layer", rank.layers.first + rank.layers.count - 1},
                {"capacity_bytes", rank.capacity_bytes},
                {"planned_bytes", rank.report.planned_bytes},
                {"allocated_bytes", rank.report.allocated_bytes},
                {"items", items},
                {"expert_slots", rank.report.expert_slots},
                {"expert_hits", rank.report.expert_hits},
                {"expert_misses", rank.report.expert_misses},
                {"expert_uploads", rank.report.expert_uploads}});
  return entry;
}

}  // namespace

std::string status_json(const ServedModel& model, const JobStatus& job) {
  const SchedulerStats& stats = job.scheduler;
  Json status{
      {"state", name_of(job.state)},
      {"model", model.name},
      {"context", model.context},
      {"requests",
       {{"running", stats.running},
        {"waiting", stats.waiting},
        {"max_running", model.sequences},
        {"max_waiting", model.queue}}},
      {"tokens",
       {{"prompt", stats.prompt_tokens}, {"cached", stats.cached_tokens}, {"generated", stats.generated_tokens}}},
      {"draft", {{"proposed", stats.drafts.proposed}, {"accepted", stats.drafts.accepted}}},
      {"kv_pages", {{"total", stats.kv_pages}, {"running", stats.kv_pages_running}, {"cached", stats.kv_pages_cached}}},
      {"saved_prefixes", stats.saved_prefixes},
      {"ranks", Json::array()}};
  for (size_t rank = 0; rank < job.ranks.size(); ++rank)
    status["ranks"].push_back(rank_json(rank, job.ranks[rank], job.state));
  return json_text(status);
}

std::string model_json(const ServedModel& model, int64_t created) {
  return json_text({{"id", model.name},
                    {"object", "model"},
                    {"created", created},
                    {"owned_by", "volley"},
                    {"max_model_len", model.context}});
}

}  // namespace volley
