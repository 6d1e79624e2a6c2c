#include "runtime/engine/scheduler/batcher.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/error.h"
#include "runtime/engine/bad_logits.h"
#include "runtime/engine/scheduler/common_length.h"

namespace volley {
namespace {

// A request waits for another to prefill their common prefix only if that saves it at least this many tokens.
constexpr int kLeastSharedTokens = 2 * kPageTokens;
// Drafts are weighed as if each sequence had this many tokens.
constexpr int kUsualContext = 4096;
constexpr std::chrono::milliseconds kStorePollInterval{1};

bool can_decode_now(const Task& task) { return task.decoding() && task.steps_in_flight == 0 && !task.finished(); }

SequenceMemory memory_for(const StepRunner& engine, const SchedulerOptions& options) {
  const StageShard& shard = engine.plan().ranks.front().shard;
  if (options.max_queue < 0) throw BadInput("the queue holds {} requests, and must hold 0 or more", options.max_queue);
  if (options.save_interval < 1) throw BadInput("the save interval is {}, and must be above 0", options.save_interval);
  if (options.kv_pages < 0 || options.kv_pages > shard.kv_pages) {
    throw BadInput("{} KV pages were asked for, and the plan has {}", options.kv_pages, shard.kv_pages);
  }
  return {options.kv_pages > 0 ? options.kv_pages : shard.kv_pages, shard.state_slots, has_recurrent_state(engine),
          options.prefix_cache ? engine.parking() : nullptr};
}

}  // namespace

bool has_recurrent_state(const StepRunner& engine) {
  const ModelSpec& model = engine.model();
  return engine.plan().drafts() > 0 || model.attention.indexer.heads > 0 ||
         std::ranges::any_of(model.layers, [](const LayerSpec& layer) {
           return layer.mixer == MixerKind::kDeltaNet || layer.ngram_index >= 0;
         });
}

Batcher::Batcher(StepRunner& engine, const SchedulerOptions& options)
    : engine_(engine),
      options_(options),
      limits_(engine.plan().limits()),
      step_costs_(step_costs(engine.model(), engine.plan(), std::min(limits_.context, kUsualContext))),
      memory_(memory_for(engine, options)),
      images_(engine.model().tower, engine.plan().ranks.front().shard) {
  limits_.context = static_cast<int>(std::min<int64_t>(limits_.context, int64_t{memory_.pages().size()} * kPageTokens));
  publish_stats();
}

void Batcher::check(const Request& request) const {
  check_request(request, limits_.context, engine_.model().vocabulary);
  images_.check(request);
}

void Batcher::add(Request request, std::shared_ptr<RequestOutput> output) {
  output->signal_cancellation(queue_needs_sweep_);
  const Task& task = waiting_.emplace_back(next_id_++, std::move(request), std::move(output), limits_.context,
                                           engine_.model().vocabulary);
  if (task.finished() || task.output().cancelled()) *queue_needs_sweep_ = true;
  publish_stats();
}

bool Batcher::advance() {
  if (Parking* parking = memory_.parking()) parking->poll();
  retire_ended();
  if (std::ssize(in_flight_) < engine_.plan().pp) {
    admit();
    const bool submitted = submit_step();
    publish_stats();
    if (submitted) return true;
  }
  const bool collecting = !in_flight_.empty();
  if (collecting) collect();
  retire_ended();
  if (!collecting && store_awaited_) std::this_thread::sleep_for(kStorePollInterval);
  return collecting || store_awaited_ || images_.await_pixels();
}

void Batcher::store_prefixes() {
  memory_.store_all();
  publish_stats();
}

void Batcher::collect_all() {
  while (!in_flight_.empty()) {
    collect();
    retire_ended();
  }
}

// Starts requests in order of arrival. One that waits for another to prefill their common prefix, or for the store,
// still counts against the limit on sequences, so that later requests cannot crowd it out.
void Batcher::admit() {
  store_awaited_ = false;
  auto places = limits_.sequences - std::ssize(running_);
  for (auto next = waiting_.begin(); next != waiting_.end() && places > 0; --places) {
    const auto task = next++;
    if (const std::optional<Task::Leader> awaited = task->leader) {
      const auto leader = std::ranges::find(running_, awaited->id, &Task::id);
      if (leader != running_.end() && leader->sequence.processed < awaited->length) continue;
      task->leader.reset();
    }
    const PrefixCache::Match match =
        task->avoids_cache ? PrefixCache::Match() : memory_.find(task->resumable(), task->partition());
    if (waits_for_store(*task, match.length)) continue;
    const std::optional<ParkedPrefix> parked =
        task->avoids_cache ? std::nullopt : memory_.find_parked(task->resumable(), task->partition(), match.length);
    if (follows_another(*task, parked ? parked->length : match.length)) continue;
    if (!start(*task, match, parked)) break;
    running_.splice(std::ranges::upper_bound(running_, task->id, {}, &Task::id), waiting_, task);
  }
}

bool Batcher::waits_for_store(Task& task, int cached) {
  if (!task.fetch && !task.avoids_cache) task.fetch = memory_.fetch(task.resumable(), task.partition(), cached);
  const bool waits = task.fetch && task.fetch->pending();
  store_awaited_ |= waits;
  return waits;
}

bool Batcher::follows_another(Task& task, int cached) {
  if (!options_.prefix_cache || task.started || !memory_.would_save(Worth::kLikely)) return false;
  const auto prompt = task.resumable().first(std::min<size_t>(task.resumable().size(), task.prompt_length) - 1);
  Task* leader = nullptr;
  int longest = cached + kLeastSharedTokens - 1;
  for (Task& other : running_) {
    if (other.partition() != task.partition() || other.sequence.processed >= other.prompt_length) continue;
    const int common = common_length(prompt, other.sequence.tokens);
    const int length = memory_.recurrent() ? fork_point(common, task.boundaries()) : common;
    if (length <= longest || length <= other.sequence.processed) continue;
    leader = &other;
    longest = length;
  }
  if (leader == nullptr) return false;
  Worth& worth = leader->save_points[longest];
  worth = std::max(worth, Worth::kLikely);
  task.leader = {leader->id, longest};
  return true;
}

bool Batcher::start(Task& task, PrefixCache::Match match, const std::optional<ParkedPrefix>& parked) {
  const auto source = match.prefix != nullptr ? std::optional(match.prefix->author) : std::nullopt;
  if (!memory_.start(task.sequence, task.partition(), match)) return false;
  task.unproven_source = source;
  task.fetch.reset();
  if (parked) {
    memory_.restore(task.sequence, *parked, task.author());
    task.unproven_source = source.value_or(task.id);
    match = {.length = parked->length, .known = std::max(match.known, parked->length)};
  }
  if (options_.prefix_cache) {
    task.save_points = memory_.recurrent() ? choose_save_points(task.prompt_length, task.boundaries(), match)
                                           : SavePoints{{task.prompt_length, Worth::kTurn}};
  }
  if (task.avoids_cache && task.generated() == 0) task.output().start(0);
  if (std::exchange(task.started, true)) return true;
  task.output().start(match.length);
  task.output().leave_queue(task.output().age());
  counts_.prompt_tokens += task.prompt_length;
  counts_.cached_tokens += match.length;
  return true;
}

void Batcher::requeue(Tasks::iterator task) {
  waiting_.splice(std::ranges::upper_bound(waiting_, task->id, {}, &Task::id), running_, task);
  *queue_needs_sweep_ = true;
}

Batcher::Tasks Batcher::take_ended_from_queue() {
  Tasks ended;
  if (!queue_needs_sweep_->exchange(false)) return ended;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto task = next++;
    if (task->output().cancelled()) task->finish(FinishReason::kCancelled);
    if (task->finished()) ended.splice(ended.end(), waiting_, task);
  }
  return ended;
}

