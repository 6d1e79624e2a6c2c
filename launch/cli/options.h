#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "model/settings.h"
#include "parallel/all_reduce.h"
#include "runtime/checkpoint/synth/synth.h"
#include "runtime/startup/engine_config.h"
#include "server/api_server_settings.h"

namespace volley {

enum class CommandKind : uint8_t { kRun, kServe, kScore, kBench, kPlan, kSynth, kStatus };

inline constexpr const char* kDefaultModel = "HuggingFaceTB/SmolLM2-135M-Instruct";

inline constexpr int kServeSequences = 4;
inline constexpr int kServeContext = 32768;  // an agent's instructions alone can fill the planner's default

// The checkpoint chooses whatever is unset.
struct SamplingFlags {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<uint64_t> seed;
};

struct RunOptions {
  std::optional<std::string> prompt;  // without one, a chat
  std::optional<std::string> system;
  bool raw = false;
  bool no_think = false;
  std::optional<int> max_tokens;
  SamplingFlags sampling;
  std::vector<std::string> images;  // their paths
};

struct ServeOptions {
  ApiServerSettings api_server;
  std::optional<std::string> api_key_file;
  std::string name;  // of the model, for clients
  SamplingFlags sampling;
  int max_queue = 256;
  Seconds max_pause{0.1};
  Seconds drain_timeout{60};
  int max_restarts = 8;
  int control_port = 0;
  PrefixStoreConfig prefix_store;  // none without a folder
};

struct ScoreOptions {
  std::string file;
  std::optional<std::string> save_reference;
  std::optional<std::string> reference;
  bool self_test = false;
};

struct BenchOptions {
  bool synthetic = false;
  std::optional<std::string> experts;
  std::optional<std::string> dense;
  int runs = 5;
  int sequences = 1;
  bool profile = false;
  std::optional<int> shard;  // the TP degree of which one rank's part is timed
  SamplingFlags sampling;
  int top_logprobs = 0;
};

struct PlanOptions {
  std::optional<std::string> gpus;
  std::optional<std::string> cluster;
  std::optional<std::string> experts;
  std::optional<std::string> dense;
  std::optional<std::string> out;
  std::optional<std::string> html;
  std::optional<size_t> ram;
  bool compare = false;
  bool longest_context = false;
  bool sequences_given = false;
  bool saved_states_given = false;

  std::optional<int> users;
  int prompt_tokens = 2000;
  int answer_tokens = 500;
  double cached_share = 0;
  std::optional<double> acceptance;
  std::optional<double> min_speed;
  std::optional<double> max_first_token;

  bool has_workload() const { return users || min_speed || max_first_token; }
};

// A command line as it was typed, with the defaults of its flags. No file has been read and no device asked, and
// nothing changes it after parsing. resolve.h makes a job of it.
struct Options {
  CommandKind command = CommandKind::kRun;
  std::string model;        // empty for the built-in shape
  std::string draft_model;  // empty if it was not given, as is the next
  std::string mmproj;
  std::optional<Yarn> yarn;
  std::optional<DeviceKind> device;
  std::vector<size_t> device_memory;  // none, one for all ranks, or one for each
  Seconds timeout = kDefaultTimeout;
  Seconds health_timeout{6};
  AllReduce all_reduce = AllReduce::kAuto;
  std::optional<bool> overlap;
  bool json = false;
  std::optional<std::string> trace;
  Settings settings;
  HostConfig host;
  std::optional<std::string> heat;  // the profile's file
  std::vector<std::string> device_files;
  std::optional<std::string> plan_file;
  std::optional<int> replicas;

  RunOptions run;
  ServeOptions serve;
  ScoreOptions score;
  BenchOptions bench;
  std::optional<std::string> calibrate;  // the device file that bench writes, as is the next
  std::optional<std::string> calibrate_host;
  PlanOptions plan;
  SynthSettings synth;
};

}  // namespace volley
