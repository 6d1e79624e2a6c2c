#include "launch/process/order.h"

#include "base/error.h"
#include "launch/process/order.pb.h"
#include "runtime/engine/messages/protobuf.h"
#include "runtime/startup/messages.h"

// Each encoder names all the members of its type in a structured binding, so that a new one cannot be forgotten.
namespace volley {
namespace {

template <class Proto>
Proto parse_text(const std::string& packed) {
  return parse<Proto>(std::as_bytes(std::span(packed)));
}

void to_proto(const SamplingFlags& flags, order::SamplingFlags& sent) {
  const auto& [temperature, top_k, top_p, min_p, repetition, presence, frequency, seed] = flags;
  if (temperature) sent.set_temperature(*temperature);
  if (top_k) sent.set_top_k(*top_k);
  if (top_p) sent.set_top_p(*top_p);
  if (min_p) sent.set_min_p(*min_p);
  if (repetition) sent.set_repetition_penalty(*repetition);
  if (presence) sent.set_presence_penalty(*presence);
  if (frequency) sent.set_frequency_penalty(*frequency);
  if (seed) sent.set_seed(*seed);
}

SamplingFlags from_proto(const order::SamplingFlags& sent) {
  return {.temperature = present(sent.has_temperature(), sent.temperature()),
          .top_k = present(sent.has_top_k(), sent.top_k()),
          .top_p = present(sent.has_top_p(), sent.top_p()),
          .min_p = present(sent.has_min_p(), sent.min_p()),
          .repetition_penalty = present(sent.has_repetition_penalty(), sent.repetition_penalty()),
          .presence_penalty = present(sent.has_presence_penalty(), sent.presence_penalty()),
          .frequency_penalty = present(sent.has_frequency_penalty(), sent.frequency_penalty()),
          .seed = present(sent.has_seed(), sent.seed())};
}

void set_command(const RunConfig& config, order::JobConfig& job) {
  const auto& [options, at_terminal, json, images] = config;
  const auto& [prompt, system, raw, no_think, max_tokens, sampling, image_paths] = options;
  order::RunConfig& sent = *job.mutable_run();
  if (prompt) sent.set_prompt(*prompt);
  if (system) sent.set_system(*system);
  sent.set_raw(raw);
  sent.set_no_think(no_think);
  if (max_tokens) sent.set_max_tokens(*max_tokens);
  to_proto(sampling, *sent.mutable_sampling());
  sent.set_at_terminal(at_terminal);
  assign(sent.mutable_image_paths(), image_paths);
  assign(sent.mutable_images(), images);
  sent.set_json(json);
}

RunConfig from_proto(const order::RunConfig& sent) {
  return {.options = {.prompt = present(sent.has_prompt(), sent.prompt()),
                      .system = present(sent.has_system(), sent.system()),
                      .raw = sent.raw(),
                      .no_think = sent.no_think(),
                      .max_tokens = present(sent.has_max_tokens(), sent.max_tokens()),
                      .sampling = from_proto(sent.sampling()),
                      .images = to_vector(sent.image_paths())},
          .at_terminal = sent.at_terminal(),
          .json = sent.json(),
          .images = to_vector(sent.images())};
}

void set_command(const ScoreConfig& config, order::JobConfig& job) {
  const auto& [options, text, json] = config;
  const auto& [file, save_reference, reference, self_test] = options;
  order::ScoreConfig& sent = *job.mutable_score();
  sent.set_file(file);
  if (save_reference) sent.set_save_reference(*save_reference);
  if (reference) sent.set_reference(*reference);
  sent.set_self_test(self_test);
  sent.set_text(text);
  sent.set_json(json);
}

ScoreConfig from_proto(const order::ScoreConfig& sent) {
  return {.options = {.file = sent.file(),
                      .save_reference = present(sent.has_save_reference(), sent.save_reference()),
                      .reference = present(sent.has_reference(), sent.reference()),
                      .self_test = sent.self_test()},
          .text = sent.text(),
          .json = sent.json()};
}

void set_command(const BenchConfig& config, order::JobConfig& job) {
  const auto& [options, json] = config;
  const auto& [synthetic, experts, dense, runs, sequences, profile, shard, sampling, top_logprobs] = options;
  order::BenchConfig& sent = *job.mutable_bench();
  sent.set_synthetic(synthetic);
  if (experts) sent.set_experts(*experts);
  if (dense) sent.set_dense(*dense);
  sent.set_runs(runs);
  sent.set_sequences(sequences);
  sent.set_profile(profile);
  if (shard) sent.set_shard(*shard);
  to_proto(sampling, *sent.mutable_sampling());
  sent.set_top_logprobs(top_logprobs);
  sent.set_json(json);
}

BenchConfig from_proto(const order::BenchConfig& sent) {
  return {.options = {.synthetic = sent.synthetic(),
                      .experts = present(sent.has_experts(), sent.experts()),
                      .dense = present(sent.has_dense(), sent.dense()),
                      .runs = sent.runs(),
                      .sequences = sent.sequences(),
                      .profile = sent.profile(),
                      .shard = present(sent.has_shard(), sent.shard()),
                      .sampling = from_proto(sent.sampling()),
                      .top_logprobs = sent.top_logprobs()},
          .json = sent.json()};
}

void set_command(SupervisedConfig config, order::JobConfig& job) {
  job.mutable_supervised()->set_max_pause(config.max_pause.count());
}

void set_command(const ServerConfig& /*config*/, order::JobConfig& /*job*/) {
  throw Failure("the settings of an API server cannot be sent to ranks");
}

CommandConfig command_of(const order::JobConfig& sent) {
  if (sent.has_run()) return from_proto(sent.run());
  if (sent.has_score()) return from_proto(sent.score());
  if (sent.has_bench()) return from_proto(sent.bench());
  if (sent.has_supervised()) return SupervisedConfig{Seconds{sent.supervised().max_pause()}};
  throw Failure("the launcher's order holds no command");
}

void to_proto(const JobConfig& job, order::JobConfig& sent) {
  const auto& [engine, model_name, health_timeout, command, trace_file] = job;
  volley::to_proto(engine, *sent.mutable_engine());
  sent.set_model_name(model_name);
  sent.set_health_timeout(health_timeout.count());
  std::visit([&](const auto& config) { set_command(config, sent); }, command);
  if (trace_file) sent.set_trace_file(*trace_file);
}

JobConfig from_proto(const order::JobConfig& sent) {
  return {.engine = volley::from_proto(sent.engine()),
          .model_name = sent.model_name(),
          .health_timeout = Seconds{sent.health_timeout()},
          .command = command_of(sent),
          .trace_file = present(sent.has_trace_file(), sent.trace_file())};
}

}  // namespace

std::string pack_order(const JobConfig& job) {
  order::JobConfig sent;
  to_proto(job, sent);
  return to_text(serialize(sent));
}

JobConfig unpack_order(const std::string& packed) { return from_proto(parse_text<order::JobConfig>(packed)); }

std::string pack_local_order(const LocalOrder& order) {
  const auto& [job, results_path, log_path, errors_path] = order;
  order::LocalOrder sent;
  to_proto(job, *sent.mutable_job());
  sent.set_results_path(results_path);
  sent.set_log_path(log_path);
  sent.set_errors_path(errors_path);
  return to_text(serialize(sent));
}

LocalOrder unpack_local_order(const std::string& packed) {
  const auto sent = parse_text<order::LocalOrder>(packed);
  return {from_proto(sent.job()), sent.results_path(), sent.log_path(), sent.errors_path()};
}

std::string pack_error(const RankError& error) {
  order::RankErrors sent;
  order::RankErrors::RankError& own = *sent.add_errors();
  own.set_exit_status(error.exit_status);
  own.set_message(error.message);
  return to_text(serialize(sent));
}

std::optional<RankError> unpack_first_error(const std::string& packed) {
  const auto sent = parse_text<order::RankErrors>(packed);
  if (sent.errors().empty()) return std::nullopt;
  return RankError{sent.errors(0).exit_status(), sent.errors(0).message()};
}

}  // namespace volley