void Batcher::retire_ended() {
  Tasks ended = take_ended_from_queue();
  for (auto next = running_.begin(); next != running_.end();) {
    const auto task = next++;
    if (task->output().cancelled()) task->finish(FinishReason::kCancelled);
    if (task->steps_in_flight > 0 || !(task->finished() || task->spoiled)) continue;
    if (task->spoiled) {
      memory_.forget(task->id);
      memory_.forget_parked(task->sequence, task->partition());
    }
    vacate(*task);
    if (!task->spoiled) {
      ended.splice(ended.end(), running_, task);
    } else if (const std::optional<RequestId> source = std::exchange(task->unproven_source, {})) {
      // A prefix is saved before its logits have been checked, so the bad values may come from the prefix that this
      // request resumed. Drop that prefix, and start the request again without the cache.
      memory_.forget(*source);
      task->spoiled = false;
      task->avoids_cache = true;
      requeue(task);
    } else {
      task->finish(FinishReason::kFailed, describe_bad_logits(task->resumable().size() - 1));
      ended.splice(ended.end(), running_, task);
    }
  }
  // The stats are published first, so a caller that sees its finish reason also sees its memory freed.
  publish_stats();
  for (const Task& task : ended) task.report();
}

void Batcher::vacate(Task& task) {
  if (options_.prefix_cache && !task.spoiled) {
    memory_.retire(task.sequence, task.author());
  } else {
    memory_.release(task.sequence);
  }
}

