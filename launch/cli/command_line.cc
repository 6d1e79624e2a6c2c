#include "launch/cli/command_line.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cctype>
#include <charconv>
#include <climits>
#include <regex>
#include <sstream>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/text.h"
#include "launch/cli/usage_error.h"
#include "launch/version.h"
#include "planner/hardware/replicas.h"
#include "planner/parking.h"
#include "runtime/capacity/capacity.h"
#include "runtime/engine/distribution.h"

namespace volley {
namespace {

template <class T>
using Choices = std::vector<std::pair<std::string, T>>;

CLI::Option* add_text(CLI::App& command, const std::string& name, const std::function<void(const std::string&)>& take,
                      const std::string& help) {
  return command.add_option_function<std::string>(name, take, help);
}

template <class T, class Target>
CLI::Option* add_choice(CLI::App& command, const std::string& name, Target& target, const Choices<T>& choices,
                        const std::string& help) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "" : "|") + choice.first;
  const auto take = [=, &target](const std::string& text) {
    const auto found = std::ranges::find(choices, text, &Choices<T>::value_type::first);
    if (found == choices.end()) throw BadInput("{} must be {}, but is '{}'", name, names, text);
    target = found->second;
  };
  return add_text(command, name, take, help)->type_name(names);
}

void add_seconds(CLI::App& command, const std::string& name, Seconds& target, const std::string& help) {
  const auto take = [name, &target](double seconds) {
    if (seconds > 0 && seconds <= 1e6) return void(target = Seconds{seconds});
    throw BadInput("{} must be above 0 and at most 1000000 seconds, but is {}", name, seconds);
  };
  command.add_option_function<double>(name, take, fmt::format("{}. Default: {}", help, target.count()))
      ->type_name("SECONDS");
}

size_t parse_size(std::string_view flag, const std::string& text) {
  try {
    return parse_bytes(text);
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", flag, error.what());
  }
}

std::vector<size_t> parse_sizes(std::string_view flag, const std::string& text) {
  std::vector<size_t> sizes;
  std::istringstream list(text + ",");
  for (std::string size; std::getline(list, size, ',');) sizes.push_back(parse_size(flag, size));
  return sizes;
}

void add_yarn_flags(CLI::App& command, std::optional<Yarn>& yarn) {
  const auto asked = [&yarn]() -> Yarn& { return yarn ? *yarn : yarn.emplace(); };
  CLI::Option* factor = command.add_option_function<double>(
      "--yarn", [=](double value) { asked().factor = value; }, "Multiplies the model's longest context, with YaRN");
  factor->type_name("FACTOR");
  command
      .add_option_function<int>(
          "--yarn-original", [=](int tokens) { asked().original_context = tokens; },
          "The context that --yarn multiplies. Default: the model's longest")
      ->needs(factor);
}

void add_context_flag(CLI::App& command, Options& options) {
  const bool plans = command.get_name() == "plan";
  const auto take = [&options, plans](const std::string& text) {
    if (plans && text == "max") return void(options.plan.longest_context = true);
    int count = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    const std::string_view suffix(end);
    const int64_t tokens = int64_t{count} * (suffix.empty() ? 1 : 1024);
    if (error != std::errc() || !(suffix.empty() || suffix == "k" || suffix == "K") || !std::in_range<int>(tokens)) {
      throw BadInput("--context must be a whole number such as 16384 or 16k{}, but is '{}'", plans ? ", or max" : "",
                     text);
    }
    options.settings.context = static_cast<int>(tokens);
  };
  add_text(command, "--context", take,
           fmt::format("Most tokens in a sequence; 16k is 16384{}", plans ? ", and max the most that fit" : ""))
      ->type_name("TOKENS");
}

