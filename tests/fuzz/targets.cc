#include "tests/fuzz/targets.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"
#include "base/file.h"

namespace volley::fuzz {

bool Target::accepts(std::string_view input) const {
  try {
    read(input);
    return true;
  } catch (const BadInput&) {
    return false;
  } catch (const DoesNotFit&) {
    return false;
  }
}

std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& some : {checkpoint_targets(), text_targets(), chat_targets(), planner_targets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

Target target_named(std::string_view name) {
  std::string names;
  for (const Target& known : all_targets()) {
    if (known.name == name) return known;
    names.append(" ").append(known.name);
  }
  throw BadInput("there is no fuzz target '{}'; there are:{}", name, names);
}

void expect(bool kept, std::string_view promise) {
  if (!kept) throw Failure("it does not hold that {}", promise);
}

std::string fixture(const std::filesystem::path& file) { return read_file(file, 16 * kMiB); }

std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder, std::string_view ending) {
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && entry.path().string().ends_with(ending)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace volley::fuzz
