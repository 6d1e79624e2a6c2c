#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <regex>

#include "base/bytes.h"
#include "base/file.h"
#include "tests/launch/manual.h"
#include "tests/launch/seeing_model.h"
#include "tests/launch/server.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

bool has(const Words& arguments, const std::string& flag) { return std::ranges::count(arguments, flag) > 0; }

// Empty if the flag is absent.
std::string value_of(const Words& arguments, const std::string& flag) {
  const auto found = std::ranges::find(arguments, flag);
  return found == arguments.end() ? "" : found[1];
}

void set(Words& arguments, const std::string& flag, const std::string& value) {
  if (!has(arguments, flag)) arguments.insert(arguments.begin() + 1, {flag, ""});
  std::ranges::find(arguments, flag)[1] = value;
}

// Runs the lines of a page in their order, in a folder of their own, on the CPU and a tiny model.
class Examples : public Serve {
 protected:
  // Returns how many it ran.
  int run(const Words& lines) {
    const TemporaryFolder folder;
    folder.write("cluster.toml", "[[host]]\nname = 'localhost'\ngpus = ['t4', 't4']\n");
    Json shape = Json::parse(read_file("tests/data/models/qwen4_exp_mtp/config.json", kMiB));
    shape["text_config"]["moe_intermediate_size"] = 128;  // whole blocks of every format
    folder.write("shape.json", shape.dump());
    int count = 0;
    for (const std::string& line : lines) {
      SCOPED_TRACE(line);
      if (const std::optional<Words> arguments = arguments_in(line); arguments && runs_here(line, *arguments)) {
        run_command(folder.path(), launcher_in(line), made_small(*arguments, folder.path()));
        ++count;
      } else if (line.starts_with("curl ") && server) {
        if (line.find(R"("suffix")") != std::string::npos) continue;  // the tiny model has no fill-in tokens
        const Words words = words_of(line);
        HttpExchange exchange(port, words.at(1).substr(words.at(1).find('/')), shortened(value_of(words, "-d")));
        EXPECT_EQ(exchange.finish(), 200) << exchange.body;
        ++count;
      }
    }
    stop_server();
    return count;
  }

 private:
  // The others need a GPU, other hosts, or minutes.
  bool runs_here(const std::string& line, const Words& arguments) const {
    static const std::regex elsewhere(
        "--profile|--plan |--calibrate |--device cuda|mpirun.*--host.* build/|mpirun (?!-np)");
    return !std::regex_search(line, elsewhere) && (arguments[0] != "status" || server);
  }

  static Words launcher_in(const std::string& line) {
    std::smatch ranks;
    return std::regex_search(line, ranks, std::regex(R"(mpirun -np (\d+))")) ? users_mpirun(std::stoi(ranks[1]))
                                                                             : Words();
  }

  static std::string shortened(const std::string& request) {
    Json body = Json::parse(request);
    body["max_tokens"] = 4;
    return body.dump();
  }

  Words made_small(Words arguments, const fs::path& folder) const {
    const std::string command = arguments[0];
    const bool generates = command == "synth" || has(arguments, "--synthetic");
    const auto in_folder = [&](const char* flag) { return folder / fs::path(value_of(arguments, flag)).filename(); };
    if (has(arguments, "--model") && exists(in_folder("--model"))) {
      set(arguments, "--model", in_folder("--model"));
    } else if (generates) {
      set(arguments, "--model", folder / "shape.json");
    } else if (command != "status" && (command != "plan" || has(arguments, "--model"))) {
      set(arguments, "--model", model.folder.path());
    }
    if (has(arguments, "--image")) {
      const TinyModel seeing("qwen4_exp_mtp");
      add_vision_tower("qwen4_exp_mtp", seeing.folder.path());
      add_image_tokens(seeing);
      fs::copy(seeing.folder.path(), folder / "seeing");
      set(arguments, "--model", folder / "seeing");
      set(arguments, "--image", fs::absolute(kVisionData / "wide.png"));
    }
    if (has(arguments, "--out")) set(arguments, "--out", in_folder("--out"));
    if (value_of(arguments, "--cluster").ends_with(".toml")) set(arguments, "--cluster", folder / "cluster.toml");
    if (has(arguments, "--prefix-ram")) set(arguments, "--prefix-ram", "64MiB");
    if (has(arguments, "--prefix-store")) set(arguments, "--prefix-store", in_folder("--prefix-store"));
    if (has(arguments, "--yarn")) set(arguments, "--context", "4096");
    if (has(arguments, "--ple-rows")) set(arguments, "--ple-rows", "100");
    if (command == "run") set(arguments, "--max-tokens", "4");
    if (command == "score") set(arguments, "--text", model.folder.path() / "text");
    if (command == "bench" && !has(arguments, "--calibrate-host")) {
      set(arguments, "--context", "80");
      set(arguments, "--runs", "1");
    }
    if (command == "serve" || command == "status") {
      set(arguments, "--host", "127.0.0.1");
      set(arguments, "--port", command == "serve" ? "0" : std::to_string(port));
    }
    if (command != "plan" && command != "synth" && command != "status") set(arguments, "--device", "cpu");
    return arguments;
  }

  void run_command(const fs::path& folder, const Words& launcher, const Words& arguments) {
    const Words command =
        Words{"/usr/bin/env", "-C", folder, "HF_HUB_OFFLINE=1"} + launcher + Words{volley_binary()} + arguments;
    if (arguments[0] == "serve") {
      stop_server();
      under_mpirun_ = !launcher.empty();
      return start_as(command);
    }
    const Outcome outcome = run_to_end(command);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_NE(outcome.out, "");
  }

  void stop_server() {
    if (!server) return;
    // A signal to mpirun itself would end the ranks at once.
    kill(under_mpirun_ ? rank(0) : server->id(), SIGTERM);
    expect_end(0);
    server.reset();
  }

  bool under_mpirun_ = false;
};

TEST_F(Examples, ThoseOfTheManualRun) {
  int count = 0;
  for (const fs::path& page : pages()) {
    SCOPED_TRACE(page);
    count += run(code_lines_of(page));
  }
  EXPECT_GE(count, 20);
}

TEST_F(Examples, EveryHelpHasOneThatRuns) {
  const Words commands{"run", "score", "bench", "plan", "synth", "serve", "status"};
  Words lines;
  for (const std::string& command : Words{"--help"} + commands) {
    const std::string help = run_to_end({volley_binary(), command, "--help"}).out;
    std::smatch example;
    ASSERT_TRUE(std::regex_search(help, example, std::regex("Example: .*"))) << help;
    lines.push_back(example.str());
  }
  EXPECT_EQ(run(lines), lines.size());
}

}  // namespace
}  // namespace volley
