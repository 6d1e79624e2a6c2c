#include "runtime/engine/stage.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <numeric>

#include "base/random.h"
#include "parallel/activity.h"
#include "runtime/engine/forward.h"
#include "runtime/engine/tower.h"

namespace volley {
namespace {

// A step loses about 4% without its graph. Here that does not come on top of a change to slower kernels.
constexpr int kMostGraphRows = 24;

// A CUDA graph samples after every row, so the outputs that nobody asked for are padded with row 0.
void add_requests(const Step& step, const Head& head, size_t count, Uploads& uploads) {
  std::vector<int32_t> rows = step.output_rows;
  std::vector<SampleRequest> requests = step.requests;
  rows.resize(count);
  requests.resize(count);
  for (const int32_t output : step.ranked) requests[output].ranked = true;
  uploads.add<int32_t>(rows, head.output_rows.data());
  uploads.add<SampleRequest>(requests, head.requests.data());
  uploads.add(std::span(step.seen), head.seen.data());
  uploads.add(std::span(step.masks), head.masks.data());
}

// A rank that is timed alone gets nothing from the others. Random rows in their place keep its routing realistic.
void stand_in_for_other_ranks(const StageMemory& memory, Backend& backend) {
  const Rows<float> rows = memory.activations.residual;
  std::vector<float> values(rows.flat().size());
  for (size_t index = 0; index < values.size(); ++index)
    values[index] = static_cast<float>(static_cast<int32_t>(mix_bits(index))) * 0x1p-30F;
  backend.upload<float>(values, rows.data);
  if (!memory.sharing.incoming.empty())
    backend.pack_wire(rows.columns(0, memory.residual.hidden), memory.sharing.incoming);
}

}  // namespace

Stage::Stage(World& world, const Plan& plan, std::unique_ptr<Backend> backend, const WeightSource& weights, int threads,
             const Progress& progress, const CacheOptions& cache_options, AllReduce all_reduce,
             const ParkingOptions& parking)
    : plan_(plan.ranks.at(world.rank())),
      halved_rows_(plan.halved_rows),
      backend_(std::move(backend)),
      device_memory_(backend_->allocate(plan_.ledger.total())),
      arena_(device_memory_.bytes(), plan_.ledger),
      memory_(lay_out_stage(weights.model(), plan_.shard, arena_)),
      images_(memory_, weights.model().attention.indexer.ratio, *backend_),
      // Connecting waits for all ranks, so it comes before the load, which they may finish minutes apart.
      communicator_(std::make_unique<TracedCommunicator>(
          connect_communicator(world, {plan.tp, plan.pp}, *backend_, all_reduce), *backend_)) {
  backend_->use_workspace(memory_.workspace);
  if (memory_.sharing.ranks > plan.tp) stand_in_for_other_ranks(memory_, *backend_);
  if (cache_options.locality && (memory_.cache || !cache_options.steers_only_cached)) {
    script_.emplace(memory_, plan_.shard, *cache_options.locality, *backend_);
  }
  if (memory_.cache) cache_ = std::make_unique<ExpertCache>(world, plan, memory_, *backend_, threads, cache_options);
  for (const Layer& layer : memory_.layers) {
    if (!layer.ngram) continue;
    if (!ngrams_) ngrams_.emplace(*backend_, threads);
    ngrams_->add(weights.ngram_table(layer.index), layer.ngram->embeddings);
  }
  if (plan.parking.blocks > 0) {
    parking_ = std::make_unique<RankParking>(plan, world.rank(), memory_, *backend_, weights, parking, threads);
  }
  pin_expert_stores(world, plan, cache_.get(), threads, progress);
  weights.load(cache_ ? cache_->load_targets() : LoadTargets(memory_), *backend_, threads, progress);
  start_caches(world, plan, cache_.get());
  const StageShard& shard = plan_.shard;
  decode_ = GraphBuckets(
      *backend_, std::min(shard.decode_rows(), kMostGraphRows), shard.limits.context, [this](int rows, int max_length) {
        forward(memory_, *backend_, *communicator_, cache_.get(), {graph_batch(rows, max_length), rows});
      });
  rollback_ = std::make_unique<Rollback>(memory_, shard, *backend_);
  if (memory_.head && memory_.draft) {
    drafter_ =
        std::make_unique<Drafter>(memory_, *memory_.head, *memory_.draft, shard, *backend_, *communicator_, images_);
  }
  backend_->wait();
  backend_->forget_kernels_run();
}

void Stage::enqueue(const Step& step) {
  note_operation("finishing the step before");
  backend_->wait();
  note_step();
  ranked_ = step.ranked;
  make_copies(step);
  rollback_->settle(step);
  if (memory_.tower) run_tower(*memory_.tower, *backend_, *communicator_, step.tower);
  if (step.rows.empty()) return;
  communicator_->begin_step(step);
  if (cache_) cache_->begin_step(static_cast<int>(step.rows.size()));
  run_rows(step);
  if (drafter_) drafter_->run(step);
  communicator_->end_step();
}

std::vector<EndedJob> Stage::perform(const ParkingOrder& order) {
  note_operation("parking prefixes");
  const Step copies{.copies = order.copies, .page_copies = order.page_copies};
  make_copies(copies);
  rollback_->settle(copies);
  return parking_->perform(order, *rollback_);
}

void Stage::make_copies(const Step& step) {
  const auto copy = [&](std::span<const StateRegion> regions, int32_t from, int32_t to) {
    if (from == to) return;
    for (const auto [base, bytes] : regions) backend_->copy_bytes({base + from * bytes, bytes}, base + to * bytes);
  };
  for (const auto [from, to] : step.copies) copy(memory_.state, from, to);
  for (const auto [from, to] : step.page_copies) copy(memory_.paged, from, to);
}

void Stage::run_rows(const Step& step) {
  const int rows = static_cast<int>(step.rows.size());
  const std::span<const int32_t> image_rows = images_.begin_step(step);
  if (script_) script_->begin_step(step.segments);
  // The graphs are for text, which should not pay for the launches that embed an image.
  const bool has_graph = suits_graph(step) && image_rows.empty();
  upload_inputs(step, has_graph ? step.rows.size() : step.requests.size());
  if (ngrams_) ngrams_->upload(step);
  LogitsObserver observe;
  if (step.describe) {
    observe = [&](int first, Rows<float> logits) {
      if (plan_.shard.tp_rank == 0) describe_outputs(step, first, logits);
    };
  }
  if (has_graph) {
    decode_.run(rows, length_of(step.rows));
    if (const std::optional<Head>& head = memory_.head; head && observe) {
      observe(0, head->logits.first(static_cast<int>(step.requests.size())).columns(0, head->vocabulary));
    }
  } else {
    Batch batch = batch_of(step);
    batch.image_rows = image_rows;
    std::vector<Batch> halves;
    if (rows >= halved_rows_ && shares_rows(memory_.sharing.ranks, rows))
      halves = upload_halves(memory_.sharing, batch, step.rows, step.segments, *backend_);
    forward(memory_, *backend_, *communicator_, cache_.get(),
            {batch, static_cast<int>(step.requests.size()), halves, observe});
  }
}

// Past kFewRows a graph is only for decodes, whose segments the kernels for a few rows can take.
Batch Stage::graph_batch(int rows, int max_length) const {
  Batch batch = device_batch(memory_.activations, rows, max_length);
  if (rows > kFewRows) batch.most_segment_rows = plan_.shard.guesses() + 1;
  return batch;
}

// With that many rows, the ranks of a group also keep the logits of different rows.
bool Stage::suits_graph(const Step& step) const {
  const int rows = static_cast<int>(step.rows.size());
  if (!decode_.has_graph(rows)) return false;
  return rows <= kFewRows ||
         (!step.describe && batch_of(step).longest_segment() <= graph_batch(rows, 1).longest_segment());
}

// Without a graph, the launches can suit the step.
Batch Stage::batch_of(const Step& step) const {
  Batch batch = device_batch(memory_.activations, static_cast<int>(step.rows.size()), length_of(step.rows));
  batch.segments = batch.segments.first(step.segments.size());
  batch.most_segment_rows = std::ranges::max(step.segments, {}, &Segment::rows).rows;
  return batch;
}

void Stage::upload_inputs(const Step& step, size_t outputs) {
  const Activations& buffers = memory_.activations;
  Uploads uploads;
  uploads.add_rows(buffers, step.rows, step.segments);
  std::span<const int32_t> pages = step.pages;
  for (int index = 0; index < std::ssize(step.segments); ++index) {
    const int count = page_count(step.segments[index]);
    uploads.add(pages.first(count), buffers.pages[index]);
    pages = pages.subspan(count);
  }
  if (memory_.head) add_requests(step, *memory_.head, outputs, uploads);
  if (drafter_) drafter_->add_sources(step, uploads);
  uploads.send(*backend_);
}

void Stage::describe_outputs(const Step& step, int first, Rows<float> logits) {
  const size_t buckets = step.buckets.empty() ? 0 : bucket_tokens(logits.cols);
  for (int row = 0; row < logits.rows; ++row) {
    distributions_.push_back(describe_logits(backend_->download(std::span(logits[row], logits.cols)),
                                             std::span(step.buckets).subspan((first + row) * buckets, buckets)));
  }
}

// Without drafts, one download brings the samples and the alternatives.
StepResult Stage::result(size_t count) {
  if (!memory_.head) throw Failure("stage {} has no head to sample from", plan_.stage);
  const size_t drafts = drafter_ ? drafter_->draft_count() : 0;
  StepResult result;
  if (!ranked_.empty()) {
    const std::vector<RankedSample> outputs = backend_->download(memory_.head->ranked.first(count));
    for (const int32_t output : ranked_) {
      const auto& tokens = outputs.at(output).alternatives;
      result.alternatives.emplace_back(tokens.begin(), std::ranges::find(tokens, kNoToken, &TokenLogprob::token));
    }
    std::ranges::transform(outputs, std::back_inserter(result.samples), &RankedSample::sample);
  }
  if (ranked_.empty() || drafts > 0) result.samples = backend_->download(memory_.head->samples.first(count + drafts));
  if (drafter_) result.drafts = drafter_->take_drafts(result.samples);
  return result;
}

CacheShape Stage::cache_shape() const {
  if (cache_) return cache_->policy().shape();
  CacheShape shape;
  for (const Layer& layer : memory_.layers) {
    const auto* moe = std::get_if<MoeBlock>(&layer.feed_forward);
    if (moe == nullptr) continue;
    shape.experts = moe->shape.experts;
    shape.top_k = moe->shape.top_k;
    shape.pool_of_layer.push_back(0);
    shape.slots_of_layer.push_back(shape.experts);
  }
  return shape;
}

// A cache keeps its counts on the host. Without one they must be downloaded from the device.
CacheReport Stage::cache_report(int rank, uint64_t steps) {
  if (!cache_) {
    RankReport all = report();
    return {rank, steps, all.expert_hits, 0, std::move(all.expert_residents), std::move(all.expert_uses)};
  }
  const CachePolicy& policy = cache_->policy();
  const CacheCounts& counts = cache_->counts();
  return {rank, steps, counts.hits, counts.misses, policy.residents(), {policy.uses().begin(), policy.uses().end()}};
}

void Stage::place(const Placement& placement) {
  if (!cache_ || placement.stage != plan_.stage || placement.version <= placement_) return;
  cache_->policy().set_shares(placement.slots_of_layer);
  placement_ = placement.version;
}

RankReport Stage::report() {
  RankReport report{.device = backend_->name(),
                    .planned_bytes = plan_.ledger.total(),
                    .allocated_bytes = arena_.carved().total(),
                    .expert_slots = plan_.expert_slots,
                    .expert_uploads = cache_ ? cache_->counts().uploads : 0,
                    .expert_placement = placement_,
                    .expert_residents = cache_ ? cache_->policy().residents() : cache_shape().slots_of_layer,
                    .kernels = backend_->kernels_run(),
                    .decode_launches = decode_.launches(1)};
  for (const Layer& layer : memory_.layers) {
    const auto* moe = std::get_if<MoeBlock>(&layer.feed_forward);
    if (moe == nullptr) continue;
    const std::vector<uint64_t> uses = backend_->download(moe->counters.uses);
    const uint64_t misses = backend_->download(std::span(moe->counters.misses, 1)).front();
    report.expert_uses.insert(report.expert_uses.end(), uses.begin(), uses.end());
    report.expert_hits += std::reduce(uses.begin(), uses.end()) - misses;
    report.expert_misses += misses;
  }
  return report;
}

std::vector<ClassProfile> Stage::profile(const Step& step, const DecodeLoad& load) {
  // This leaves the step's inputs on the device.
  run_rows(step);
  const int rows = static_cast<int>(step.rows.size());
  const bool has_graph = suits_graph(step);
  const Batch batch = has_graph ? graph_batch(rows, load.context) : batch_of(step);
  const auto pass = [&](int outputs) {
    return [this, &batch, outputs] { forward(memory_, *backend_, *communicator_, nullptr, {batch, outputs}); };
  };
  const int first_of_head = backend_->capture(pass(0)).launches;
  const int outputs = has_graph ? rows : static_cast<int>(step.requests.size());
  return profile_by_class(backend_->time_launches(pass(outputs)), first_of_head, decode_work(memory_, load));
}

Seconds Stage::decode_floor(const DecodeLoad& load) {
  constexpr int kTries = 3;
  // Far more than the device's caches hold, and enough that the launch's own time does not count.
  const std::span<std::byte> memory = device_memory_.bytes().first(std::min(device_memory_.bytes().size(), 16 * kGiB));
  Seconds fastest = Seconds::max();
  backend_->wait();
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    backend_->read_through(memory);
    backend_->wait();
    fastest = std::min<Seconds>(fastest, std::chrono::steady_clock::now() - start);
  }
  return fastest * static_cast<double>(decode_bytes(memory_, load)) / static_cast<double>(memory.size());
}

}  // namespace volley
