#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <thread>

#include "base/bytes.h"
#include "base/error.h"
#include "base/file.h"
#include "launch/command.h"
#include "launch/devices.h"
#include "launch/generation_config.h"
#include "launch/input.h"
#include "launch/model_source.h"
#include "launch/stop_signals.h"
#include "parallel/watchdog.h"
#include "planner/defaults.h"
#include "rpc/front.h"
#include "rpc/scheduler_link.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLongestKey = 4 * kKiB;
constexpr Seconds kRankCheckInterval{5};
// For clients to take the last of their responses.
constexpr Seconds kLastWords{30};

void read_key(ServeOptions& serve) {
  std::optional<std::string>& key = serve.front.api_key;
  if (serve.api_key_file && !key) {
    key = clean_text(read_file(*serve.api_key_file, kLongestKey));
    key->erase(key->find_last_not_of(" \t\n") + 1);
  }
  const auto printable = [](unsigned char letter) { return letter > ' ' && letter <= '~'; };
  if (key && (key->empty() || key->size() > kLongestKey || !std::ranges::all_of(*key, printable))) {
    throw BadInput("the API key must be 1 to {} printable ASCII characters, without spaces", kLongestKey);
  }
}

std::string name_of_model(const std::string& model) {
  std::error_code ignored;
  if (!std::filesystem::exists(model, ignored)) return model;
  const std::filesystem::path path = (std::filesystem::absolute(model) / "").lexically_normal().parent_path();
  return path.extension() == ".gguf" ? path.stem() : path.filename();
}

// The hardware of a user's mpirun is known too late for a choice.
int choose_context(const Options& options, const ModelSpec& spec) {
  if (options.settings.context) return *options.settings.context;
  Settings trial = options.settings;
  int context = std::min(kServeContext, spec.max_context);
  if (started_by_mpi()) return context;
  const Hardware hardware = local_hardware(options, false);
  // A longer context is not worth needing an expert cache.
  trial.context = std::min(context, kDefaultContext);
  trial.expert_cache = !search_plan(spec, trial, hardware.devices, hardware.choice).all_experts_resident();
  for (; context > kDefaultContext; context = std::max(context / 2, kDefaultContext)) {
    trial.context = context;
    if (search_plan(spec, trial, hardware.devices, hardware.choice).fits()) break;
  }
  return context;
}

ServedModel open_served_model(const Options& options, const ModelSpec& spec) {
  const GenerateOptions defaults = read_generate_options(options.model, spec, {.sampling = options.serve.sampling});
  ServedModel model{.name = options.serve.name,
                    .context = choose_context(options, spec),
                    .vocabulary = spec.vocabulary,
                    .sequences = options.settings.sequences,
                    .queue = options.serve.max_queue,
                    .sampling = defaults.sampling,
                    .stop_tokens = defaults.stop_tokens,
                    .tokenizer = open_tokenizer(options)};
  try {
    model.chat_template = open_chat_template(options);
    if (const auto end = model.tokenizer->added_token(model.chat_template->end_token()))
      model.stop_tokens.push_back(*end);
    model.chat = make_chat_model(*model.tokenizer, *model.chat_template, model.stop_tokens);
  } catch (const BadInput& error) {
    model.why_no_chat = error.what();
  }
  return model;
}

class ServeCommand final : public Command {
 public:
  ServeCommand(const Options& options, const ModelSpec& spec)
      : serve_(options.serve), model_(open_served_model(options, spec)) {}

  std::optional<int> context() const override { return model_.context; }

  void begin(const std::vector<RankProcess>& ranks) override {
    link_ = std::make_unique<SchedulerLink>(ranks);
    front_ = std::make_unique<Front>(serve_.front, model_, *link_, notice);
  }

  void drive(Engine& engine, const Output& /*output*/) override {
    catch_stop_signals();
    if (!serve_.ready_path.empty()) write_text_file(serve_.ready_path, std::to_string(getpid()));
    const std::jthread watcher([this](const std::stop_token& stop) { watch(stop); });
    try {
      link_->run(engine, {.max_queue = serve_.max_queue}, [this] { announce(); });
    } catch (const std::exception&) {
      close_front();
      throw;
    }
    close_front();
  }

 private:
  void announce() const {
    const std::string& host = serve_.front.host;
    if (!model_.chat) notice("only /v1/completions will work: " + model_.why_no_chat);
    if (!serve_.front.api_key && host != "localhost" && host != "::1" && !host.starts_with("127.")) {
      notice("there is no --api-key, so anyone who can reach this host can use the model");
    }
    notice(fmt::format("serving {} at http://{}:{}", model_.name,
                       host.find(':') == std::string::npos ? host : "[" + host + "]", front_->port()));
  }

  void close_front() {
    const Watchdog watchdog(kLastWords, "clients to take their responses");
    front_->stop();
  }

  // mpirun kills a rank a moment after its SIGTERM, which leaves time only to tell the clients.
  void end_with_the_job() {
    link_->fail("the job is ending: a rank has died, or mpirun was stopped");
    close_front();
    raise_stop_signal();
  }

  void watch(const std::stop_token& stop) {
    constexpr Seconds kGlance{0.01};
    std::optional<Clock::time_point> draining_since;
    Clock::time_point checked = Clock::now();
    while (sleep_unless_stopped(stop, kGlance)) {
      if (const std::optional<StopSignal> signal = caught_stop_signal()) {
        if (signal->from_parent && started_by_mpi()) return end_with_the_job();
        forget_stop_signal();
        if (!draining_since) {
          draining_since = Clock::now();
          link_->drain();
          notice(fmt::format("draining for up to {:g} s; Ctrl-C ends the open requests now",
                             serve_.drain_timeout.count()));
        } else if (signal->number == SIGINT) {
          link_->fail("the server was stopped");
        }
      }
      if (draining_since && Clock::now() - *draining_since > serve_.drain_timeout) {
        link_->fail("the server was stopped, and the answer outlasted --drain-timeout");
      }
      if (Clock::now() - checked > kRankCheckInterval) {
        checked = Clock::now();
        link_->check_ranks();
      }
    }
  }

  ServeOptions serve_;
  ServedModel model_;
  std::unique_ptr<SchedulerLink> link_;
  std::unique_ptr<Front> front_;
};

}  // namespace

void prepare_serving(Options& options) {
  ServeOptions& serve = options.serve;
  read_key(serve);
  if (serve.name.empty()) serve.name = name_of_model(options.model);
  const HttpServer trial(serve.front.host, serve.front.port);
}

std::unique_ptr<Command> make_serve_command(const Options& options, const ModelSpec& model) {
  return std::make_unique<ServeCommand>(options, model);
}

}  // namespace volley
