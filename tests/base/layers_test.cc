#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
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

}  // namespace
}  // namespace volley
