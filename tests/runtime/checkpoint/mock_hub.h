#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace volley {

// The hub's protocol for one repository, on the loopback interface. As on the real one, weights are redirects to a
// store on another host.
class MockHub {
 public:
  using Files = std::map<std::string, std::string>;
  static constexpr const char* kRepository = "owner/model";

  struct Faults {
    int status = 0;  // for every request to the hub, with the next as its X-Error-Code
    std::string error_code;
    int busy_replies = 0;  // from the store, before it works
    size_t cut_after = 0;  // the store closes each connection after this many bytes
    bool ignores_ranges = false;
    bool corrupts = false;
    std::string tag;     // in place of every file's
    std::string commit;  // in place of the listing's
  };

  struct Request {
    bool to_store = false;
    std::string authorization;
    std::string range;
  };

  MockHub();
  ~MockHub();

  std::string endpoint() const;
  // Makes a commit, which `revision` then names.
  std::string publish(const std::string& revision, Files files);
  void set_faults(Faults faults);
  // Both since the last call.
  std::vector<Request> take_requests();
  size_t take_stored_bytes_sent();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string sha256(const std::string& bytes);

}  // namespace volley
