#pragma once

#include <gtest/gtest.h>

#include <memory>

#include "tests/launch/tiny_model.h"
#include "tests/support/http_exchange.h"

namespace volley {

// `volley serve` on a tiny model.
class Serve : public testing::Test {
 protected:
  using Json = nlohmann::ordered_json;

  static constexpr const char* kText = "/v1/completions";
  // Room for an answer that outlasts any test.
  static constexpr int kLongContext = 200'000;
  static constexpr const char* kEndless = R"({"prompt": "hi", "max_tokens": -1, "ignore_eos": true, "stream": true})";

  Serve();

  static Words users_mpirun(int ranks);
  // A request for a stream of sampled tokens, which is the same each time.
  static std::string seeded(int seed, int prompt_tokens, int answer_tokens);
  static std::string text_of(HttpExchange& stream);
  static std::string error_of(HttpExchange& stream) { return stream.events().back().at("error").at("message"); }

  void start(const Words& flags, const Words& launcher = {});
  // The whole command, which asks for port 0.
  void start_as(const Words& command);
  std::string answer(const std::string& request) const;
  Json status() const { return HttpExchange(port, "/status").json(); }
  pid_t rank(int number) const { return status()["ranks"][number]["pid"]; }
  void wait_for_state(const std::string& state) const;
  // Until that many jobs have been lost, and another is ready.
  void wait_for_restarts(int restarts);
  // Also that no process of any of its jobs stays. Returns the log.
  std::string expect_end(int exit_status);
  void note_processes();

  TinyModel model{"qwen4_exp"};
  std::unique_ptr<Process> server;
  int port = 0;

 private:
  std::vector<pid_t> processes_;
};

}  // namespace volley
