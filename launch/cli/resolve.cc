#include "launch/cli/resolve.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "base/bytes.h"
#include "base/error.h"
#include "base/file.h"
#include "base/output_file.h"
#include "base/text.h"
#include "launch/cli/console.h"
#include "launch/cli/locate_model.h"
#include "launch/cli/output_files.h"
#include "planner/hardware/cluster.h"
#include "planner/plan_file.h"
#include "runtime/image/image_file.h"
#include "runtime/startup/detection.h"
#include "runtime/startup/devices.h"
#include "runtime/startup/model_files.h"
#include "server/http_server.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

// Several times the text of the longest context.
constexpr size_t kLargestText = 16 * kMiB;
constexpr size_t kLargestPlan = 16 * kMiB;
// Of device files, cluster files and key files.
constexpr size_t kLargestList = kMiB;
constexpr size_t kLongestKey = 4 * kKiB;

TextFile read_whole(const std::string& file, size_t limit) { return {file, read_text_file(file, limit)}; }

std::string name_for_clients(const std::string& model) {
  std::error_code ignored;
  if (!fs::exists(model, ignored)) return model;
  const fs::path path = (fs::absolute(model) / "").lexically_normal().parent_path();
  return path.extension() == ".gguf" ? path.stem() : path.filename();
}

ServerConfig resolve_server(const Options& options) {
  const ServeOptions& serve = options.serve;
  ServerConfig server{.api_server = serve.api_server,
                      .name = serve.name.empty() ? name_for_clients(options.model) : serve.name,
                      .sampling = serve.sampling,
                      .max_queue = serve.max_queue,
                      .max_pause = serve.max_pause,
                      .drain_timeout = serve.drain_timeout,
                      .max_restarts = serve.max_restarts,
                      .control_port = serve.control_port,
                      .replicas = options.replicas.value_or(1)};
  server.api_server.api_keys = read_api_keys(serve);
  // A port that is taken should be refused before a download, not after it.
  const HttpServer trial(serve.api_server.host, serve.api_server.port);
  if (options.plan.cluster) server.cluster = read_cluster(*options.plan.cluster);
  return server;
}

CommandConfig resolve_command(const Options& options) {
  if (options.command == CommandKind::kServe) return resolve_server(options);
  if (options.command == CommandKind::kBench) return BenchConfig{options.bench, options.json};
  if (options.command == CommandKind::kScore) {
    return ScoreConfig{options.score, read_text_file(options.score.file, kLargestText), options.json};
  }
  RunConfig run{options.run, !started_by_mpi() && isatty(STDIN_FILENO) != 0, options.json};
  for (const std::string& file : options.run.images) run.images.push_back(read_file(file, kMaxImageBytes));
  return run;
}

// Fills `planning` from the file, and returns the rest of what it says.
SavedPlan adopt_plan(const std::string& file, bool for_server, PlanConfig& planning) {
  const TextFile text = read_whole(file, kLargestPlan);
  SavedPlan saved = parse_plan_file(text.text, file);
  // Only a server parks prefixes, and its flag overrides the file.
  if (!for_server || planning.settings.prefix_ram) saved.settings.prefix_ram = planning.settings.prefix_ram;
  saved.settings.prefix_ram_where_spare = for_server;
  planning = {saved.settings, text};
  if (for_server && saved.settings.sequences == 1 && saved.settings.saved_states == 0) {
    notice(
        "this plan is for one request at a time, with no saved states; volley plan --max-sequences N makes a server's");
  }
  return saved;
}

DeviceKind device_for_job(const Options& options, const std::optional<SavedPlan>& saved) {
  std::optional<DeviceKind> asked = options.device;
  if (!asked && saved && saved->ranks.front().device == "cpu") asked = DeviceKind::kCpu;
  // The host of a cluster's API server needs no GPU.
  return options.plan.cluster ? asked.value_or(DeviceKind::kCuda) : choose_device(asked);
}

std::optional<PrefixStoreConfig> resolve_prefix_store(PrefixStoreConfig store, const Settings& settings) {
  if (store.folder.empty()) return std::nullopt;
  if (settings.prefix_ram == 0U)
    throw BadInput("--prefix-store reads and writes through RAM, so --prefix-ram cannot be 0");
  // A rank on another host starts in another folder.
  store.folder = fs::absolute(store.folder);
  return store;
}

void check_heat_file(const std::string& path, const ModelSpec& model) {
  if (model.moe.experts == 0) throw BadInput("--heat was given, but this model has no routed experts");
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return check_writable(path);
  if (!fs::is_regular_file(path, ignored)) throw BadInput("--heat must name a regular file, but {} is not one", path);
}

}  // namespace

