#include "launch/launch.h"

#include <fmt/format.h>
#include <unistd.h>

#include <new>

#include "base/error.h"
#include "launch/calibrate.h"
#include "launch/command_line.h"
#include "launch/devices.h"
#include "launch/handover.h"
#include "launch/job.h"
#include "launch/mpirun.h"
#include "launch/plan_command.h"
#include "launch/synth.h"

namespace volley {
namespace {

using Arguments = std::vector<std::string>;

RankError describe(const std::exception& error) {
  if (const auto* known = dynamic_cast<const Error*>(&error)) return {known->exit_status(), error.what()};
  return {1, dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of host memory" : error.what()};
}

// Reports to the launcher if there is an order from one, and otherwise to the user.
Fail fail_in(World& world, const Order* order) {
  return [&world, order](const std::exception& caught) {
    RankError error = describe(caught);
    if (world.size() > 1) error.message = fmt::format("rank {}: {}", world.rank(), error.message);
    if (order != nullptr) {
      order->report(error);
    } else {
      notice(error.message);
    }
    world.abort(error.exit_status);
  };
}

int run_as_rank(const Options& options, const Order* order) {
  const Output output;
  const std::unique_ptr<World> world = join_world(options.timeout);
  const Fail fail = fail_in(*world, order);
  try {
    if (options.command == CommandKind::kPlan) return run_plan_together(*world, options, output);
    run_job(*world, prepare_job_together(*world, options), output, fail);
  } catch (const std::exception& error) {
    fail(error);
  }
  return 0;
}

int supervise(int ranks, const Arguments& arguments, const Options& prepared) {
  Relay relay;
  const Handover handover(arguments, prepared, relay);
  Supervision supervision{.with_input = prepared.command == CommandKind::kRun && !prepared.run.prompt,
                          .cancelled = [&] { return relay.broken(); }};
  if (prepared.command == CommandKind::kServe) {
    supervision.pass_on = [&](int signal) { return handover.signal_server(signal); };
  }
  const std::optional<std::string> failure = run_local_ranks(ranks, {kRankFlag, handover.order_path()}, supervision);
  relay.finish();
  if (const std::optional<RankError> error = handover.first_error()) {
    notice(error->message);
    return error->exit_status;
  }
  if (failure) throw Failure("{}", *failure);
  return 0;
}

int run_bare(const Arguments& arguments, Options options) {
  options.run.at_terminal = isatty(STDIN_FILENO) != 0;
  Job job = prepare_job(std::move(options));
  job.options.gpu_order = choose_local_ranks(job.weights->model(), job.options);
  const int ranks = static_cast<int>(job.options.gpu_order.size());
  if (ranks > 1) {
    job.command.reset();
    job.weights.reset();
    return supervise(ranks, arguments, job.options);
  }
  const std::unique_ptr<World> world = join_world(job.options.timeout);
  run_job(*world, job, Output(), fail_in(*world, nullptr));
  return 0;
}

// Every rank of a user's mpirun reads the same flags, and one answer or refusal is enough.
void say_once(const std::function<void()>& say) {
  const std::unique_ptr<World> world = join_world();
  if (world->rank() == 0) say();
}

int dispatch(const Arguments& arguments) {
  if (arguments.size() == 2 && arguments[0] == kRankFlag) {
    const Order order = accept_order(arguments[1]);
    return run_as_rank(order.options, &order);
  }
  CommandLine line;
  try {
    line = parse_command_line(arguments);
  } catch (const BadInput& error) {
    say_once([&] { notice(error.what()); });
    return error.exit_status();
  }
  if (!line.options) {
    say_once([&] { Output().write(line.answer); });
    return 0;
  }
  if (line.options->command == CommandKind::kSynth) {
    run_synth(*line.options);
    return 0;
  }
  if (line.options->bench.calibrate) {
    calibrate(*line.options);
    return 0;
  }
  if (line.options->command == CommandKind::kPlan && !started_by_mpi()) return run_plan(*line.options);
  return started_by_mpi() ? run_as_rank(*line.options, nullptr) : run_bare(arguments, *line.options);
}

}  // namespace

int run_command_line(int argc, char** argv) {
  try {
    return dispatch(Arguments(argv + 1, argv + argc));
  } catch (const std::exception& caught) {
    const RankError error = describe(caught);
    notice(error.message);
    return error.exit_status;
  }
}

}  // namespace volley
