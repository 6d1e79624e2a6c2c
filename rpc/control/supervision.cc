#include "rpc/control/supervision.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <fstream>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/host_name.h"
#include "parallel/watchdog.h"
#include "rpc/control/v1/supervision.grpc.pb.h"

namespace volley {
namespace {

namespace v1 = control::v1;
using Clock = std::chrono::steady_clock;

constexpr Seconds kBeatInterval{0.2};

v1::Beat to_proto(const Beat& beat) {
  v1::Beat sent;
  sent.set_rank(beat.rank);
  sent.set_host(beat.process.host);
  sent.set_pid(beat.process.pid);
  sent.set_state(static_cast<v1::State>(beat.state));
  sent.set_step(beat.activity.step);
  sent.set_operation(beat.activity.operation);
  sent.set_progress(beat.activity.progress);
  sent.set_busy(beat.activity.busy);
  sent.set_awaited_rank(beat.activity.awaited_rank);
  sent.set_expected_seconds(beat.expected.count());
  sent.set_arena_bytes(beat.arena_bytes);
  sent.set_resident_bytes(beat.resident_bytes);
  sent.set_error(beat.error.message);
  sent.set_exit_status(beat.error.exit_status);
  sent.set_generation_address(beat.generation_address);
  sent.set_leaving(beat.leaving);
  return sent;
}

Beat from_proto(const v1::Beat& sent) {
  return {.rank = sent.rank(),
          .process = {sent.host(), sent.pid()},
          .state = static_cast<JobState>(sent.state()),
          .activity = {sent.step(), sent.progress(), sent.busy(), sent.awaited_rank(), sent.operation()},
          .expected = Seconds{sent.expected_seconds()},
          .arena_bytes = sent.arena_bytes(),
          .resident_bytes = sent.resident_bytes(),
          .error = {sent.exit_status(), sent.error()},
          .generation_address = sent.generation_address(),
          .leaving = sent.leaving()};
}

void add_own_figures(Beat& beat) {
  beat.activity = current_activity();
  // A step that reads experts or a mapped table from a slow disk is advancing.
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  beat.activity.progress += usage.ru_majflt + usage.ru_inblock;
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  beat.resident_bytes = pages * sysconf(_SC_PAGESIZE);
}

}  // namespace

class Watcher::Service final : public v1::Supervision::Service {
 public:
  struct Job {
    RankTable ranks;
    std::string order;
    std::map<grpc::ServerContext*, RankProcess> calls;
    std::optional<int> exit_status;
  };

  Service(Reach reach, int port) : server(*this, reach, port) {}

  grpc::Status GetOrder(grpc::ServerContext* call, const v1::OrderRequest* /*request*/, v1::Order* order) override {
    const std::scoped_lock lock(mutex);
    if (!job) return no_job();
    if (grpc::Status status = server.admit(*call); !status.ok()) return status;
    order->set_packed(job->order);
    return grpc::Status::OK;
  }

  grpc::Status Watch(grpc::ServerContext* call, grpc::ServerReaderWriter<v1::BeatReply, v1::Beat>* stream) override {
    std::unique_lock lock(mutex);
    if (!job) return no_job();
    if (grpc::Status status = server.admit(*call); !status.ok()) return status;
    const std::shared_ptr<Job> own = job;
    RankProcess& process = own->calls[call];
    std::optional<int> rank;
    lock.unlock();
    for (v1::Beat beat; stream->Read(&beat) && is_valid(beat, *own);) {
      rank = beat.rank();
      v1::BeatReply reply;
      lock.lock();
      process = {beat.host(), beat.pid()};
      own->ranks.hear(from_proto(beat));
      reply.set_draining(draining);
      if (own->exit_status) reply.set_exit_status(*own->exit_status);
      lock.unlock();
      if (!stream->Write(reply) || reply.has_exit_status() || beat.leaving()) break;
    }
    lock.lock();
    if (rank && !own->exit_status) own->ranks.lose(*rank);
    own->calls.erase(call);
    closed.notify_all();
    return grpc::Status::OK;
  }

  mutable std::mutex mutex;
  std::condition_variable closed;
  std::shared_ptr<Job> job;
  bool draining = false;
  Clock::time_point looked;
  ControlServer server;

