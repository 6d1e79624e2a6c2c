#include <filesystem>

#include "base/error.h"
#include "launch/command.h"
#include "launch/input.h"
#include "launch/reports.h"
#include "runtime/engine/generate.h"
#include "runtime/text/tokenizer.h"

namespace volley {
namespace {

std::vector<int32_t> tokens_of_text(const Options& options) {
  const auto tokenizer = read_tokenizer(std::filesystem::path(options.model) / "tokenizer.json");
  try {
    return tokenizer->encode_document(clean_text(options.score.text.value_or("")));
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", options.score.file, error.what());
  }
}

class ScoreCommand final : public Command {
 public:
  ScoreCommand(const Options& options, const ModelSpec& model) : json_(options.json), tokens_(tokens_of_text(options)) {
    if (tokens_.size() < 2)
      throw BadInput("scoring needs at least 2 tokens, but {} has {}", options.score.file, tokens_.size());
    check_length(options.score.file, tokens_.size(), options.settings.context, model);
  }

  std::optional<int> context() const override { return static_cast<int>(tokens_.size()); }

  void drive(Engine& engine, const Output& output) override {
    const Scores scores = score(engine, tokens_);
    output.write(json_ ? score_json(tokens_, scores) : score_table(tokens_, scores));
  }

 private:
  bool json_;
  std::vector<int32_t> tokens_;
};

}  // namespace

std::unique_ptr<Command> make_score_command(const Options& options, const ModelSpec& model) {
  return std::make_unique<ScoreCommand>(options, model);
}

}  // namespace volley
