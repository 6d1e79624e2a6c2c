#include "launch/mpirun.h"

#include <fcntl.h>
#include <mpi.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <limits>
#include <sstream>

#include "base/deadline.h"
#include "base/error.h"
#include "launch/built_in.h"
#include "launch/stop_signals.h"

namespace volley {
namespace {

constexpr int kCannotExecute = 127;

// Ranks may outnumber cores and have threads, they talk only through shared memory, and they report their own errors.
constexpr const char* kCommonFlags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca osc ^ucx";
#if OMPI_MAJOR_VERSION >= 5
// Without ":raw", output is held back until a line is whole.
constexpr const char* kVersionFlags =
    "--output :raw --mca btl self,sm --prtemca prte_execute_quiet 1 --mca accelerator null";
#else
constexpr const char* kVersionFlags = "--quiet --mca btl self,vader --mca plm isolated";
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
pid_t start_child(std::vector<std::string> command, bool with_input) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw Failure("cannot start mpirun: {}", std::strerror(errno));
  if (child > 0) return child;

  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (!with_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  if (getppid() == parent) execvp(argv[0], argv.data());
  _exit(kCannotExecute);
}

// Ends the ranks first, so that their memory is free by the time that the shell comes back.
void die_by_signal(pid_t child, const std::function<bool()>& child_ended) {
  kill(child, SIGTERM);
  try {
    wait_until(child_ended, Seconds{10}, "mpirun to end the ranks");
  } catch (const Failure&) {
    kill(child, SIGKILL);
  }
  raise_stop_signal();
}

}  // namespace

int run_local_ranks(int ranks, const std::vector<std::string>& arguments, bool with_input) {
  const std::vector<std::string> command = command_for(ranks, arguments);
  std::signal(SIGCHLD, SIG_DFL);
  catch_stop_signals();
  const pid_t child = start_child(command, with_input);
  int status = 0;
  const auto child_ended = [&] { return waitpid(child, &status, WNOHANG) != 0; };
  // The ranks keep the deadlines.
  wait_until([&] { return stop_signal_caught() || child_ended(); }, Seconds{std::numeric_limits<double>::infinity()},
             "");
  if (stop_signal_caught()) die_by_signal(child, child_ended);
  if (WIFSIGNALED(status)) return 128 + WTERMSIG(status);
  if (WEXITSTATUS(status) == kCannotExecute) {
    throw Failure("{} ranks need Open MPI, but {} cannot be run", ranks, command.front());
  }
  return WEXITSTATUS(status);
}

}  // namespace volley