 private:
  static grpc::Status no_job() { return {grpc::StatusCode::UNAVAILABLE, "there is no job"}; }
  static bool is_valid(const v1::Beat& beat, const Job& own) {
    return beat.rank() >= 0 && beat.rank() < own.ranks.size() && v1::State_IsValid(beat.state());
  }
};

Watcher::Watcher(Reach reach, int port) : service_(std::make_unique<Service>(reach, port)) {}

Watcher::~Watcher() = default;

ControlAddress Watcher::begin_job(RankTable ranks, std::string order) {
  const std::scoped_lock lock(service_->mutex);
  service_->server.renew_secret();
  service_->job = std::make_shared<Service::Job>(Service::Job{std::move(ranks), std::move(order)});
  service_->looked = Clock::now();
  return service_->server.address();
}

std::optional<Fault> Watcher::look() {
  const std::scoped_lock lock(service_->mutex);
  const Clock::time_point now = Clock::now();
  service_->job->ranks.pass(std::min<Seconds>(now - std::exchange(service_->looked, now), kBeatInterval));
  return service_->job->ranks.fault();
}

std::vector<Beat> Watcher::beats() const {
  const std::scoped_lock lock(service_->mutex);
  return service_->job ? service_->job->ranks.beats() : std::vector<Beat>();
}

bool Watcher::all_left() const {
  const std::scoped_lock lock(service_->mutex);
  return service_->job->ranks.all_left() && service_->job->calls.empty();
}

std::vector<RankProcess> Watcher::connected() const {
  const std::scoped_lock lock(service_->mutex);
  std::vector<RankProcess> processes;
  for (const auto& [call, process] : service_->job->calls) {
    if (process.pid > 0) processes.push_back(process);
  }
  return processes;
}

void Watcher::set_state(JobState state) {
  const std::scoped_lock lock(service_->mutex);
  service_->draining = state == JobState::kDraining;
  service_->server.set_serving(state == JobState::kReady);
}

void Watcher::dismiss(int exit_status) {
  std::unique_lock lock(service_->mutex);
  Service::Job& job = *service_->job;
  job.exit_status = exit_status;
  service_->closed.wait_for(lock, Seconds{1}, [&] { return job.calls.empty(); });
  for (const auto& [call, process] : job.calls) call->TryCancel();
}

std::string fetch_order(const ControlAddress& watcher) {
  const ControlClient client(watcher);
  v1::Order order;
  const grpc::Status status =
      v1::Supervision::Stub(client.channel()).GetOrder(client.new_call(RankTable::kStartTime).get(), {}, &order);
  if (status.ok()) return order.packed();
  throw Failure("a rank on {} cannot reach its front on {}, port {}: {}", host_name(), watcher.host, watcher.port,
                status.error_message());
}

class Heartbeat::Sender {
 public:
  Sender(const ControlAddress& watcher, Settings settings)
      : settings_(std::move(settings)),
        watcher_host_(watcher.host),
        client_(watcher),
        call_(client_.new_call(std::nullopt)),
        beat_{.rank = settings_.rank, .process = {host_name(), getpid()}},
        timer_([this](const std::stop_token& stop) { time_replies(stop); }),
        thread_([this] { send(); }) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return heard_; });
  }

  void update(const std::function<void(Beat&)>& change) {
    const std::scoped_lock lock(mutex_);
    change(beat_);
    has_news_ = true;
    changed_.notify_all();
  }

 private:
  void send() {
    v1::Supervision::Stub stub(client_.channel());
    const auto stream = stub.Watch(call_.get());
    v1::BeatReply reply;
    for (bool leaving = false; !leaving && !reply.has_exit_status();) {
      const Beat beat = next_beat(reply.draining());
      leaving = beat.leaving;
      if (!stream->Write(to_proto(beat)) || !stream->Read(&reply)) {
        settings_.end({1, describe_loss(stream->Finish())});
        return note_heard();
      }
      unanswered_ = 0;
      if (reply.has_exit_status()) settings_.end({reply.exit_status(), {}});
      note_heard();
    }
    stream->Finish();
  }

  Beat next_beat(bool draining) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kBeatInterval, [this] { return has_news_; });
    has_news_ = false;
    if (draining && beat_.state == JobState::kReady) beat_.state = JobState::kDraining;
    Beat beat = beat_;
    lock.unlock();
    add_own_figures(beat);
    return beat;
  }

  void note_heard() {
    const std::scoped_lock lock(mutex_);
    heard_ = true;
    changed_.notify_all();
  }

  std::string describe_loss(const grpc::Status& status) const {
    if (silent_) {
      return fmt::format("{} gave no reply for {:.0f} s: a process is frozen, or its host or link is down",
                         watcher_host_, settings_.patience.value_or(Seconds{}).count());
    }
    return fmt::format("{} is gone ({})", watcher_host_, status.error_message());
  }

  // Counted in its own sleeps, for the same reason as in Watcher::look.
  void time_replies(const std::stop_token& stop) {
    while (settings_.patience && sleep_unless_stopped(stop, kBeatInterval)) {
      if (++unanswered_ * kBeatInterval <= *settings_.patience) continue;
      silent_ = true;
      return call_->TryCancel();
    }
  }

  Settings settings_;
  std::string watcher_host_;
  ControlClient client_;
  std::unique_ptr<grpc::ClientContext> call_;
  std::atomic<int> unanswered_ = 0;
  std::atomic<bool> silent_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Beat beat_;
  bool has_news_ = true;
  bool heard_ = false;
  std::jthread timer_;
  std::jthread thread_;
};

Heartbeat::Heartbeat(const ControlAddress& watcher, Settings settings)
    : sender_(std::make_unique<Sender>(watcher, std::move(settings))) {}

Heartbeat::~Heartbeat() {
  update([](Beat& beat) { beat.leaving = true; });
}

void Heartbeat::update(const std::function<void(Beat&)>& change) { sender_->update(change); }

}  // namespace volley
