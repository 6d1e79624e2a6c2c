#include "runtime/engine/messages/messages.h"

#include <algorithm>
#include <cstring>

#include "runtime/engine/messages/engine.pb.h"
#include "runtime/engine/messages/protobuf.h"

// Each encoder names all the members of its type in a structured binding, so that a new one cannot be forgotten.
namespace volley {
namespace {

using Integers = google::protobuf::RepeatedField<int32_t>;

// A step has thousands of rows and seen tokens, too many for a message each. They travel as one list of their members.
template <class Record>
void flatten(const std::vector<Record>& records, Integers* flat) {
  static_assert(std::is_trivially_copyable_v<Record> && alignof(Record) == alignof(int32_t));
  if (records.empty()) return;
  const int count = static_cast<int>(std::span(records).size_bytes() / sizeof(int32_t));
  flat->Reserve(count);
  std::memcpy(flat->AddNAlreadyReserved(count), records.data(), std::span(records).size_bytes());
}

template <class Record>
std::vector<Record> unflatten(const Integers& flat) {
  std::vector<Record> records(flat.size() * sizeof(int32_t) / sizeof(Record));
  if (!records.empty()) std::memcpy(static_cast<void*>(records.data()), flat.data(), std::span(records).size_bytes());
  return records;
}

void add_copies(const auto& copies, google::protobuf::RepeatedPtrField<engine::Step::Copy>* all) {
  for (const auto& [from, to] : copies) {
    engine::Step::Copy& copy = *all->Add();
    copy.set_from(from);
    copy.set_to(to);
  }
}

void to_proto(const SampleRequest& request, engine::Step::SampleRequest& sent) {
  // `ranked` travels as Step::ranked.
  const auto& [settings, position, forced, seen, mask, ranked] = request;
  const auto& [temperature, top_k, top_p, min_p, repetition, presence, frequency, seed] = settings;
  sent.set_temperature(temperature);
  sent.set_top_k(top_k);
  sent.set_top_p(top_p);
  sent.set_min_p(min_p);
  sent.set_repetition_penalty(repetition);
  sent.set_presence_penalty(presence);
  sent.set_frequency_penalty(frequency);
  sent.set_seed(seed);
  sent.set_position(position);
  sent.set_forced(forced);
  sent.set_first_seen(seen.first);
  sent.set_seen_count(seen.count);
  sent.set_first_mask_word(mask.first);
  sent.set_mask_words(mask.count);
}

SampleRequest from_proto(const engine::Step::SampleRequest& sent) {
  return {.settings = {sent.temperature(), sent.top_k(), sent.top_p(), sent.min_p(), sent.repetition_penalty(),
                       sent.presence_penalty(), sent.frequency_penalty(), sent.seed()},
          .position = sent.position(),
          .forced = sent.forced(),
          .seen = {sent.first_seen(), sent.seen_count()},
          .mask = {sent.first_mask_word(), sent.mask_words()}};
}

void to_proto(const TowerWork& work, engine::Step::TowerWork& sent) {
  const auto& [grid, pieces, pixels] = work;
  sent.set_rows(grid.rows);
  sent.set_cols(grid.cols);
  sent.set_merge(grid.merge);
  sent.set_first_piece(pieces.first);
  sent.set_pieces(pieces.count);
  sent.mutable_pixels()->assign(pixels.begin(), pixels.end());
}

TowerWork from_proto(const engine::Step::TowerWork& sent) {
  return {{sent.rows(), sent.cols(), sent.merge()},
          {sent.first_piece(), sent.pieces()},
          {sent.pixels().begin(), sent.pixels().end()}};
}

void to_proto(const Step& step, engine::Step& sent) {
  const auto& [copies, page_copies, rows, segments, pages, preceding, output_rows, requests, seen, masks, ranked,
               describe, buckets, drafts, draft_tokens, images, tower] = step;
  add_copies(copies, sent.mutable_copies());
  add_copies(page_copies, sent.mutable_page_copies());
  flatten(rows, sent.mutable_rows());
  flatten(images, sent.mutable_images());
  if (tower.pieces.count > 0) to_proto(tower, *sent.mutable_tower());
  for (const auto& [first_row, row_count, first_position, slot, tentative] : segments) {
    engine::Step::Segment& segment = *sent.add_segments();
    segment.set_first_row(first_row);
    segment.set_rows(row_count);
    segment.set_first_position(first_position);
    segment.set_slot(slot);
    segment.set_tentative(tentative);
  }
  assign(sent.mutable_pages(), pages);
  assign(sent.mutable_preceding(), preceding);
  assign(sent.mutable_output_rows(), output_rows);
  for (const SampleRequest& request : requests) to_proto(request, *sent.add_requests());
  flatten(seen, sent.mutable_seen());
  assign(sent.mutable_masks(), masks);
  assign(sent.mutable_ranked(), ranked);
  sent.set_describe(describe);
  assign(sent.mutable_buckets(), buckets);
  assign(sent.mutable_draft_tokens(), draft_tokens);
  for (const auto& [segment, first_output, count, next_page] : drafts) {
    engine::Step::DraftRequest& draft = *sent.add_drafts();
    draft.set_segment(segment);
    draft.set_first_output(first_output);
    draft.set_count(count);
    if (next_page) draft.set_next_page(*next_page);
  }
}

Step from_proto(const engine::Step& sent) {
  Step step{.rows = unflatten<BatchRow>(sent.rows()),
            .pages = to_vector(sent.pages()),
            .preceding = to_vector(sent.preceding()),
            .output_rows = to_vector(sent.output_rows()),
            .seen = unflatten<SeenToken>(sent.seen()),
            .masks = to_vector(sent.masks()),
            .ranked = to_vector(sent.ranked()),
            .describe = sent.describe(),
            .buckets = to_vector(sent.buckets())};
  for (const auto& copy : sent.copies()) step.copies.push_back({copy.from(), copy.to()});
  for (const auto& copy : sent.page_copies()) step.page_copies.push_back({copy.from(), copy.to()});
  for (const auto& segment : sent.segments()) {
    step.segments.push_back(
        {segment.first_row(), segment.rows(), segment.first_position(), segment.slot(), segment.tentative()});
  }
  for (const auto& request : sent.requests()) step.requests.push_back(from_proto(request));
  for (const auto& draft : sent.drafts()) {
    step.drafts.push_back(
        {draft.segment(), draft.first_output(), draft.count(), present(draft.has_next_page(), draft.next_page())});
  }
  step.draft_tokens = to_vector(sent.draft_tokens());
  step.images = unflatten<ImagePlace>(sent.images());
  if (sent.has_tower()) step.tower = from_proto(sent.tower());
  return step;
}

ParkingOrder from_proto(const engine::ParkingOrder& sent) {
  ParkingOrder order{.kind = static_cast<ParkingOrder::Kind>(sent.kind()), .slot = sent.slot(), .job = sent.job()};
  for (const auto& part : sent.parts()) {
    ParkedKey key{part.tail(), part.length()};
    std::copy_n(part.digest().begin(), std::min(part.digest().size(), key.digest.size()), key.digest.begin());
    order.parts.push_back({key, to_vector(part.blocks()), part.page()});
  }
  for (const auto& copy : sent.copies()) order.copies.push_back({copy.from(), copy.to()});
  for (const auto& copy : sent.page_copies()) order.page_copies.push_back({copy.from(), copy.to()});
  return order;
}

}  // namespace

Message encode_command(const Step& step) {
  engine::Command command;
  to_proto(step, *command.mutable_step());
  return serialize(command);
}

Message encode_command(const Placement& placement) {
  const auto& [stage, version, slots_of_layer] = placement;
  engine::Command command;
  engine::Placement& sent = *command.mutable_placement();
  sent.set_stage(stage);
  sent.set_version(version);
  assign(sent.mutable_slots_of_layer(), slots_of_layer);
  return serialize(command);
}

Message encode_command(const ParkingOrder& order) {
  const auto& [kind, parts, slot, job, copies, page_copies] = order;
  engine::Command command;
  engine::ParkingOrder& sent = *command.mutable_parking();
  sent.set_kind(static_cast<int>(kind));
  for (const auto& [key, blocks, page] : parts) {
    const auto& [tail, length, digest] = key;
    engine::ParkingOrder::Part& part = *sent.add_parts();
    part.set_tail(tail);
    part.set_length(length);
    part.set_digest(std::string(digest.begin(), digest.end()));
    assign(part.mutable_blocks(), blocks);
    part.set_page(page);
  }
  sent.set_slot(slot);
  sent.set_job(job);
  add_copies(copies, sent.mutable_copies());
  add_copies(page_copies, sent.mutable_page_copies());
  return serialize(command);
}

Message encode_command(const DecodeLoad& load) {
  const auto& [context, sequences, experts, drafts] = load;
  engine::Command command;
  engine::DecodeLoad& sent = *command.mutable_load();
  sent.set_context(context);
  sent.set_sequences(sequences);
  sent.set_experts(experts);
  sent.set_drafts(drafts);
  return serialize(command);
}

Message encode_command(RankAction action) {
  engine::Command command;
  command.set_action(static_cast<int>(action));
  return serialize(command);
}

RankCommand decode_command(const Message& message) {
  const auto command = parse<engine::Command>(message);
  if (command.has_step()) return from_proto(command.step());
  if (command.has_parking()) return from_proto(command.parking());
  if (command.has_load()) {
    const engine::DecodeLoad& load = command.load();
    return DecodeLoad{load.context(), load.sequences(), load.experts(), load.drafts()};
  }
  if (command.has_action()) return static_cast<RankAction>(command.action());
  if (!command.has_placement()) throw Failure("a command from rank 0 is empty");
  const engine::Placement& placement = command.placement();
  return Placement{placement.stage(), placement.version(), to_vector(placement.slots_of_layer())};
}

Message encode_reply(const StepResult& result) {
  const auto& [samples, alternatives, drafts] = result;
  engine::StepResult sent;
  for (const auto& [token, logprob, argmax] : samples) {
    engine::StepResult::Sample& sample = *sent.add_samples();
    sample.set_token(token);
    sample.set_logprob(logprob);
    sample.set_argmax(argmax);
  }
  for (const std::vector<TokenLogprob>& tokens : alternatives) {
    engine::StepResult::Alternatives& of_output = *sent.add_alternatives();
    for (const auto& [token, logprob] : tokens) {
      engine::StepResult::TokenLogprob& alternative = *of_output.add_tokens();
      alternative.set_token(token);
      alternative.set_logprob(logprob);
    }
  }
  for (const std::vector<int32_t>& tokens : drafts) assign(sent.add_drafts()->mutable_tokens(), tokens);
  return serialize(sent);
}

template <>
StepResult decode_reply(const Message& message) {
  const auto sent = parse<engine::StepResult>(message);
  StepResult result;
  for (const auto& sample : sent.samples()) {
    result.samples.push_back({sample.token(), sample.logprob(), sample.argmax()});
  }
  for (const auto& of_output : sent.alternatives()) {
    std::vector<TokenLogprob>& tokens = result.alternatives.emplace_back();
    for (const auto& alternative : of_output.tokens()) tokens.push_back({alternative.token(), alternative.logprob()});
  }
  for (const auto& drafts : sent.drafts()) result.drafts.push_back(to_vector(drafts.tokens()));
  return result;
}

Message encode_reply(const std::vector<Distribution>& distributions) {
  engine::Distributions sent;
  for (const auto& [likeliest, logprobs] : distributions) {
    engine::Distributions::Distribution& distribution = *sent.add_distributions();
    assign(distribution.mutable_likeliest(), likeliest);
    assign(distribution.mutable_logprobs(), logprobs);
  }
  return serialize(sent);
}

template <>
std::vector<Distribution> decode_reply(const Message& message) {
  const auto sent = parse<engine::Distributions>(message);
  std::vector<Distribution> distributions;
  for (const auto& distribution : sent.distributions()) {
    distributions.push_back({to_vector(distribution.likeliest()), to_vector(distribution.logprobs())});
  }
  return distributions;
}

Message encode_reply(const RankReport& report) {
  const auto& [device, planned, allocated, slots, hits, misses, uploads, placement, residents, uses, kernels,
               launches] = report;
  engine::RankReport sent;
  sent.set_device(device);
  sent.set_planned_bytes(planned);
  sent.set_allocated_bytes(allocated);
  sent.set_expert_slots(slots);
  sent.set_expert_hits(hits);
  sent.set_expert_misses(misses);
  sent.set_expert_uploads(uploads);
  sent.set_expert_placement(placement);
  assign(sent.mutable_expert_residents(), residents);
  assign(sent.mutable_expert_uses(), uses);
  assign(sent.mutable_kernels(), kernels);
  sent.set_decode_launches(launches);
  return serialize(sent);
}

template <>
RankReport decode_reply(const Message& message) {
  const auto sent = parse<engine::RankReport>(message);
  return {.device = sent.device(),
          .planned_bytes = sent.planned_bytes(),
          .allocated_bytes = sent.allocated_bytes(),
          .expert_slots = sent.expert_slots(),
          .expert_hits = sent.expert_hits(),
          .expert_misses = sent.expert_misses(),
          .expert_uploads = sent.expert_uploads(),
          .expert_placement = sent.expert_placement(),
          .expert_residents = to_vector(sent.expert_residents()),
          .expert_uses = to_vector(sent.expert_uses()),
          .kernels = to_vector(sent.kernels()),
          .decode_launches = sent.decode_launches()};
}

Message encode_reply(const CacheShape& shape) {
  const auto& [experts, top_k, pool_of_layer, slots_of_layer] = shape;
  engine::CacheShape sent;
  sent.set_experts(experts);
  sent.set_top_k(top_k);
  assign(sent.mutable_pool_of_layer(), pool_of_layer);
  assign(sent.mutable_slots_of_layer(), slots_of_layer);
  return serialize(sent);
}

template <>
CacheShape decode_reply(const Message& message) {
  const auto sent = parse<engine::CacheShape>(message);
  return {sent.experts(), sent.top_k(), to_vector(sent.pool_of_layer()), to_vector(sent.slots_of_layer())};
}

Message encode_reply(const SelfTestResult& result) {
  const auto& [matrices, quantized, worst_error, experts] = result;
  engine::SelfTestResult sent;
  sent.set_matrices(matrices);
  sent.set_quantized(quantized);
  sent.set_worst_error(worst_error);
  sent.set_experts(experts);
  return serialize(sent);
}

template <>
SelfTestResult decode_reply(const Message& message) {
  const auto sent = parse<engine::SelfTestResult>(message);
  return {sent.matrices(), sent.quantized(), sent.worst_error(), sent.experts()};
}

Message encode_reply(Seconds decode_floor) {
  engine::DecodeFloor sent;
  sent.set_seconds(decode_floor.count());
  return serialize(sent);
}

template <>
Seconds decode_reply(const Message& message) {
  return Seconds{parse<engine::DecodeFloor>(message).seconds()};
}

Message encode_reply(const std::vector<StepSpan>& trace) {
  engine::Trace sent;
  for (const auto& [begin, end, rows, sequences, first_position, parts] : trace) {
    engine::Trace::StepSpan& span = *sent.add_spans();
    span.set_begin(begin.time_since_epoch().count());
    span.set_end(end.time_since_epoch().count());
    span.set_rows(rows);
    span.set_sequences(sequences);
    span.set_first_position(first_position);
    for (const auto& [from, until, half, transfers] : parts) {
      engine::Trace::HalfSpan& part = *span.add_parts();
      part.set_begin(from.time_since_epoch().count());
      part.set_end(until.time_since_epoch().count());
      part.set_half(half);
      part.set_transfers(transfers);
    }
  }
  return serialize(sent);
}

template <>
std::vector<StepSpan> decode_reply(const Message& message) {
  using Clock = std::chrono::system_clock;
  const auto time = [](int64_t ticks) { return Clock::time_point(Clock::duration(ticks)); };
  const auto sent = parse<engine::Trace>(message);
  std::vector<StepSpan> trace;
  for (const auto& span : sent.spans()) {
    trace.push_back({time(span.begin()), time(span.end()), span.rows(), span.sequences(), span.first_position()});
    for (const auto& part : span.parts())
      trace.back().parts.push_back({time(part.begin()), time(part.end()), part.half(), part.transfers()});
  }
  return trace;
}

Message encode_reply(const std::vector<EndedJob>& jobs) {
  engine::EndedJobs sent;
  for (const auto& [job, succeeded] : jobs) {
    engine::EndedJobs::EndedJob& ended = *sent.add_jobs();
    ended.set_job(job);
    ended.set_succeeded(succeeded);
  }
  return serialize(sent);
}

template <>
std::vector<EndedJob> decode_reply(const Message& message) {
  const auto sent = parse<engine::EndedJobs>(message);
  std::vector<EndedJob> jobs;
  for (const auto& ended : sent.jobs()) jobs.push_back({ended.job(), ended.succeeded()});
  return jobs;
}

}  // namespace volley
