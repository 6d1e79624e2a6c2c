#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "tests/support/temporary_folder.h"

namespace volley {

using Words = std::vector<std::string>;

Words operator+(Words left, const Words& right);

// The command that was built beside the test.
std::string volley_binary();

struct Outcome {
  int status = 0;  // as a shell gives it: 128 plus a signal
  std::string out;
  std::string err;
};

// A command in a process group of its own, as a shell starts it, with a pipe as its input.
class Process {
 public:
  // Standard output goes to a file, unless a descriptor is given.
  explicit Process(Words command, std::optional<int> output = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  std::vector<pid_t> descendants() const;
  pid_t rank(int number) const;

  void type(const std::string& text) const;
  void end_input();
  // Returns the log so far.
  std::string wait_for_log(const std::string& text) const;
  Outcome wait();

 private:
  TemporaryFolder folder_;
  int input_ = -1;
  pid_t id_ = 0;
  bool ended_ = false;
};

Outcome run_to_end(const Words& command, const std::string& input = "");

// A Failure if one of them stays.
void wait_until_gone(const std::vector<pid_t>& processes);

}  // namespace volley
