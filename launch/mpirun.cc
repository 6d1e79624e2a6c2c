#include "launch/mpirun.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <mpi.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <limits>
#include <sstream>

#include "base/bytes.h"
#include "base/deadline.h"
#include "base/error.h"
#include "base/file.h"
#include "launch/built_in.h"
#include "launch/descriptors.h"
#include "launch/stop_signals.h"

namespace volley {
namespace {

constexpr int kCannotExecute = 127;

// Ranks may outnumber cores and have threads, and they talk only through shared memory.
constexpr const char* kCommonFlags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca osc ^ucx";
#if OMPI_MAJOR_VERSION >= 5
constexpr const char* kVersionFlags = "--mca btl self,sm --mca accelerator null";
#else
constexpr const char* kVersionFlags = "--mca btl self,vader --mca plm isolated";
#endif

// The one of our own MPI comes first: another library's would start each rank as a job of its own.
std::string find_mpirun() {
  const std::string built_with(kMpirunOfTheBuild);
  return access(built_with.c_str(), X_OK) == 0 ? built_with : "mpirun";
}

std::vector<std::string> command_for(int ranks, const std::vector<std::string>& arguments) {
  const std::string count = std::to_string(ranks);
  std::vector<std::string> command{find_mpirun(), "-np", count, "--host", "localhost:" + count};
  std::istringstream flags(std::string(kCommonFlags) + ' ' + kVersionFlags);
  for (std::string flag; flags >> flag;) command.push_back(flag);
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

// Not posix_spawn, which cannot ask for a signal when the parent dies.
pid_t start_child(std::vector<std::string> command, const Supervision& supervision, const Descriptor& log) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw Failure("cannot start mpirun: {}", std::strerror(errno));
  if (child > 0) return child;

  prctl(PR_SET_PDEATHSIG, SIGTERM);
  // Ctrl-C goes to the whole group, and mpirun would end the ranks at once.
  if (supervision.pass_on) setpgid(0, 0);
  if (!supervision.with_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(log.get(), STDOUT_FILENO);
  dup2(log.get(), STDERR_FILENO);
  if (getppid() == parent) execvp(argv[0], argv.data());
  _exit(kCannotExecute);
}

void end_child(pid_t child, const std::function<bool()>& child_ended) {
  kill(child, SIGTERM);
  try {
    wait_until(child_ended, Seconds{10}, "mpirun to end the ranks");
  } catch (const Failure&) {
    kill(child, SIGKILL);
  }
}

// Without the rules that it draws around each message.
std::string words_of_mpirun(const Descriptor& log) {
  std::string words;
  std::istringstream lines(read_file(path_of(log), 64 * kMiB));
  for (std::string line; std::getline(lines, line);) {
    if (line.find_first_not_of("- ") != std::string::npos) words += "\n  " + line;
  }
  return words;
}

std::string describe_ending(int status) {
  // mpirun passes on the signal that ended a rank as a shell would.
  const int number = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
  if (number <= 0 || number >= NSIG) return fmt::format("mpirun ended with status {}", WEXITSTATUS(status));
  return fmt::format("{} was ended by signal {} ({}{})", WIFSIGNALED(status) ? "mpirun" : "a rank", number,
                     strsignal(number), number == SIGKILL ? ", as when the host runs out of memory" : "");
}

}  // namespace

std::optional<std::string> run_local_ranks(int ranks, const std::vector<std::string>& arguments,
                                           const Supervision& supervision) {
  const std::vector<std::string> command = command_for(ranks, arguments);
  const Descriptor log = opened(memfd_create("volley-mpirun", MFD_CLOEXEC), "a file for the words of mpirun");
  std::signal(SIGCHLD, SIG_DFL);
  catch_stop_signals();
  const pid_t child = start_child(command, supervision, log);
  int status = 0;
  bool ended = false;
  const auto child_ended = [&] { return ended = ended || waitpid(child, &status, WNOHANG) != 0; };
  const auto signalled = [&] {
    const std::optional<StopSignal> caught = caught_stop_signal();
    if (!caught) return false;
    if (!supervision.pass_on || !supervision.pass_on(caught->number)) return true;
    forget_stop_signal();
    return false;
  };
  // The ranks keep the deadlines.
  wait_until([&] { return signalled() || child_ended() || supervision.cancelled(); },
             Seconds{std::numeric_limits<double>::infinity()}, "");
  // The ranks end first, so that their memory is free by the time that the shell comes back.
  if (!ended) end_child(child, child_ended);
  release_stop_signals();
  if (ended && status == 0) return std::nullopt;
  if (WIFEXITED(status) && WEXITSTATUS(status) == kCannotExecute) {
    return fmt::format("{} ranks need Open MPI, but {} cannot be run{}", ranks, command.front(), words_of_mpirun(log));
  }
  return "the job failed: " + describe_ending(status) + words_of_mpirun(log);
}

}  // namespace volley
