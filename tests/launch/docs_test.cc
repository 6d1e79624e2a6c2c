#include <gmock/gmock.h>
#include <wordexp.h>

#include <filesystem>
#include <fstream>
#include <regex>

#include "launch/command_line.h"
#include "tests/launch/process.h"

namespace volley {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> pages() {
  std::vector<fs::path> all{"README.md"};
  all.insert(all.end(), fs::directory_iterator("docs"), {});
  return all;
}

Words lines_of(const fs::path& page) {
  Words lines;
  std::ifstream text(page);
  for (std::string line; std::getline(text, line);) {
    if (!lines.empty() && lines.back().ends_with('\\')) {
      lines.back().back() = ' ';
      lines.back() += line;
    } else {
      lines.push_back(line);
    }
  }
  return lines;
}

// Those of the volley command on a line of a code block, if it has one.
std::optional<Words> arguments_in(const std::string& line) {
  static const std::regex command(R"(^(?:\S*/|\$ scripts/|.* build/bin/)?volley ([a-z][^#]*))");
  std::smatch found;
  if (!std::regex_search(line, found, command)) return std::nullopt;
  wordexp_t words{};
  const std::string text = std::regex_replace(found.str(1), std::regex(R"(\$)"), "");
  if (wordexp(text.c_str(), &words, WRDE_NOCMD) != 0) return Words{"not a command: " + line};
  const std::unique_ptr<wordexp_t, void (*)(wordexp_t*)> owner(&words, wordfree);
  return Words(words.we_wordv, words.we_wordv + words.we_wordc);
}

std::string anchor_of(const std::string& heading) {
  std::string anchor;
  for (const unsigned char letter : heading.substr(heading.find(' ') + 1)) {
    if (letter == ' ' || letter == '-') anchor += '-';
    if (letter == '_' || std::isalnum(letter) != 0) anchor += static_cast<char>(std::tolower(letter));
  }
  return anchor;
}

TEST(Docs, EveryCommandHasFlagsThatExist) {
  int commands = 0;
  for (const fs::path& page : pages()) {
    bool in_code = false;
    for (const std::string& line : lines_of(page)) {
      if (line.starts_with("```")) in_code = !in_code;
      const std::optional<Words> arguments = in_code ? arguments_in(line) : std::nullopt;
      if (!arguments) continue;
      ++commands;
      EXPECT_NO_THROW(parse_command_line(*arguments)) << page << ": " << line;
    }
  }
  EXPECT_GT(commands, 20);
}

TEST(Docs, TheReadmesPlanIsWhatThePlannerPrints) {
  const Words lines = lines_of("README.md");
  auto line = std::ranges::find_if(lines, [](const std::string& text) { return text.starts_with("$ "); });
  ASSERT_NE(line, lines.end());
  const Outcome outcome = run_to_end(Words{volley_binary()} + arguments_in(*line).value_or(Words()));
  while (*++line != "```") EXPECT_THAT(outcome.out, testing::HasSubstr(*line + "\n"));
}

TEST(Docs, EveryLinkLeadsSomewhere) {
  const std::regex link(R"(\]\(([\w/.-]*)(?:#([\w-]+))?\))");
  for (const fs::path& page : pages()) {
    for (const std::string& line : lines_of(page)) {
      for (std::sregex_iterator found(line.begin(), line.end(), link), end; found != end; ++found) {
        const fs::path target = found->length(1) == 0 ? page : page.parent_path() / found->str(1);
        const auto is_heading = [&](const std::string& text) {
          return text.starts_with('#') && anchor_of(text) == found->str(2);
        };
        EXPECT_TRUE(found->length(2) == 0 ? fs::exists(target) : std::ranges::any_of(lines_of(target), is_heading))
            << page << ": " << found->str();
      }
    }
  }
}

}  // namespace
}  // namespace volley
