#include "tests/launch/server.h"

#include "base/bytes.h"
#include "base/file.h"

namespace volley {
namespace {

constexpr Seconds kPatience{200};

}  // namespace

Serve::Serve() {
  Json config = Json::parse(read_file(model.folder.path() / "config.json", kMiB));
  (config.contains("text_config") ? config["text_config"] : config)["max_position_embeddings"] = kLongContext;
  model.folder.write("config.json", config.dump());
}

Words Serve::users_mpirun(int ranks) {
  return Words{VOLLEY_MPIRUN, "-np", std::to_string(ranks), "--allow-run-as-root", "--oversubscribe"} +
         Words{"--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"};
}

std::string Serve::seeded(int seed, int prompt_tokens, int answer_tokens) {
  std::vector<int> prompt(prompt_tokens);
  for (int index = 0; index < prompt_tokens; ++index) prompt[index] = 10 + (seed + index * index) % 50;
  return Json{{"prompt", prompt},   {"max_tokens", answer_tokens}, {"seed", seed},  {"temperature", 1},
              {"ignore_eos", true}, {"frequency_penalty", 0.01},   {"stream", true}}
      .dump();
}

std::string Serve::text_of(HttpExchange& stream) {
  std::string text;
  for (const Json& event : stream.events()) {
    if (event.contains("error")) throw Failure("a stream ended with {}", event.dump());
    text += event.at("choices").at(0).at("text").get<std::string>();
  }
  return text;
}

void Serve::start(const Words& flags, const Words& launcher) {
  start_as(launcher + model.command("serve", Words{"--port", "0", "--threads", "1"} + flags));
}

void Serve::start_as(const Words& command) {
  constexpr std::string_view kAddress = "http://127.0.0.1:";
  server = std::make_unique<Process>(command);
  const std::string log = server->wait_for_log(std::string(kAddress));
  port = std::stoi(log.substr(log.find(kAddress) + kAddress.size()));
  note_processes();
}

std::string Serve::answer(const std::string& request) const {
  HttpExchange stream(port, kText, request);
  return text_of(stream);
}

void Serve::wait_for_state(const std::string& state) const {
  wait_until([&] { return status()["state"] == state; }, kPatience, state);
}

void Serve::wait_for_restarts(int restarts) {
  wait_until([&] { return status()["restarts"] >= restarts; }, kPatience, "the loss of the job");
  wait_for_state("ready");
  note_processes();
}

std::string Serve::expect_end(int exit_status) {
  const Outcome outcome = server->wait();
  EXPECT_EQ(outcome.status, exit_status) << outcome.err;
  EXPECT_EQ(outcome.out, "");
  wait_until_gone(std::exchange(processes_, {}));
  return outcome.err;
}

void Serve::note_processes() {
  for (const pid_t process : server->descendants()) processes_.push_back(process);
}

}  // namespace volley
