#include "parallel/mpi_world.h"

#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <limits>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "parallel/activity.h"
#include "parallel/watchdog.h"

namespace volley {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kForever{std::numeric_limits<double>::infinity()};
// Starting and finishing MPI take seconds on a busy host, however quick the steps are.
constexpr Seconds kShortestStart{60};
// Silence is counted in a rank's own pulses, so a job that is suspended as a whole can go on.
constexpr int kPulsesInTimeout = 8;

const char* content_of(Channel channel) {
  switch (channel) {
    case Channel::kCommand:
      return "the next step";
    case Channel::kSamples:
      return "sampled tokens";
    case Channel::kReport:
      return "a report";
    case Channel::kStart:
      return "the start of the job";
    case Channel::kGather:
      return "a part of a gather";
    case Channel::kCollective:
      return "a part of a collective";
    case Channel::kStage:
      return "the previous stage's output";
    case Channel::kPulse:
      return "a sign of life";
  }
  return "a message";
}

void check(int status, std::string_view action, int peer) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Failure("MPI cannot {} rank {}: {}", action, peer, text.data());
}

// MPI reads or writes `message` until the request completes.
struct Transfer {
  int peer = 0;
  Message message;
  MPI_Request request = MPI_REQUEST_NULL;

  bool test(std::string_view action) {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), action, peer);
    return done != 0;
  }
};

// What a rank's pulses have told.
struct Pulses {
  int missed = 0;         // since its last
  uint64_t progress = 0;  // of its Activity
  bool advanced = false;  // since a wait last looked
};

class MpiWorld final : public World {
 public:
  explicit MpiWorld(Seconds timeout) : timeout_(timeout) {
    start_mpi();
    pulses_.resize(size_);
    courier_ = std::jthread([this](const std::stop_token& stop) { deliver(stop); });
  }

