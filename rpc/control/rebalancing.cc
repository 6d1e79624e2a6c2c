#include "rpc/control/rebalancing.h"

#include "base/error.h"
#include "rpc/control/v1/rebalancing.grpc.pb.h"

namespace volley {

namespace v1 = control::v1;

class RebalancingServer::Service final : public v1::Rebalancing::Service {
 public:
  Service(Coordinator& coordinator, Reach reach) : coordinator_(coordinator), server_(*this, reach) {
    server_.set_serving(true);
  }

  const ControlServer& server() const { return server_; }

  grpc::Status Report(grpc::ServerContext* call, const v1::CacheReport* report,
                      v1::CacheReportReply* /*reply*/) override {
    if (grpc::Status status = server_.admit(*call); !status.ok()) return status;
    try {
      coordinator_.receive({.rank = report->rank(),
                            .steps = report->steps(),
                            .hits = report->hits(),
                            .misses = report->misses(),
                            .residents = {report->residents().begin(), report->residents().end()},
                            .uses = {report->uses().begin(), report->uses().end()}});
    } catch (const BadInput& error) {
      return {grpc::StatusCode::INVALID_ARGUMENT, error.what()};
    }
    return grpc::Status::OK;
  }

 private:
  Coordinator& coordinator_;
  ControlServer server_;
};

RebalancingServer::RebalancingServer(Coordinator& coordinator, Reach reach)
    : service_(std::make_unique<Service>(coordinator, reach)) {}

RebalancingServer::~RebalancingServer() = default;

const ControlServer& RebalancingServer::server() const { return service_->server(); }

bool deliver_report(const ControlClient& client, const CacheReport& report, Seconds timeout) {
  v1::CacheReport message;
  message.set_rank(report.rank);
  message.set_steps(report.steps);
  message.set_hits(report.hits);
  message.set_misses(report.misses);
  message.mutable_residents()->Assign(report.residents.begin(), report.residents.end());
  message.mutable_uses()->Assign(report.uses.begin(), report.uses.end());
  v1::CacheReportReply reply;
  return v1::Rebalancing::Stub(client.channel()).Report(client.new_call(timeout).get(), message, &reply).ok();
}

}  // namespace volley