ResolvedJob resolve_job(const Options& options) {
  JobConfig config{.engine = {.planning = {options.settings},
                              .host = options.host,
                              .all_reduce = options.all_reduce,
                              .overlap = options.overlap,
                              .heat_file = options.heat},
                   .model_name = options.model,
                   .health_timeout = options.health_timeout,
                   .command = resolve_command(options),
                   .trace_file = options.trace};
  EngineConfig& engine = config.engine;
  std::optional<SavedPlan> saved;
  if (options.plan_file)
    saved = adopt_plan(*options.plan_file, options.command == CommandKind::kServe, engine.planning);
  if (saved && saved->replicas > 1) {
    auto* server = std::get_if<ServerConfig>(&config.command);
    if (server == nullptr || started_by_mpi()) {
      throw BadInput("{} has {} replicas, which only volley serve runs, without mpirun", saved->file, saved->replicas);
    }
    server->replicas = saved->replicas;
  }
  engine.prefix_store = resolve_prefix_store(options.serve.prefix_store, engine.planning.settings);
  const DeviceKind device = device_for_job(options, saved);
  engine.weights = resolve_weights(options, engine.planning.settings);
  check_output_files(options, engine.weights.path);
  engine.devices = resolve_devices(options, device);

  const std::unique_ptr<WeightSource> weights = open_weights(engine.weights, engine.planning.settings.weights);
  const ModelSpec& model = weights->model();
  if (saved) {
    check_saved_model(*saved, model);
    for (const SavedRank& rank : saved->ranks) engine.devices.gpu_order.push_back(rank.gpu);
  }
  check_settings(model, engine.planning.settings);
  if (options.heat) check_heat_file(*options.heat, model);
  return {std::move(config), model, weights->files()};
}

DeviceKind choose_device(std::optional<DeviceKind> asked) {
  if (asked == DeviceKind::kCuda) required_gpus();
  if (asked) return *asked;
  const GpuSurvey survey = survey_gpus();
  if (!survey.gpus.empty()) return DeviceKind::kCuda;
  notice("running on the CPU: " + survey.why_none);
  return DeviceKind::kCpu;
}

DeviceConfig resolve_devices(const Options& options, DeviceKind kind) {
  DeviceConfig devices{.kind = kind, .memory_limits = options.device_memory, .timeout = options.timeout};
  for (const std::string& file : options.device_files) devices.device_files.push_back(read_whole(file, kLargestList));
  const Catalogue catalogue = read_catalogue(devices.device_files);
  std::ranges::for_each(catalogue.ignored(), notice);
  return devices;
}

WeightsConfig resolve_weights(const Options& options, const Settings& settings) {
  const BenchOptions& bench = options.bench;
  WeightsConfig weights{
      .mtp_head = {.wanted = !bench.synthetic && settings.drafts != 0, .name = options.draft_model},
      .projector = {.wanted = !bench.synthetic && settings.vision != Vision::kOff, .name = options.mmproj},
      .yarn = options.yarn};
  if (bench.synthetic) weights.generated = {bench.experts, bench.dense, bench.shard};
  // The headers refuse a head that does not suit the model, before either is downloaded.
  if (!options.draft_model.empty()) describe_model(options);
  return locate_weights(options.model, std::move(weights));
}

TextFile read_cluster(const std::string& name) {
  std::error_code ignored;
  return fs::exists(name, ignored) ? read_whole(name, kLargestList)
                                   : TextFile{name, std::string(example_cluster(name))};
}

std::vector<std::string> read_api_keys(const ServeOptions& serve) {
  std::vector<std::string> keys = serve.api_server.api_keys;
  if (serve.api_key_file) {
    std::istringstream lines(std::string(without_byte_order_mark(read_text_file(*serve.api_key_file, kLargestList))));
    for (std::string line; std::getline(lines, line);) {
      if (const std::string_view key = trimmed(line); !key.empty()) keys.emplace_back(key);
    }
    if (keys.empty()) throw BadInput("{} has no API key", *serve.api_key_file);
  }
  const auto printable = [](unsigned char letter) { return letter > ' ' && letter <= '~'; };
  for (const std::string& key : keys) {
    if (key.empty() || key.size() > kLongestKey || !std::ranges::all_of(key, printable)) {
      throw BadInput("an API key must be 1 to {} printable ASCII characters, without spaces", kLongestKey);
    }
  }
  return keys;
}

void check_rank_count(const PlanConfig& planning, const DeviceConfig& devices, int ranks) {
  const Settings& settings = planning.settings;
  const int least = settings.tp.value_or(1) * settings.pp.value_or(1);
  if (planning.saved_plan && ranks != least) {
    throw BadInput("{} has {} ranks, but the job has {}", planning.saved_plan->name, least, ranks);
  }
  if (settings.tp && settings.pp && ranks != least) {
    throw BadInput("--tp {} --pp {} needs {} ranks, but the job has {}", *settings.tp, *settings.pp, least, ranks);
  }
  if (ranks % least != 0) {
    throw BadInput("--{} {} needs a multiple of {} ranks, but the job has {}", settings.tp ? "tp" : "pp", least, least,
                   ranks);
  }
  if (const auto limits = std::ssize(devices.memory_limits); limits > 1 && limits != ranks) {
    throw BadInput("--device-memory gives {} sizes, but the job has {} ranks", limits, ranks);
  }
}

}  // namespace volley
