#include "launch/commands/synth.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/file.h"
#include "launch/cli/console.h"
#include "launch/cli/locate_model.h"
#include "launch/process/stop_signals.h"
#include "launch/report/reports.h"
#include "model/config/config_section.h"
#include "runtime/startup/host.h"
#include "runtime/startup/model_files.h"

namespace volley {
namespace {

constexpr int kMostThreads = 16;  // by default: they wait for the file system by then

int default_threads() {
  return std::min({static_cast<int>(allowed_cores().size()), core_quota().value_or(kMostThreads), kMostThreads});
}

// A signal becomes an error for as long as it takes to remove the unfinished files.
SynthReport write_until_stopped(const std::string& config, const std::string& name, const Options& options) {
  ProgressDisplay display;
  const Progress show = display.callback();
  const auto progress = [&](std::string_view task, size_t done, size_t total) {
    if (stop_signal_caught()) throw Failure("stopped by a signal");
    show(task, done, total);
  };
  catch_stop_signals();
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file sizes is an error too
  try {
    return write_synthetic_checkpoint(config, name, options.synth, options.host.threads.value_or(default_threads()),
                                      progress);
  } catch (const Error&) {
    if (stop_signal_caught()) raise_stop_signal();
    throw;
  }
}

}  // namespace

void run_synth(const Options& options) {
  const Output output;
  const bool built_in = options.model.empty();
  const std::string name = built_in ? "the built-in shape" : locate_config(options.model);
  const std::string config = built_in ? std::string(built_in_config()) : read_text_file(name, kMaxConfigBytes);
  const SynthReport report = write_until_stopped(config, name, options);
  output.write(options.json ? synth_json(report) : synth_summary(options.synth, report));
}

}  // namespace volley