void add_placement_flags(CLI::App& command, Options& options) {
  command.option_defaults()->group("Placement");
  add_choice<DeviceKind>(command, "--device", options.device, {{"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}},
                         "Default: cuda if there is a GPU");
  command.add_option("--tp", options.settings.tp, "Tensor ranks in each stage");
  command.add_option("--pp", options.settings.pp, "Pipeline stages");
  add_context_flag(command, options);
  add_yarn_flags(command, options.yarn);
  command.add_option("--chunk", options.settings.chunk, "Most tokens in one step");
  add_text(
      command, "--device-memory",
      [&](const std::string& text) { options.device_memory = parse_sizes("--device-memory", text); },
      "Caps each rank's memory, like 12GiB; one size for all ranks, or one for each")
      ->type_name("SIZE[,SIZE...]");
  command.add_option("--device-file", options.device_files, "Adds kinds of device, or their measured constants")
      ->type_name("FILE")
      ->allow_extra_args(false);
  command.add_option("--threads", options.host.threads, "Threads of each rank. Default: its share of the cores")
      ->check(CLI::Range(1, 1024).description(""));
  add_choice<AllReduce>(
      command, "--allreduce", options.all_reduce,
      {{"nccl", AllReduce::kNccl}, {"peer", AllReduce::kPeer}, {"host", AllReduce::kHost}, {"auto", AllReduce::kAuto}},
      "How tensor ranks on GPUs add up short results. Default: auto, whichever is fastest");
  add_choice<std::optional<bool>>(
      command, "--overlap", options.overlap, {{"auto", std::nullopt}, {"on", true}, {"off", false}},
      "Run long steps as two halves, to hide their transfers. Default: auto, on slow links");
  add_seconds(command, "--timeout", options.timeout, "Longest wait for a rank or a GPU");
  add_seconds(command, "--health-timeout", options.health_timeout,
              "Longest time for a rank to be silent, or a step to stand still");
}

void add_cache_flags(CLI::App& command, Options& options) {
  command.option_defaults()->group("Expert cache");
  command.add_option("--expert-slots", options.settings.expert_slots, "Most experts resident on each rank");
  command.add_flag("--cold", options.settings.cold, "Start with no expert resident");
  add_choice<StorePlace>(command, "--expert-store", options.settings.expert_store,
                         {{"auto", StorePlace::kAuto}, {"ram", StorePlace::kRam}, {"disk", StorePlace::kDisk}},
                         "Where the host keeps the experts. Default: auto, the disk only if RAM is short");
  if (command.get_name() == "plan") return;
  command.add_option("--heat", options.heat, "Start from this profile of expert use, if it exists, and save to it")
      ->type_name("FILE");
  command
      .add_option(
          "--store-folder", options.host.cache.store_folder,
          fmt::format("For a store on disk, which leaves no file behind. Default: {}", options.host.cache.store_folder))
      ->type_name("FOLDER");
  add_choice<MissWay>(command, "--misses", options.host.cache.misses,
                      {{"auto", MissWay::kAuto}, {"bus", MissWay::kPcie}, {"cpu", MissWay::kHost}},
                      "Who gets absent experts in decode. Default: auto, both, by their measured speeds");
  command
      .add_option("--simd", options.host.cache.instructions,
                  "The processor's instruction set, like avx2. Default: its best")
      ->type_name("NAME");
}

void add_weight_flags(CLI::App& command, Settings& settings) {
  WeightSettings& weights = settings.weights;
  command.option_defaults()->group("Weights");
  const Choices<Precision> precisions{{"native", Precision::kNative}, {"int8", Precision::kInt8}};
  add_choice(command, "--trunk", weights.trunk, precisions, "Matrices outside the routed experts. Default: native");
  command.add_option("--trunk-group", weights.trunk_group, "int8 weights to a scale; 0 is a scale a row. Default: 64");
  add_choice(command, "--hc", weights.hyper_connections, precisions, "Hyper-connections alone. Default: as --trunk");
  add_choice(command, "--kv", weights.kv, precisions, "The KV cache; int8 has a scale per 32. Default: native");
  command.add_option("--awq-metadata", weights.awq_metadata_bytes, "Bytes for each group of AWQ weights. Default: 3")
      ->type_name("3|4");
  const auto take_qpn8 = [&](const std::string& text) {
    if (text != "off" && text != "on" && text != "auto")
      throw BadInput("--qpn8 must be off|on|auto, but is '{}'", text);
    weights.qpn8 = text == "on";
    settings.qpn8_where_free = text == "auto";
  };
  add_text(
      command, "--qpn8", take_qpn8,
      "Doubles Q2_0 slots with a copy for Volta's tensor cores. Default: off; auto is on if every expert still fits")
      ->type_name("off|on|auto");
  command.add_option("--draft", settings.drafts,
                     "Drafted tokens a round, 0 to 7. Default: up to 4, where the model has an MTP head that fits");
  command.add_option("--lookup", settings.lookup,
                     "The most drafts a round copied from the context, 0 to 15. Default: 15, or 0 with --draft");
}

// For a part of the model that is published as a file of its own.
void add_companion_flag(CLI::App& command, const std::string& name, std::string& target, const std::string& help) {
  const auto take = [name, &target](const std::string& text) {
    if (text.empty()) throw BadInput("{} is empty; give a file, a folder or a Hugging Face id", name);
    target = text;
  };
  CLI::Option* flag = add_text(command, name, take, help)->type_name("PATH|ID");
  if (command.get_name() == "bench") flag->excludes("--synthetic", "--calibrate");
}

void add_image_flags(CLI::App& command, Options& options) {
  command.option_defaults()->group("Images");
  add_choice<Vision>(command, "--vision", options.settings.vision,
                     {{"auto", Vision::kAuto}, {"on", Vision::kOn}, {"off", Vision::kOff}},
                     "Load the vision tower. Default for serve and plan: auto, where it fits and costs little cache");
  command.add_option("--image-tokens", options.settings.image_tokens,
                     fmt::format("A larger image is scaled down to this. Default: {}", Settings().image_tokens));
  add_companion_flag(command, "--mmproj", options.mmproj,
                     "The vision tower's GGUF file. Default: the one published with the model");
}

void choose_vision(const CLI::App& command, Options& options) {
  const CLI::Option* flag = command.get_option_no_throw("--vision");
  const bool given = flag != nullptr && flag->count() > 0;
  Vision& vision = options.settings.vision;
  if (!options.run.images.empty()) {
    if (given && vision == Vision::kOff) throw BadInput("--image cannot go with --vision off");
    vision = Vision::kOn;
  } else if (!given && (options.command == CommandKind::kServe || options.command == CommandKind::kPlan)) {
    vision = options.mmproj.empty() ? Vision::kAuto : Vision::kOn;
  }
}

CLI::Option* add_file(CLI::App& command, const std::string& name, std::optional<std::string>& target,
                      const std::string& help) {
  return add_text(command, name, [&](const std::string& text) { target = text; }, help)->type_name("FILE");
}

void add_trace_flag(CLI::App& command, Options& options) {
  add_file(command, "--trace", options.trace, "Write when each stage worked on each step, for Perfetto");
}

// A plan has made all these choices.
void add_plan_file_flag(CLI::App& command, Options& options) {
  CLI::Option* plan = add_file(command, "--plan", options.plan_file, "Run what volley plan --out wrote, unchanged");
  plan->group("Placement");
  for (const char* flag : {"--tp",           "--pp",        "--context",      "--chunk",
                           "--expert-slots", "--cold",      "--expert-store", "--trunk",
                           "--trunk-group",  "--hc",        "--kv",           "--awq-metadata",
                           "--qpn8",         "--draft",     "--lookup",       "--max-sequences",
                           "--saved-states", "--objective", "--vision",       "--image-tokens",
                           "--replicas"}) {
    if (CLI::Option* chosen = command.get_option_no_throw(flag)) plan->excludes(chosen);
  }
}

CLI::App& add_command(CLI::App& app, Options& options, CommandKind kind, const std::string& name,
                      const std::string& summary) {
  CLI::App& command = *app.add_subcommand(name, summary);
  command.callback([&options, kind] { options.command = kind; });
  const auto take_model = [&](const std::string& text) {
    if (text.empty()) throw BadInput("--model is empty; give a folder, a GGUF file or a Hugging Face id");
    options.model = text;
  };
  add_text(
      command, "--model", take_model,
      fmt::format("A folder, a GGUF file or a Hugging Face id (owner/name, or owner/name:Q4_K_M for GGUF). Default: {}",
                  kDefaultModel));
  command.add_flag("--json", options.json, "Print one JSON object");
  return command;
}

void add_sampling_flags(CLI::App& command, SamplingFlags& flags, std::string_view defaults = "the model's own") {
  command.option_defaults()->group(fmt::format("Sampling (defaults: {})", defaults));
  command.add_option("--temperature", flags.temperature, "0 takes the likeliest token");
  command.add_option("--top-k", flags.top_k, "Keep this many tokens; 0 keeps all");
  command.add_option("--top-p", flags.top_p, "Keep the likeliest tokens up to this probability");
  command.add_option("--min-p", flags.min_p, "Keep tokens with at least this share of the best probability");
  command.add_option("--repetition-penalty", flags.repetition_penalty, "On tokens of prompt and answer; 1 is none");
  command.add_option("--presence-penalty", flags.presence_penalty, "On tokens of the answer; 0 is none");
  command.add_option("--frequency-penalty", flags.frequency_penalty, "The same, for each time; 0 is none");
}

void add_request_flags(CLI::App& command, Settings& settings, int default_sequences) {
  command.add_option("--max-sequences", settings.sequences,
                     fmt::format("Requests that run at once, each with KV and state. Default: {}", default_sequences));
  command.add_option("--saved-states", settings.saved_states,
                     "Recurrent states that a server's prefix cache keeps. Default: two for each sequence");
  add_text(
      command, "--prefix-ram", [&](const std::string& text) { settings.prefix_ram = parse_size("--prefix-ram", text); },
      fmt::format("Each host's RAM for conversations that leave the device; 0 for none. Default: half of what is "
                  "spare, up to {} GiB",
                  kMostSparePrefixRam / kGiB))
      ->type_name("SIZE");
  add_choice<Objective>(command, "--objective", settings.objective,
                        {{"latency", Objective::kLatency}, {"throughput", Objective::kThroughput}},
                        "The speed of one request, or of one in each stage. Default: latency");
}

void add_load_flags(CLI::App& command, Options& options) {
  add_seconds(command, "--max-pause", options.serve.max_pause,
              "How long open streams should wait for a chunk of another request's prompt");
  command.add_option("--replicas", options.replicas, "Copies of the job behind one address, each on GPUs of its own")
      ->check(CLI::Range(1, kMostReplicas).description(""));
}

// CLI11's own ranges let NaN through.
template <class Target>
void add_real(CLI::App& command, const std::string& name, Target& target, double most, const std::string& help) {
  const auto take = [=, &target](double value) {
    if (value >= 0 && value <= most) return void(target = value);
    throw BadInput("{} must be from 0 to {}, but is {}", name, most, value);
  };
  command.add_option_function<double>(name, take, help);
}

void add_workload_flags(CLI::App& command, PlanOptions& plan) {
  constexpr int kLongestAnswer = 32768;
  command.option_defaults()->group("Workload");
  command.add_option("--users", plan.users, "Who each ask again as soon as they are answered")
      ->check(CLI::Range(1, kMostUsers).description(""));
  command.add_option("--prompt-tokens", plan.prompt_tokens, fmt::format("Default: {}", plan.prompt_tokens))
      ->check(CLI::Range(1, 1 << 24).description(""));
  command.add_option("--answer-tokens", plan.answer_tokens, fmt::format("Default: {}", plan.answer_tokens))
      ->check(CLI::Range(2, kLongestAnswer).description(""));
  add_real(command, "--cached-share", plan.cached_share, 1, "The part of each prompt that is cached. Default: 0");
  add_real(command, "--acceptance", plan.acceptance, 1,
           fmt::format("The chance that a draft of the MTP head is right. Default: {}", kUsualAcceptance));
  add_real(command, "--min-speed", plan.min_speed, 1e6, "The tokens a second that each user must get");
  add_real(command, "--max-first-token", plan.max_first_token, 1e6, "The longest wait for a first token, in seconds");
}

void add_prefix_store_flags(CLI::App& command, PrefixStoreConfig& store) {
  const auto take_folder = [&](const std::string& text) {
    if (text.empty()) throw BadInput("--prefix-store is empty; give a folder, or leave it out");
    store.folder = text;
  };
  const auto take_size = [&](const std::string& text) {
    store.bytes = parse_size("--prefix-store-size", text);
    if (store.bytes < kMiB) throw BadInput("--prefix-store-size must be at least 1MiB, but is '{}'", text);
  };
  CLI::Option* folder = add_text(command, "--prefix-store", take_folder,
                                 "Keeps conversations on disk too, across restarts. Its files reveal the prompts");
  add_text(command, "--prefix-store-size", take_size,
           fmt::format("The most in that folder. Default: {} GiB", kDefaultPrefixStoreBytes / kGiB))
      ->type_name("SIZE")
      ->needs(folder->type_name("FOLDER"));
}

void add_run(CLI::App& app, Options& options) {
  CLI::App& command = add_command(app, options, CommandKind::kRun, "run", "Answer a prompt, or chat in the terminal");
  command.footer("Example: volley run \"What is the capital of France?\" --pp 2");
  RunOptions& run = options.run;
  add_text(
      command, "PROMPT", [&](const std::string& text) { run.prompt = text; },
      "Leave it out to chat. Put -- before one that starts with a dash");
  CLI::Option* system =
      add_text(command, "--system", [&](const std::string& text) { run.system = text; }, "The system message");
  CLI::Option* no_think = command.add_flag("--no-think", run.no_think, "Ask a reasoning model to answer directly");
  CLI::Option* image =
      command.add_option("--image", run.images, "A PNG, JPEG, WebP or GIF for the first message; repeatable")
          ->type_name("FILE")
          ->allow_extra_args(false);
  command.add_flag("--raw", run.raw, "Continue the prompt as it is, with no chat template")
      ->excludes(system, no_think, image);
  command.add_option("--max-tokens", run.max_tokens, "Longest answer. Default: until the context is full")
      ->check(CLI::Range(1, INT_MAX).description(""));
  add_trace_flag(command, options);
  add_sampling_flags(command, run.sampling);
  command.add_option("--seed", run.sampling.seed, "Replays a request. Default: random, and logged");
}

// As browsers send it.
std::string as_origin(const std::string& typed) {
  static const std::regex kOrigin(R"(\*|null|[a-z][-+.a-z0-9]*://[^/*\s]+)");
  constexpr size_t kLongest = 300;
  std::string origin = lower_ascii(without_trailing(typed, "/"));
  if (origin.size() > kLongest || !std::regex_match(origin, kOrigin)) {
    throw BadInput("--allow-origin takes * or a site like https://example.com:3000, without a path, but is '{}'",
                   typed);
  }
  return origin;
}

// An IPv6 address has several colons.
std::string as_host(const std::string& typed) {
  if (typed.find('/') != std::string::npos || std::ranges::count(typed, ':') == 1) {
    throw BadInput("--host takes a name or an address alone, and --port the port, but it is '{}'", typed);
  }
  return typed;
}

// As the server compares it with a Host header.
std::string as_allowed_host(const std::string& typed) {
  std::string name = lower_ascii(without_trailing(typed, "."));
  if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-_") != std::string::npos) {
    throw BadInput("--allow-host takes a name like llm.example.com, without a scheme or port, but is '{}'", typed);
  }
  return name;
}

void add_serve(CLI::App& app, Options& options) {
  CLI::App& command = add_command(app, options, CommandKind::kServe, "serve", "Run an OpenAI-compatible server");
  command.footer("Example: volley serve --pp 2 --context 65536 --max-sequences 8");
  command.remove_option(command.get_option("--json"));
  ServeOptions& serve = options.serve;
  ApiServerSettings& api_server = serve.api_server;
  command.add_option("--host", api_server.host, fmt::format("The address to listen on. Default: {}", api_server.host))
      ->transform(as_host);
  command.add_option("--port", api_server.port, fmt::format("0 takes any free one. Default: {}", api_server.port))
      ->check(CLI::Range(0, 65535).description(""));
  CLI::Option* key = add_text(
      command, "--api-key", [&](const std::string& text) { api_server.api_keys = {text}; },
      "Clients must send this key");
  add_file(command, "--api-key-file", serve.api_key_file, "One key on each line, out of sight of ps")->excludes(key);
  command.add_flag("--share-prefixes", api_server.share_prefixes,
                   "Lets API keys and users share cached prefixes, and so guess each other's prompts");
  command.add_option("--name", serve.name, "The model's name for clients. Default: its id, or its folder's name");
  command
      .add_option("--max-queue", serve.max_queue, fmt::format("Requests that may wait. Default: {}", serve.max_queue))
      ->check(CLI::Range(0, 4096).description(""));
  add_request_flags(command, options.settings, kServeSequences);
  add_load_flags(command, options);
  add_prefix_store_flags(command, serve.prefix_store);
  add_file(command, "--cluster", options.plan.cluster, "Start the ranks on these hosts");
  command
      .add_option("--max-restarts", serve.max_restarts,
                  fmt::format("Restarts in a row before the server gives up. Default: {}", serve.max_restarts))
      ->check(CLI::Range(0, 1000).description(""));
  command.add_option("--control-port", serve.control_port, "Of the ranks' heartbeats and gRPC health. Default: any")
      ->check(CLI::Range(0, 65535).description(""));
  add_seconds(command, "--keep-alive", api_server.keep_alive, "Longest silence in a stream");
  add_seconds(command, "--drain-timeout", serve.drain_timeout, "How long requests may go on after SIGTERM");
  command
      .add_option("--allow-origin", api_server.allowed_origins, "Lets pages of this site call the server; * for all")
      ->type_name("ORIGIN")
      ->transform(as_origin)
      ->allow_extra_args(false);
  command.add_option("--allow-host", api_server.allowed_hosts, "A further Host that a server without a key accepts")
      ->type_name("NAME")
      ->transform(as_allowed_host)
      ->allow_extra_args(false);
  command.add_option("--ignore-field", api_server.ignored_fields, "Accepts this field of a request, to no effect")
      ->type_name("NAME")
      ->allow_extra_args(false);
  add_sampling_flags(command, serve.sampling);
}

void add_score(CLI::App& app, Options& options) {
  CLI::App& command = add_command(app, options, CommandKind::kScore, "score", "Give the log probabilities of a text");
  command.footer("Example: volley score --text README.md --trunk int8 --json");
  command.add_option("--text", options.score.file, "A UTF-8 file")->type_name("FILE")->required();
  CLI::Option* save = add_text(
      command, "--save-reference", [&](const std::string& file) { options.score.save_reference = file; },
      "Keep the model's distributions, to compare another setting with");
  CLI::Option* load = add_text(
      command, "--reference", [&](const std::string& file) { options.score.reference = file; },
      "Compare with those: KL, same likeliest token, top-10 overlap");
  save->type_name("FILE")->excludes(load->type_name("FILE"));
  command.add_flag("--selftest", options.score.self_test, "First check each matrix on the device against host code");
}

constexpr const char* kDenseHelp = "A GGUF type such as q8_0 for the other large matrices. Default: the model's";

void add_bench(CLI::App& app, Options& options) {
  CLI::App& command = add_command(app, options, CommandKind::kBench, "bench", "Measure decode and prefill speed");
  command.footer("Example: volley bench --synthetic --experts awq --trunk int8 --context 8192");
  BenchOptions& bench = options.bench;
  CLI::Option* synthetic = command.add_flag(
      "--synthetic", bench.synthetic,
      "Generate the weights in place. --model may be a config.json, and defaults to the shape of Qwen3.8-Flash-Next");
  command
      .add_option("--experts", bench.experts,
                  "The format of generated experts: bf16, fp8, awq, nvfp4, int4, or a GGUF type such as q2_0, q4_k or "
                  "iq3_s. Default: the config's")
      ->type_name("FORMAT")
      ->needs(synthetic);
  command.add_option("--dense", bench.dense, kDenseHelp)->type_name("TYPE")->needs(synthetic);
  command.add_option("--runs", bench.runs, "Report the median of this many. Default: 5")
      ->check(CLI::Range(1, 1000).description(""));
  command.add_option("--sequences", bench.sequences, "Different prompts that are decoded together. Default: 1");
  command.add_flag("--profile", bench.profile,
                   "Also give the time of each kernel in the decode step, and the bandwidth of each class");
  command.add_option("--shard", bench.shard, "Time the part of one of this many tensor ranks alone")->needs(synthetic);
  add_choice<std::optional<Locality>>(
      command, "--locality", options.host.cache.locality,
      {{"prose", Locality::kProse}, {"code", Locality::kCode}, {"none", std::nullopt}},
      "Steers generated routers as the real ones behave. Default: prose for one sequence with cached experts")
      ->needs(synthetic);
  add_trace_flag(command, options);
  add_file(command, "--calibrate", options.calibrate,
           "Time generated settings on one device, and write its constants for --device-file");
  add_file(command, "--calibrate-host", options.calibrate_host,
           "Time only PCIe and the CPU's experts, and write such a file")
      ->excludes("--calibrate");
  add_sampling_flags(command, bench.sampling, "Qwen3.8-Flash-Next's");
  command.add_option("--top-logprobs", bench.top_logprobs, "Also find this many of the likeliest tokens at each step")
      ->check(CLI::Range(0, kMaxAlternatives).description(""));
}

void add_plan(CLI::App& app, Options& options) {
  CLI::App& command =
      add_command(app, options, CommandKind::kPlan, "plan", "Show whether a model fits, where it goes and its speed");
  command.footer("Example: volley plan --gpus 4xv100-sxm2-32gb --experts awq --context 65536");
  command.get_option("--model")->description(
      "A checkpoint, a Hugging Face id or a config.json. Default: the shape of Qwen3.8-Flash-Next");
  PlanOptions& plan = options.plan;
  add_file(command, "--experts", plan.experts,
           "bf16, fp8, awq, nvfp4, int4, or a GGUF type such as q2_0 or q4_k. Default: the model's")
      ->type_name("FORMAT");
  add_file(command, "--dense", plan.dense, kDenseHelp)->type_name("TYPE");
  CLI::Option* gpus =
      add_file(command, "--gpus", plan.gpus, "Like 4xv100-sxm2-32gb or rtx-4090,t4. Default: those here");
  add_file(command, "--cluster", plan.cluster, "Hosts and their GPUs")->excludes(gpus->type_name("LIST"));
  add_text(
      command, "--ram", [&](const std::string& text) { plan.ram = parse_size("--ram", text); },
      "Of each host, like 64GiB. Default: what it has; with --gpus, enough")
      ->type_name("SIZE");
  add_request_flags(command, options.settings, 1);
  add_load_flags(command, options);
  add_file(command, "--heat", options.heat, "Take hit rates from a profile that a job's --heat saved");
  add_file(command, "--out", plan.out, "Write the plan, for --plan");
  add_file(command, "--html", plan.html, "Write it as one web page");
  command.add_flag("--compare", plan.compare, "Show the published formats of the experts side by side")
      ->excludes("--experts", "--dense", "--out", "--html");
  add_workload_flags(command, plan);
}

// Calibration chooses all of these itself.
void check_calibration_flags(const CLI::App& bench, std::string_view asked) {
  const auto refuse = [&](const std::string& flag) {
    if (bench.count(flag) > 0) throw BadInput("{} has settings of its own, so leave out {}", asked, flag);
  };
  for (const CLI::Option* option : bench.get_options()) {
    if (option->get_group().starts_with("Sampling")) refuse(option->get_name());
  }
  for (const char* flag :
       {"--experts", "--dense",        "--shard", "--plan",         "--tp",     "--pp",          "--context",
        "--chunk",   "--expert-slots", "--cold",  "--expert-store", "--trunk",  "--trunk-group", "--hc",
        "--kv",      "--awq-metadata", "--qpn8",  "--draft",        "--lookup", "--runs",        "--sequences",
        "--trace",   "--profile",      "--yarn",  "--vision"}) {
    refuse(flag);
  }
}

void add_synth(CLI::App& app, Options& options) {
  CLI::App& command = add_command(app, options, CommandKind::kSynth, "synth", "Write a checkpoint of random weights");
  command.footer("Example: volley synth --out /dev/shm/trial --experts q2_0 --ple-rows 100000");
  command.get_option("--model")->description(
      "A config.json, its folder or a Hugging Face id. Default: the shape of Qwen3.8-Flash-Next");
  SynthSettings& synth = options.synth;
  add_text(
      command, "--out", [&](const std::string& text) { synth.out = text; },
      "A new or empty folder, or a new .gguf file")
      ->type_name("PATH")
      ->required();
  add_text(
      command, "--experts", [&](const std::string& text) { synth.experts = text; },
      "bf16; fp8, awq, nvfp4, int4 or int8 as safetensors; q2_0, q4_k, iq3_s or another GGUF type. Default: the "
      "config's")
      ->type_name("FORMAT");
  add_text(
      command, "--dense", [&](const std::string& text) { synth.dense = text; },
      "A GGUF type, like q8_0, for the other large matrices. Default: bf16")
      ->type_name("FORMAT");
  command.add_option("--ple-rows", synth.ple_rows, "Rows for each head of the PLE table. Default: the config's");
  add_text(
      command, "--shard-size", [&](const std::string& text) { synth.shard_bytes = parse_size("--shard-size", text); },
      fmt::format("The tensor bytes of each file in a folder. Default: {}", format_bytes(kDefaultShardBytes)))
      ->type_name("SIZE");
  command.add_option("--seed", synth.seed, "Default: 0");
  command.add_option("--threads", options.host.threads, "Default: the cores, up to 16")
      ->check(CLI::Range(1, 1024).description(""));
}

void add_status(CLI::App& app, Options& options) {
  CLI::App& command = add_command(app, options, CommandKind::kStatus, "status",
                                  "Show the health, memory and cache of a server's ranks");
  command.footer("Example: volley status --port 8000");
  command.remove_option(command.get_option("--model"));
  ApiServerSettings& api_server = options.serve.api_server;
  command.add_option("--host", api_server.host, fmt::format("The server's address. Default: {}", api_server.host))
      ->transform(as_host);
  command.add_option("--port", api_server.port, fmt::format("Default: {}", api_server.port))
      ->check(CLI::Range(1, 65535).description(""));
  CLI::Option* key = add_text(
      command, "--api-key", [&](const std::string& text) { api_server.api_keys = {text}; },
      "The server's key, if it has one");
  add_file(command, "--api-key-file", options.serve.api_key_file, "The same, out of sight of ps")->excludes(key);
}

// CLI11 would read 010 as octal.
void read_integers_as_decimal(CLI::App& command) {
  const auto without_leading_zeros = [](std::string text) {
    while (text.size() > 1 && text[0] == '0' && std::isdigit(static_cast<unsigned char>(text[1])) != 0)
      text.erase(0, 1);
    return text;
  };
  for (CLI::Option* option : command.get_options()) {
    if (option->get_type_name().ends_with("INT")) option->transform(without_leading_zeros);
  }
}

// CLI11 would list beside each flag all that it excludes, which a refusal says soon enough.
void hide_exclusions(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    if (!option->get_excludes().empty())
      option->option_text(option->get_expected_min() > 0 ? option->get_type_name() : " ");
  }
}

