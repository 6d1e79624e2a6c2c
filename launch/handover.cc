#include "launch/handover.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "base/bytes.h"
#include "base/error.h"
#include "base/file.h"
#include "launch/command_line.h"
#include "launch/fields.h"

namespace volley {
namespace {

enum Field : uint8_t {
  kResultsPath,
  kLogPath,
  kErrorsPath,
  kReadyPath,
  kModel,
  kDevice,
  kContext,
  kAtTerminal,
  kText,
  kPlan,
  kGpus,
  kApiKey,
  kName,
  kFirstArgument
};

constexpr size_t kLargestFile = 64 * kMiB;
constexpr const char* kOrderName = "the order for the ranks";
constexpr const char* kErrorsName = "the list of the ranks' errors";
constexpr const char* kReadyName = "the server's process id";

void redirect(int stream, const std::string& path) {
  // mpirun ends the input of a rank that has closed its outputs, so a copy stays open.
  fcntl(stream, F_DUPFD_CLOEXEC, 0);
  dup2(opened(open(path.c_str(), O_WRONLY | O_CLOEXEC), "the launcher's pipe " + path).get(), stream);
}

}  // namespace

Handover::Handover(const std::vector<std::string>& arguments, const Options& prepared, const Relay& relay)
    : order_(opened(memfd_create("volley-order", MFD_CLOEXEC), kOrderName)),
      errors_(opened(memfd_create("volley-errors", MFD_CLOEXEC), kErrorsName)),
      ready_(opened(memfd_create("volley-ready", MFD_CLOEXEC), kReadyName)) {
  std::vector<std::string> fields(kFirstArgument);
  fields[kResultsPath] = relay.results_path();
  fields[kLogPath] = relay.log_path();
  fields[kErrorsPath] = path_of(errors_);
  fields[kReadyPath] = path_of(ready_);
  fields[kModel] = prepared.model;
  fields[kName] = prepared.serve.name;
  fields[kDevice] = prepared.device == DeviceKind::kCuda ? "cuda" : "cpu";
  if (prepared.settings.context) fields[kContext] = std::to_string(*prepared.settings.context);
  fields[kAtTerminal] = prepared.run.at_terminal ? "yes" : "no";
  // The text and the key may have come from a pipe.
  fields[kApiKey] = prepared.serve.front.api_key.value_or("");
  fields[kText] = prepared.score.text.value_or("");
  fields[kPlan] = prepared.plan_text;
  fields[kGpus].assign(prepared.gpu_order.begin(), prepared.gpu_order.end());
  write_all(order_.get(), pack_fields(fields) + pack_fields(arguments), kOrderName);
}

std::string Handover::order_path() const { return path_of(order_); }

std::optional<RankError> Handover::first_error() const {
  const std::string errors = read_file(path_of(errors_), kLargestFile);
  if (errors.empty()) return std::nullopt;
  const std::vector<std::string> fields = unpack_fields(errors, 2);
  return RankError{std::stoi(fields[0]), fields[1]};
}

bool Handover::signal_server(int signal) const {
  const std::string process = read_file(path_of(ready_), kLargestFile);
  if (!process.empty()) kill(std::stoi(process), signal);
  return !process.empty();
}

void Order::report(const RankError& error) const {
  const Descriptor errors = opened(open(errors_path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC), kErrorsName);
  // One write, so that ranks that fail together do not mix their words.
  write_all(errors.get(), pack_fields({std::to_string(error.exit_status), error.message}), kErrorsName);
}

Order accept_order(const std::string& path) {
  const std::vector<std::string> fields = unpack_fields(read_file(path, kLargestFile), kFirstArgument);
  redirect(STDOUT_FILENO, fields[kResultsPath]);
  redirect(STDERR_FILENO, fields[kLogPath]);
  std::optional<Options> options = parse_command_line({fields.begin() + kFirstArgument, fields.end()}).options;
  if (!options) throw Failure("{} holds no command", path);
  if (!fields[kApiKey].empty()) options->serve.front.api_key = fields[kApiKey];
  options->serve.name = fields[kName];
  options->serve.ready_path = fields[kReadyPath];
  options->model = fields[kModel];
  options->device = fields[kDevice] == "cuda" ? DeviceKind::kCuda : DeviceKind::kCpu;
  if (!fields[kContext].empty()) options->settings.context = std::stoi(fields[kContext]);
  options->run.at_terminal = fields[kAtTerminal] == "yes";
  options->score.text = fields[kText];
  options->plan_text = fields[kPlan];
  options->gpu_order.assign(fields[kGpus].begin(), fields[kGpus].end());
  return {std::move(*options), fields[kErrorsPath]};
}

}  // namespace volley
