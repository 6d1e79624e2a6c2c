#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace volley::fuzz {

using Inputs = std::vector<std::string>;

// One parser, with the code that relies on its result. Fixtures are named relative to the source root.
struct Target {
  std::string_view name;
  void (*read)(std::string_view input);
  Inputs (*seeds)();

  // False for BadInput and DoesNotFit. Any other exception is a finding.
  bool accepts(std::string_view input) const;
};

std::vector<Target> checkpoint_targets();
std::vector<Target> text_targets();
std::vector<Target> chat_targets();
std::vector<Target> planner_targets();
std::vector<Target> all_targets();
// BadInput lists the names.
Target target_named(std::string_view name);

// Throws Failure, which is a finding, unless the promise is kept.
void expect(bool kept, std::string_view promise);

std::string fixture(const std::filesystem::path& file);
// Those in `folder` and below it whose names end so, in order.
std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder, std::string_view ending = "");

}  // namespace volley::fuzz
