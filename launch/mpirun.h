#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace volley {

// Runs `ranks` copies of this program on this host, with `arguments`, until they end or `cancelled` holds. If they
// fail, it returns how, with what mpirun said. Rank 0 gets standard input if `with_input`. A signal that ends this
// process ends the ranks too.
std::optional<std::string> run_local_ranks(int ranks, const std::vector<std::string>& arguments, bool with_input,
                                           const std::function<bool()>& cancelled);

}  // namespace volley
