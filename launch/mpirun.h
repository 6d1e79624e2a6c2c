#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace volley {

struct Supervision {
  bool with_input = false;  // rank 0 gets standard input
  std::function<bool()> cancelled;
  // If it is set and returns true, it has dealt with a stop signal, and the ranks end in their own time.
  std::function<bool(int signal)> pass_on;
};

// Runs `ranks` copies of this program on this host, with `arguments`, until they end or are cancelled. If they fail,
// it returns how, with what mpirun said. A signal that ends this process ends the ranks too.
std::optional<std::string> run_local_ranks(int ranks, const std::vector<std::string>& arguments,
                                           const Supervision& supervision);

}  // namespace volley
