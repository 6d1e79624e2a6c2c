// What libFuzzer calls. It owns the command line, so scripts/fuzz names the target and its corpus in the environment.
#include <fmt/format.h>

#include <cstdlib>
#include <fstream>

#include "base/error.h"
#include "tests/fuzz/json_mutator.h"
#include "tests/fuzz/targets.h"

namespace {

using volley::fuzz::Inputs;
using volley::fuzz::JsonMutator;
using volley::fuzz::Target;

Target target;
const JsonMutator* json_mutator = nullptr;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) try {
  target = volley::fuzz::target_named(variable("VOLLEY_FUZZ_TARGET"));
  const Inputs seeds = target.seeds();
  const std::filesystem::path corpus = variable("VOLLEY_FUZZ_CORPUS");
  std::filesystem::create_directories(corpus);
  for (size_t index = 0; index < seeds.size(); ++index) {
    std::ofstream(corpus / fmt::format("seed-{}", index), std::ios::binary) << seeds[index];
  }
  static const JsonMutator mutator(seeds, [](std::string text) {
    const size_t size = text.size();
    text.resize(size + 32);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    return text;
  });
  json_mutator = &mutator;
  return 0;
} catch (const volley::Error& error) {
  fmt::println(stderr, "volley: {}", error.what());
  std::exit(error.exit_status());
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::optional<std::string> changed = seed % 8 == 0 ? std::nullopt : json_mutator->mutate(input, seed);
  if (!changed || changed->size() > most) return LLVMFuzzerMutate(data, size, most);
  std::ranges::copy(*changed, data);
  return changed->size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target.accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