bool Batcher::submit_step() {
  // The decodes are split into equal groups, one for each stage, so that all stages have work.
  Batch batch{.group = ceil_div(static_cast<int>(std::ranges::count_if(running_, &Task::decoding)), engine_.plan().pp)};
  if (decodes_held_ || add_decodes(batch)) add_prefills(batch);
  if (batch.parts.empty() && batch.step.tower.pieces.count == 0) return false;
  memory_.move_copies_to(batch.step);
  ++counts_.steps;
  counts_.rows += batch.step.rows.size();
  if (!in_flight_.empty()) ++counts_.overlapped_steps;
  engine_.submit(batch.step);
  for (const Part& part : batch.parts) save_if_due(*part.task, part.first_position);
  in_flight_.push_back(std::move(batch.parts));
  return true;
}

// Returns false if an older sequence waits for the KV pages of the youngest. The step must then take no prefill,
// because the youngest can be preempted only when it has no step in flight.
bool Batcher::add_decodes(Batch& batch) {
  if (batch.group == 0) return true;
  // Drafts take only rows that no other decode needs, and leave half for the prompts.
  const bool prompts_wait = !std::ranges::all_of(running_, &Task::decoding);
  const int guesses = std::max(limits_.rows / (prompts_wait ? 2 : 1) / batch.group - 1, 0);
  const Plan& plan = engine_.plan();
  int spare = rows_for_copies(batch.group, guesses);
  for (Task& task : running_) {
    if (std::ssize(batch.parts) == batch.group) break;
    if (!can_decode_now(task)) continue;
    if (make_room_for_next_token(task)) {
      const int drafted = std::min(guesses, task.draft_policy().drafted());
      task.choose_guesses(drafted, std::min({plan.lookup(), guesses, drafted + spare}), {batch.group, step_costs_});
      spare -= std::max(task.guesses() - drafted, 0);
      add_rows(batch, task, 1, task.guesses());
    } else if (&task != &running_.back()) {
      return false;
    }
  }
  return true;
}

// What is left of the rows for which copies are planned, after the group's decodes, the head's drafts and a sample for
// each prompt.
int Batcher::rows_for_copies(int group, int most_drafted) const {
  int rows = engine_.plan().ranks.front().shard.lookup_rows();
  for (const Task& task : running_) {
    if (!task.decoding()) {
      --rows;
    } else if (can_decode_now(task) && group-- > 0) {
      rows -= 1 + std::min(most_drafted, task.draft_policy().drafted());
    }
  }
  return std::max(rows, 0);
}

bool Batcher::make_room_for_next_token(Task& task) {
  while (!memory_.grow(task.sequence, task.sequence.processed + 1)) {
    const auto youngest = std::prev(running_.end());
    if (&*youngest == &task || youngest->steps_in_flight > 0) return false;
    vacate(*youngest);
    requeue(youngest);
    ++counts_.preemptions;
  }
  return true;
}

// The oldest prompt gets at least half of the free rows, so that it cannot starve. The other rows go first to the
// prompts with the fewest tokens left.
void Batcher::add_prefills(Batch& batch) {
  struct Share {
    Task* task;
    int wanted;
    int rows = 0;
  };
  if (images_.add_work(batch.step, running_)) ++counts_.encoded_images;
  std::vector<Share> shares;
  for (Task& task : running_) {
    if (!task.decoding() && images_.rows_ready(task) > 0 && !task.finished())
      shares.push_back({&task, std::min(rows_until_save(task), images_.rows_ready(task))});
  }
  if (shares.empty()) return;
  int spare = limits_.rows - static_cast<int>(batch.step.rows.size());
  if (options_.paced_rows > 0 && std::ranges::any_of(running_, &Task::decoding))
    spare = std::min(spare, options_.paced_rows);
  const auto grant = [&](Share& share, int most) {
    const int rows = std::min(share.wanted - share.rows, most);
    share.rows += rows;
    spare -= rows;
  };
  grant(shares.front(), ceil_div(spare, 2));
  std::ranges::stable_sort(shares, {}, [](const Share& share) { return share.task->unprocessed(); });
  for (Share& share : shares) grant(share, spare);
  for (const Share& share : shares) {
    if (share.rows > 0) add_rows(batch, *share.task, share.rows, 0);
  }
}

