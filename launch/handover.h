#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/descriptors.h"
#include "launch/options.h"
#include "launch/relay.h"

namespace volley {

// The only argument of a rank that Volley itself starts, followed by the path of a Handover's order.
inline constexpr const char* kRankFlag = "--started-by-volley";

struct RankError {
  int exit_status = 1;
  std::string message;
};

// The launcher's end of three files in memory, which its ranks open through /proc. The order keeps the user's words
// away from mpirun, which would interpret them and show them to ps; one brings back errors, so that only the first is
// shown; and in the last a server's rank 0 says that it is ready.
class Handover {
 public:
  // `prepared` adds what the launcher found out and ranks cannot, or should not again.
  Handover(const std::vector<std::string>& arguments, const Options& prepared, const Relay& relay);

  std::string order_path() const;
  std::optional<RankError> first_error() const;
  // False if there is no server that is ready.
  bool signal_server(int signal) const;

 private:
  Descriptor order_;
  Descriptor errors_;
  Descriptor ready_;
};

// A rank's end.
struct Order {
  Options options;
  std::string errors_path;

  void report(const RankError& error) const;
};

// Also turns standard output and standard error to the launcher's relay.
Order accept_order(const std::string& path);

}  // namespace volley
