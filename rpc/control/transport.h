#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/world.h"

namespace grpc {
class Channel;
class ClientContext;
class ServerContext;
class Service;
class Status;
}  // namespace grpc

// How the services of a job are served and called, and kept to that job.
namespace volley {

// All that a caller needs. It holds the secret, so it never goes on a command line or into a log.
struct ControlAddress {
  std::string host;
  std::string network_addresses;  // "10.0.0.1:4000,10.1.0.1:4000"; empty if it serves only its own host
  int port = 0;
  std::string secret;

  std::string text() const;
  // A Failure if it is not such a text.
  static ControlAddress parse(const std::string& text);
};

enum class Reach : uint8_t { kThisHost, kNetwork };

// What a server needs for all ranks to reach it.
Reach reach_for(const World& world);

// One service, and beside it the standard health service, which needs no secret.
class ControlServer {
 public:
  // Port 0 takes any free one; BadInput if another cannot be had. `service` must outlive it, and calls may come as soon
  // as the address is known.
  ControlServer(grpc::Service& service, Reach reach, int port = 0);
  // Cancels the open calls, and waits for their handlers.
  ~ControlServer();

  ControlAddress address() const;
  // Every handler starts with this: OK for a caller that has the secret.
  grpc::Status admit(const grpc::ServerContext& call) const;
  // Shuts out those who have the address so far.
  void renew_secret();
  // What the health service says; at first, that it does not serve.
  void set_serving(bool serving);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class ControlClient {
 public:
  explicit ControlClient(const ControlAddress& address);

  // For a service's stub.
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  // For one call, with the secret. Whoever gives no timeout must cancel the call when the peer is lost.
  std::unique_ptr<grpc::ClientContext> new_call(std::optional<Seconds> timeout) const;

 private:
  std::string secret_;
  std::shared_ptr<grpc::Channel> channel_;
};

// On all ranks together: the address of rank 0's server. The other ranks pass null.
ControlAddress share_address(World& world, const ControlServer* server);

}  // namespace volley