// A plan with --max-sequences, replicas or a workload is one for a server.
void choose_server_defaults(const CLI::App& command, Options& options) {
  Settings& settings = options.settings;
  options.plan.sequences_given = command.count("--max-sequences") > 0;
  options.plan.saved_states_given = command.count("--saved-states") > 0;
  if (options.replicas > 1 && options.device_memory.size() > 1) {
    throw BadInput("with --replicas, --device-memory takes one size for all ranks");
  }
  if (!options.plan.sequences_given) {
    if (options.command == CommandKind::kPlan && !options.replicas && !options.plan.has_workload()) return;
    settings.sequences = kServeSequences;
  }
  settings.prefix_ram_where_spare = true;
  // A conversation keeps the state before its last answer and the one after it.
  if (!options.plan.saved_states_given) settings.saved_states = 2 * std::min(settings.sequences, INT_MAX / 2);
}

void check_workload_flags(const CLI::App& plan, const PlanOptions& options) {
  for (const char* flag : {"--prompt-tokens", "--answer-tokens", "--cached-share"}) {
    if (plan.count(flag) > 0 && !options.has_workload()) {
      throw BadInput("{} needs --users, --min-speed or --max-first-token", flag);
    }
  }
}

void complete(Options& options) {
  const bool named_gpus = options.command == CommandKind::kPlan && (options.plan.gpus || options.plan.cluster);
  if (named_gpus && options.device == DeviceKind::kCpu) {
    throw BadInput("--device cpu cannot go with --gpus or --cluster");
  }
  if (options.command == CommandKind::kSynth || options.command == CommandKind::kPlan) return;
  if (options.command == CommandKind::kBench) options.settings.sequences = options.bench.sequences;
  if (options.calibrate || options.calibrate_host) options.bench.synthetic = true;
  // Scoring draws no token, and a benchmark's random prompts say nothing about how many drafts pay.
  if (options.command == CommandKind::kScore || options.command == CommandKind::kBench) {
    options.settings.drafts = options.settings.drafts.value_or(0);
  }
  if (options.model.empty() && !options.bench.synthetic) options.model = kDefaultModel;
  if (options.command != CommandKind::kRun || options.run.prompt) return;
  // The state before the latest answer, for a template that rewrites it.
  options.settings.saved_states = 1;
  if (options.json) throw BadInput("--json needs a prompt, since a chat has no single result");
  if (options.run.raw) throw BadInput("--raw needs a prompt, since a chat needs the template");
}

}  // namespace

