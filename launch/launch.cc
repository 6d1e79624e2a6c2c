#include "launch/launch.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include <sys/ioctl.h>
#include "base/error.h"
#include "base/log_buffer.h"
#include "launch/cli/command_line.h"
#include "launch/cli/resolve.h"
#include "launch/commands/calibrate.h"
#include "launch/commands/plan_command.h"
#include "launch/commands/status_command.h"
#include "launch/commands/synth.h"
#include "launch/process/child.h"
#include "launch/process/handover.h"
#include "launch/process/local_hardware.h"
#include "launch/process/local_launcher.h"
#include "launch/process/mpirun.h"
#include "launch/process/order.h"
#include "launch/process/package.h"
#include "launch/process/probe.h"
#include "launch/process/rank_job.h"
#include "launch/process/running_job.h"
#include "launch/process/supervisor.h"
#include "parallel/startup/launcher.h"

namespace volley {
namespace {

using Arguments = std::vector<std::string>;

void show(const RankError& error) {
  notice(error.message);
  flush_standard_error();
}

// Joins the launcher's world and runs `part` in it. An error that reaches this point ends all ranks.
int run_in_world(Seconds timeout, const RankWatch::Report& report,
                 const std::function<int(World&, const Output&)>& part) {
  const Output output;
  const std::unique_ptr<World> world = join_world(timeout);
  try {
    return part(*world, output);
  } catch (const std::exception& caught) {
    const RankError error = describe_error(caught);
    report({error.exit_status, fmt::format("rank {}: {}", world->rank(), error.message)});
    world->abort(error.exit_status);
  }
  return 1;
}

// A rank of the user's own mpirun or srun, which has given every rank the command line.
int run_under_users_launcher(const Options& options) {
  return run_in_world(options.timeout, show, [&](World& world, const Output& output) {
    if (options.command == CommandKind::kPlan) return run_plan_together(world, options, output);
    const bool serves = options.command == CommandKind::kServe;
    RankWatch watch(world, options.health_timeout, serves ? std::optional(options.serve.control_port) : std::nullopt,
                    show);
    try {
      run_job(world, prepare_job_together(world, options), output, watch);
    } catch (const std::exception& error) {
      watch.fail(error, world);
    }
    return 0;
  });
}

// Any job but a server's, whose config is already resolved.
int run_resolved(RankJob job, const RankWatch::Report& report) {
  return run_in_world(job.config.engine.devices.timeout, report, [&](World& world, const Output& output) {
    RankWatch watch(world, job.config.health_timeout, std::nullopt, report);
    run_job(world, std::move(job), output, watch);
    return 0;
  });
}

// A rank of a bare `volley serve`. Joining the world waits for all ranks, so the heartbeats start before that.
int run_behind_api_server() {
  // A rank that is frozen would not notice that its launcher is gone.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const char* address = std::getenv(kApiServerVariable);
  if (address == nullptr) throw BadInput("{} is only for the ranks that volley serve starts", kServerRankFlag);
  const ControlAddress api_server = ControlAddress::parse(address);
  const JobConfig config = unpack_order(fetch_order(api_server));
  const Output output;
  std::unique_ptr<World> world;
  RankWatch watch(api_server, launched_rank(), config.health_timeout);
  world = join_world(config.engine.devices.timeout);
  run_job(*world, {config}, output, watch);
  return 0;
}

int start_local_ranks(int ranks, const JobConfig& config) {
  const auto* run = std::get_if<RunConfig>(&config.command);
  Relay relay;
  const Handover handover(config, relay);
  const std::optional<std::string> failure = run_local_ranks(
      ranks, {own_program(), kRankFlag, handover.order_path()},
      {.with_input = run != nullptr && !run->options.prompt, .cancelled = [&] { return relay.broken(); }});
  relay.finish();
  if (const std::optional<RankError> error = handover.first_error()) {
    notice(error->message);
    return error->exit_status;
  }
  if (failure) throw Failure("{}", *failure);
  return 0;
}

bool input_waits() {
  int bytes = 0;
  return ioctl(STDIN_FILENO, FIONREAD, &bytes) == 0 && bytes > 0;
}

// Started without a launcher: this process resolves the job, and then is its only rank or starts the ranks.
int run_bare(const Options& options) {
  if (options.command == CommandKind::kServe) return supervise_server(resolve_job(options));
  if (options.run.prompt && isatty(STDIN_FILENO) == 0 && input_waits()) {
    notice("standard input is not read beside a prompt; to ask about a file, put \"$(cat FILE)\" in the prompt");
  }
  const ResolvedJob resolved = resolve_job(options);
  RankJob job = prepare_job(resolved);
  EngineConfig& engine = job.config.engine;
  engine.devices.gpu_order = choose_local_ranks(resolved.model, engine.planning, engine.devices);
  const int ranks = static_cast<int>(engine.devices.gpu_order.size());
  if (ranks == 1) return run_resolved(std::move(job), show);
  // Rank 0 makes a command of its own, so this one's tokenizer need not stay in memory.
  job.command.reset();
  return start_local_ranks(ranks, job.config);
}

// Every rank of a user's mpirun reads the same flags, and one answer or refusal is enough.
void say_once(const std::function<void()>& say) {
  const std::unique_ptr<World> world = join_world();
  if (world->rank() == 0) say();
}

int dispatch(const Arguments& arguments) {
  if (arguments.size() == 2 && arguments[0] == kRankFlag) {
    const LocalOrder order = accept_order(arguments[1]);
    return run_resolved({order.job}, [&](const RankError& error) { report_to_launcher(order.errors_path, error); });
  }
  if (!arguments.empty() && arguments[0] == kLaunchFlag) return launch_local_ranks(arguments);
  if (arguments == Arguments{kServerRankFlag}) return run_behind_api_server();
  if (arguments.size() == 3 && arguments[0] == kProbeFlag) {
    try_device(arguments[1], arguments[2]);
    return 0;
  }
  CommandLine line;
  try {
    line = parse_command_line(arguments);
    if (line.options && line.options->command == CommandKind::kServe && line.options->plan.cluster &&
        started_by_mpi()) {
      throw BadInput("serve --cluster starts the ranks itself, so it cannot run under mpirun");
    }
    if (line.options && line.options->replicas > 1 && started_by_mpi()) {
      throw BadInput("--replicas starts the ranks of each itself, so it cannot run under mpirun");
    }
  } catch (const BadInput& error) {
    say_once([&] { notice(error.what()); });
    return error.exit_status();
  }
  if (!line.options) {
    say_once([&] { Output().write(line.answer); });
    return 0;
  }
  if (line.options->command == CommandKind::kStatus) return run_status(line.options->serve, line.options->json);
  if (line.options->command == CommandKind::kSynth) {
    run_synth(*line.options);
    return 0;
  }
  if (const std::optional<std::string>& device_file = line.options->calibrate) {
    calibrate(*line.options, *device_file);
    return 0;
  }
  if (const std::optional<std::string>& device_file = line.options->calibrate_host) {
    calibrate_host(*line.options, *device_file);
    return 0;
  }
  check_launcher();
  if (line.options->command == CommandKind::kServe) buffer_standard_error();
  if (line.options->command == CommandKind::kPlan && !started_by_mpi()) return run_plan(*line.options);
  return started_by_mpi() ? run_under_users_launcher(*line.options) : run_bare(*line.options);
}

}  // namespace

int run_command_line(int argc, char** argv) {
  try {
    point_libraries_at_package();
    return dispatch(Arguments(argv + 1, argv + argc));
  } catch (const std::exception& caught) {
    const RankError error = describe_error(caught);
    notice(error.message);
    return error.exit_status;
  }
}

}  // namespace volley
