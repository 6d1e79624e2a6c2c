#pragma once

#include <string>
#include <vector>

namespace volley {

// Runs `ranks` copies of this program on this host, with `arguments`, and returns mpirun's exit status, or 128 plus the
// signal that ended it. Rank 0 gets standard input if `with_input`. A signal that ends this process ends the ranks too.
int run_local_ranks(int ranks, const std::vector<std::string>& arguments, bool with_input);

}  // namespace volley