CommandLine parse_command_line(const std::vector<std::string>& arguments) {
  Options options;
  CLI::App app("Runs large language models over several GPUs or CPU ranks.", "volley");
  app.set_version_flag("--version", version_text());
  app.require_subcommand(0, 1);
  add_run(app, options);
  add_serve(app, options);
  add_score(app, options);
  add_bench(app, options);
  add_plan(app, options);
  for (CLI::App* command : app.get_subcommands({})) {
    add_placement_flags(*command, options);
    add_weight_flags(*command, options.settings);
    add_companion_flag(*command, "--draft-model", options.draft_model,
                       "The MTP head's own file. Default: the model's head, or one published with it");
    add_cache_flags(*command, options);
    if (command->get_name() != "score") add_image_flags(*command, options);
    if (command->get_name() != "plan") add_plan_file_flag(*command, options);
  }
  add_synth(app, options);
  add_status(app, options);
  for (CLI::App* command : app.get_subcommands({})) {
    read_integers_as_decimal(*command);
    hide_exclusions(*command);
  }
  app.footer("Example: volley run \"What is the capital of France?\"\nvolley COMMAND --help lists a command's flags.");

  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    std::ostringstream answer;
    app.exit(request, answer);
    return {.answer = answer.str()};
  } catch (const CLI::ParseError& error) {
    throw BadInput("{}", usage_error(app, error));
  }
  if (app.get_subcommands().empty())
    throw BadInput("name a command: run, serve, score, bench, plan, synth or status. See volley --help");
  if (options.calibrate) check_calibration_flags(*app.get_subcommand("bench"), "--calibrate");
  if (options.calibrate_host) check_calibration_flags(*app.get_subcommand("bench"), "--calibrate-host");
  check_workload_flags(*app.get_subcommand("plan"), options.plan);
  if (options.command == CommandKind::kServe || options.command == CommandKind::kPlan) {
    choose_server_defaults(*app.get_subcommands().front(), options);
  }
  if (options.bench.synthetic && options.bench.sequences == 1 &&
      app.get_subcommand("bench")->count("--locality") == 0) {
    options.host.cache.locality = Locality::kProse;
    options.host.cache.steers_only_cached = true;
  }
  choose_vision(*app.get_subcommands().front(), options);
  complete(options);
  return {.options = options};
}

}  // namespace volley