void Batcher::add_rows(Batch& batch, Task& task, int rows, int guesses) {
  const int first_position = task.sequence.processed;
  const int drafts = rows == task.unprocessed() ? drafts_for(task) : 0;
  // Drafts never preempt another request: if pages are short, there are fewer drafts.
  const int length = static_cast<int>(task.sequence.tokens.size());
  if (guesses + drafts > 0) memory_.grow(task.sequence, std::min(length + guesses + drafts, limits_.context));
  const std::optional<Task::Outputs> outputs = task.add_to(batch.step, rows, {guesses, drafts});
  if (!outputs) return;
  ++task.steps_in_flight;
  batch.parts.push_back({&task, *outputs, first_position});
}

int Batcher::drafts_for(const Task& task) const {
  const Plan& plan = engine_.plan();
  // Requests that are still in prefill count too, since they may decode in the step that verifies these drafts.
  const int sequences = ceil_div(static_cast<int>(running_.size()), plan.pp);
  // The last two tokens need no drafts: this step gives one, and the next gives another without any.
  const int most = std::max(std::min({plan.drafts(), task.tokens_left() - 2, limits_.rows / sequences - 1}), 0);
  return plan.drafts_asked_for ? most : task.draft_policy().choose_drafts(most, {sequences, step_costs_});
}

// Recurrent state can be saved only between steps, so a prefill chunk must end at the next save point.
int Batcher::rows_until_save(const Task& task) const {
  const int processed = task.sequence.processed;
  int rows = task.unprocessed();
  if (!options_.prefix_cache || !memory_.recurrent()) return rows;
  if (memory_.would_save(Worth::kSpare))
    rows = std::min(rows, options_.save_interval - processed % options_.save_interval);
  for (const auto [length, worth] : task.save_points) {
    if (length > processed && memory_.would_save(worth)) return std::min(rows, length - processed);
  }
  return rows;
}

void Batcher::save_if_due(Task& task, int processed_before) {
  if (!options_.prefix_cache) return;
  const int processed = task.sequence.processed;
  const auto point = task.save_points.upper_bound(processed_before);
  if (point != task.save_points.end() &&
      (memory_.recurrent() ? point->first == processed : point->first <= processed)) {
    memory_.save(task.sequence, point->second, task.author());
  } else if (processed / options_.save_interval > processed_before / options_.save_interval) {
    memory_.save(task.sequence, Worth::kSpare, task.author());
  }
}

void Batcher::collect() {
  const StepResult result = engine_.collect();
  for (const Part& part : in_flight_.front()) {
    Task& task = *part.task;
    --task.steps_in_flight;
    const int generated = task.generated();
    const int processed = task.sequence.processed;
    counts_.drafts += task.take(result, part.outputs);
    counts_.generated_tokens += task.generated() - generated;
    save_if_due(task, processed);
  }
  in_flight_.pop_front();
}

void Batcher::publish_stats() {
  counts_.waiting = static_cast<int>(waiting_.size());
  counts_.running = static_cast<int>(running_.size());
  counts_.kv_pages = memory_.pages().size();
  counts_.kv_pages_running = memory_.pages().used();
  counts_.kv_pages_cached = memory_.pages().cached();
  counts_.saved_prefixes = memory_.saved_prefixes();
  counts_.state_slots_free = memory_.free_slots();
  if (const Parking* parking = memory_.parking()) counts_.parking = parking->stats();
  const std::scoped_lock lock(stats_mutex_);
  stats_ = counts_;
}

SchedulerStats Batcher::stats() const {
  const std::scoped_lock lock(stats_mutex_);
  return stats_;
}

}  // namespace volley
