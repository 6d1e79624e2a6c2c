#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <string>
#include <vector>

namespace volley {
namespace {

// Each may include only itself and those before it.
const std::vector<std::string> kFolders{"base/",
                                        "kernels/",
                                        "planner/",
                                        "parallel/",
                                        "runtime/text/",
                                        "runtime/checkpoint/",
                                        "runtime/experts/",
                                        "runtime/model/",
                                        "runtime/engine/",
                                        "runtime/chat/",
                                        "rpc/",
                                        "launch/"};

TEST(Folders, IncludeOnlyThoseBeforeThem) {
  const std::string prefix = "#include \"";
  int includes = 0;
  for (auto folder = kFolders.begin(); folder != kFolders.end(); ++folder) {
    for (const std::filesystem::path& file : std::filesystem::recursive_directory_iterator(*folder)) {
      std::ifstream text(file);
      for (std::string line; std::getline(text, line);) {
        if (!line.starts_with(prefix)) continue;
        ++includes;
        const auto names = [&](const std::string& allowed) { return line.starts_with(prefix + allowed); };
        EXPECT_TRUE(std::any_of(kFolders.begin(), folder + 1, names)) << file << ": " << line;
      }
    }
  }
  EXPECT_GT(includes, 100);
}

// The types that a source defines outside anonymous namespaces, with their namespaces.
std::vector<std::string> linked_types(const std::filesystem::path& file) {
  static const std::regex kNamespace(R"(namespace ?([\w:]*) \{)");
  static const std::regex kType(R"((?:struct|class|union|enum|enum class) (?:\S+ )??([\w:]+)(?: final)? [:{].*)");
  std::vector<std::string> types;
  std::vector<std::string> scopes{""};
  std::ifstream text(file);
  for (std::string line; std::getline(text, line);) {
    std::smatch match;
    if (std::regex_match(line, match, kNamespace)) {
      scopes.push_back(scopes.back() + (match.length(1) == 0 ? "?" : match.str(1)) + "::");
    } else if (line.starts_with("}  // namespace") && scopes.size() > 1) {
      scopes.pop_back();
    } else if (std::regex_match(line, match, kType) && scopes.back().find('?') == std::string::npos) {
      types.push_back(scopes.back() + match.str(1));
    }
  }
  return types;
}

// The linker silently gives two types of one name the same inline functions, such as those of their vectors.
TEST(Folders, DefineNoTypeTwice) {
  const std::regex source(R"(\.(h|cc|cuh|cu))");
  std::vector<std::string> folders = kFolders;
  folders.emplace_back("tests/");
  std::map<std::string, std::filesystem::path> homes;
  for (const std::string& folder : folders) {
    for (const std::filesystem::path& file : std::filesystem::recursive_directory_iterator(folder)) {
      if (!std::regex_match(file.extension().string(), source)) continue;
      for (const std::string& type : linked_types(file)) {
        const auto [home, is_new] = homes.emplace(type, file);
        EXPECT_TRUE(is_new) << type << " is in " << home->second << " and " << file;
      }
    }
  }
  EXPECT_GT(homes.size(), 100U);
}

}  // namespace
}  // namespace volley
