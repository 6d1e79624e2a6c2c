#include "tests/runtime/engine/job.h"

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

namespace volley {
namespace {

std::array<std::atomic<size_t>, static_cast<size_t>(Channel::kHeartbeat) + 1> sent_bytes;

struct Mailboxes {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::tuple<int, int, Channel>, std::deque<Message>> queues;  // by sender, receiver and channel
  bool failed = false;
};

class ThreadWorld final : public World {
 public:
  ThreadWorld(Mailboxes& mail, int rank, int size) : mail_(mail), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_rank() const override { return rank_; }
  int local_size() const override { return size_; }
  Seconds timeout() const override { return kDefaultTimeout; }

  void send(int to, Channel channel, Message message) override {
    const std::scoped_lock lock(mail_.mutex);
    sent_bytes.at(static_cast<size_t>(channel)) += message.size();
    mail_.queues[{rank_, to, channel}].push_back(std::move(message));
    mail_.arrived.notify_all();
  }
  Message receive(int from, Channel channel) override {
    std::unique_lock lock(mail_.mutex);
    std::deque<Message>& queue = mail_.queues[{from, rank_, channel}];
    mail_.arrived.wait_for(lock, timeout(), [&] { return mail_.failed || !queue.empty(); });
    if (queue.empty()) throw Failure("nothing came from rank {}", from);
    Message message = std::move(queue.front());
    queue.pop_front();
    return message;
  }
  Message receive_when_idle(int from, Channel channel) override { return receive(from, channel); }
  std::vector<Message> all_gather(const Message& message) override {
    for (int peer = 0; peer < size_; ++peer) send(peer, Channel::kGather, message);
    std::vector<Message> messages(size_);
    for (int peer = 0; peer < size_; ++peer) messages[peer] = receive(peer, Channel::kGather);
    return messages;
  }
  [[noreturn]] void abort(int exit_status) override { throw Failure("rank {} aborted with {}", rank_, exit_status); }

 private:
  Mailboxes& mail_;
  int rank_;
  int size_;
};

}  // namespace

RecordedModel::RecordedModel(const std::string& name) {
  const std::filesystem::path folder = std::filesystem::path("tests/data/models") / name;
  weights = open_checkpoint(folder);
  const auto expected = nlohmann::json::parse(std::ifstream(folder / "expected.json"));
  expected.at("tokens").get_to(tokens);
  expected.at("logprobs").get_to(logprobs);
  expected.at("argmax").get_to(argmax);
  if (expected.contains("drafts")) expected.at("drafts").get_to(drafts);
  for (const int32_t token : expected.value("draft_argmax", std::vector<int32_t>())) drafts.push_back({token});
}

size_t take_sent_bytes(Channel channel) { return sent_bytes.at(static_cast<size_t>(channel)).exchange(0); }

double mean_difference(std::span<const float> got, std::span<const float> want) {
  if (got.size() != want.size() || got.empty()) throw Failure("{} values where {} are due", got.size(), want.size());
  double sum = 0;
  for (size_t i = 0; i < got.size(); ++i) sum += std::abs(got[i] - want[i]);
  return sum / static_cast<double>(got.size());
}

void EngineTest::SetUp() {
  if (!on_gpu()) return;
  const GpuSurvey survey = survey_gpus();
  if (survey.gpus.empty()) GTEST_SKIP() << survey.why_none;
}

Plan EngineTest::plan_job(const WeightSource& weights, const Settings& settings) {
  const int ranks = settings.tp.value_or(1) * settings.pp.value_or(1);
  return make_plan(weights.model(), settings, std::vector<RankDevice>(ranks, {"host", GetParam(), 64 * kGiB}));
}

void EngineTest::run_job(const WeightSource& weights, const Settings& settings,
                         const std::function<void(Engine&)>& drive, const CacheOptions& cache) {
  run_plan(weights, plan_job(weights, settings), drive, cache);
}

void EngineTest::run_plan(const WeightSource& weights, const Plan& plan, const std::function<void(Engine&)>& drive,
                          const CacheOptions& cache, const ParkingOptions& parking) {
  const int ranks = static_cast<int>(plan.ranks.size());
  const bool gpu = on_gpu();
  Mailboxes mail;
  const auto run_rank = [&](int rank) {
    try {
      ThreadWorld world(mail, rank, ranks);
      Engine engine(
          world, plan, gpu ? make_cuda_backend(0) : make_cpu_backend(1), weights, 1,
          [](std::string_view, size_t, size_t) {}, cache, AllReduce::kAuto, parking);
      if (rank != 0) return engine.follow();
      drive(engine);
      engine.stop();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << ": " << error.what();
      const std::scoped_lock lock(mail.mutex);
      mail.failed = true;
      mail.arrived.notify_all();
    }
  };
  std::vector<std::jthread> followers;
  for (int rank = 1; rank < ranks; ++rank) followers.emplace_back(run_rank, rank);
  run_rank(0);
}

Scores EngineTest::score_with(const WeightSource& weights, const Settings& settings, std::span<const int32_t> tokens) {
  Scores scores;
  run_job(weights, settings, [&](Engine& engine) {
    scores = score(engine, tokens);
    for (const RankReport& report : engine.reports()) EXPECT_EQ(report.allocated_bytes, report.planned_bytes);
  });
  return scores;
}

INSTANTIATE_TEST_SUITE_P(Devices, EngineTest, testing::Values("cpu", "cuda"),
                         [](const auto& run) { return run.param; });

}  // namespace volley