  ~MpiWorld() override {
    // MPI_Finalize waits for every rank. On an error they may never come, and the launcher ends them when we exit.
    if (std::uncaught_exceptions() > 0) return;
    const Watchdog watchdog(std::max(timeout_, kShortestStart), fmt::format("the peers of rank {} to finish", rank_));
    std::unique_lock lock(mutex_);
    finishing_ = true;
    changed_.wait(lock, [this] { return sending_.empty() || send_error_; });
    lock.unlock();
    courier_ = {};
    MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_rank() const override { return local_rank_; }
  int local_size() const override { return local_size_; }
  Seconds timeout() const override { return timeout_; }

  void send(int to, Channel channel, Message message) override {
    check_peer(to);
    if (message.size() > INT_MAX) throw Failure("a message of {} bytes to rank {} is over 2 GiB", message.size(), to);
    const std::scoped_lock lock(mutex_);
    if (send_error_) std::rethrow_exception(send_error_);
    start_sending(to, channel, std::move(message));
  }

  Message receive(int from, Channel channel) override { return receive_within(timeout_, from, channel); }
  Message receive_when_idle(int from, Channel channel) override { return receive_within(kForever, from, channel); }

  // By single messages, so that a deadline can tell who is missing.
  std::vector<Message> all_gather(const Message& message) override {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) send(peer, Channel::kGather, message);
    }
    std::vector<Message> messages(size_);
    for (int peer = 0; peer < size_; ++peer) messages[peer] = peer == rank_ ? message : receive(peer, Channel::kGather);
    return messages;
  }

  [[noreturn]] void abort(int exit_status) override {
    const std::scoped_lock lock(mutex_);
    MPI_Abort(MPI_COMM_WORLD, exit_status);
    std::_Exit(exit_status);
  }

 private:
  // Until the end of this, MPI's own handler reports errors and ends the job.
  void start_mpi() {
    const Watchdog watchdog(std::max(timeout_, kShortestStart), "MPI to start all ranks");
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
    if (threading < MPI_THREAD_SERIALIZED) throw Failure("this MPI library lacks MPI_THREAD_SERIALIZED");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &local_rank_);
    MPI_Comm_size(host, &local_size_);
    MPI_Comm_free(&host);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  }

  void check_peer(int peer) const {
    if (peer < 0 || peer >= size_) throw Failure("there is no rank {} in a job of {} ranks", peer, size_);
  }

  void start_sending(int to, Channel channel, Message message) {
    Transfer& transfer = sending_.emplace_back(Transfer{to, std::move(message)});
    check(MPI_Isend(transfer.message.data(), static_cast<int>(transfer.message.size()), MPI_BYTE, to,
                    static_cast<int>(channel), MPI_COMM_WORLD, &transfer.request),
          "send to", to);
    if (transfer.test("send to")) {
      sending_.pop_back();
    } else {
      changed_.notify_all();
    }
  }

  bool take_pulse(int from) {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    check(MPI_Improbe(from, static_cast<int>(Channel::kPulse), MPI_COMM_WORLD, &found, &handle, MPI_STATUS_IGNORE),
          "reach", from);
    if (found == 0) return false;
    uint64_t progress = 0;
    check(MPI_Mrecv(&progress, sizeof progress, MPI_BYTE, &handle, MPI_STATUS_IGNORE), "receive from", from);
    Pulses& pulses = pulses_[from];
    if (std::exchange(pulses.progress, progress) != progress) pulses.advanced = true;
    return true;
  }

  void exchange_pulses() {
    const uint64_t progress = current_activity().progress;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      start_sending(peer, Channel::kPulse, to_message(std::span(&progress, 1)));
      ++pulses_[peer].missed;
      while (take_pulse(peer)) pulses_[peer].missed = 0;
    }
  }

  // A large send advances only while its sender calls MPI, and the main thread may be computing or waiting for a GPU
  // that in turn waits for the receiver.
  void deliver(const std::stop_token& stop) {
    constexpr Seconds kPause{100e-6};
    std::unique_lock lock(mutex_);
    const Seconds interval = timeout_ / kPulsesInTimeout;
    auto next_pulse = Clock::now() + interval;
    while (!stop.stop_requested() && !send_error_) {
      changed_.wait_until(lock, stop, next_pulse, [this] { return !sending_.empty(); });
      try {
        if (Clock::now() >= next_pulse) {
          next_pulse = Clock::now() + interval;
          if (!finishing_) exchange_pulses();
        }
        sending_.remove_if([](Transfer& transfer) { return transfer.test("send to"); });
      } catch (const Failure&) {
        send_error_ = std::current_exception();
      }
      changed_.notify_all();
      lock.unlock();
      std::this_thread::sleep_for(kPause);
      lock.lock();
    }
  }

  void poll(const std::function<bool()>& done, Seconds timeout, std::string_view what) {
    const auto locked = [&] {
      const std::scoped_lock lock(mutex_);
      if (send_error_) std::rethrow_exception(send_error_);
      note_poll();
      return done();
    };
    wait_until(locked, timeout, what);
  }

  // Starts to receive the next message, if it has been announced.
  bool accept(int from, Channel channel) {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status{};
    check(MPI_Improbe(from, static_cast<int>(channel), MPI_COMM_WORLD, &found, &handle, &status), "reach", from);
    if (found == 0) return false;
    int bytes = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &bytes), "receive from", from);
    Transfer& transfer = receiving_.emplace_back(Transfer{from, Message(bytes)});
    check(MPI_Imrecv(transfer.message.data(), bytes, MPI_BYTE, &handle, &transfer.request), "receive from", from);
    return true;
  }

  Message receive_within(Seconds timeout, int from, Channel channel) {
    check_peer(from);
    const std::string what = fmt::format("{} from rank {}", content_of(channel), from);
    std::optional<Awaiting> awaiting;
    if (timeout != kForever) awaiting.emplace(content_of(channel), from);
    bool announced = false;
    const auto announced_or_advanced = [&] {
      announced = accept(from, channel);
      if (announced || std::exchange(pulses_[from].advanced, false)) return true;
      if (timeout != kForever || pulses_[from].missed <= kPulsesInTimeout) return false;
      throw Failure("gave up waiting for {}, which has shown no sign of life for {:g} s", what, timeout_.count());
    };
    // One rank may take far longer than another to download or load, so each advance renews the deadline.
    while (!announced) poll(announced_or_advanced, timeout, what);
    poll([&] { return receiving_.back().test("receive from"); }, timeout_, what);
    Message message = std::move(receiving_.back().message);
    receiving_.pop_back();
    return message;
  }

  Seconds timeout_;
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  int local_size_ = 1;
  std::list<Transfer> receiving_;  // the current one, after any whose deadline passed

  std::mutex mutex_;  // around every call of MPI, and the rest
  std::condition_variable_any changed_;
  std::list<Transfer> sending_;
  std::vector<Pulses> pulses_;  // of each rank
  bool finishing_ = false;
  std::exception_ptr send_error_;
  std::jthread courier_;
};

}  // namespace

std::unique_ptr<World> join_mpi_world(Seconds timeout) { return std::make_unique<MpiWorld>(timeout); }

}  // namespace volley
