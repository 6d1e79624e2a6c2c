#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>

#include "runtime/chat/json.h"
#include "tests/fuzz/targets.h"

namespace volley::fuzz {

// Changes one value of a JSON document. Nearly every change of bytes would only break its syntax.
class JsonMutator {
 public:
  using MutateBytes = std::function<std::string(std::string)>;

  // New members come from the seeds.
  JsonMutator(const Inputs& seeds, MutateBytes mutate_bytes);

  // Nothing if the input is not JSON.
  std::optional<std::string> mutate(std::string_view input, unsigned seed) const;

 private:
  void change(Json& value, std::mt19937& random) const;
  void change_scalar(Json& value, std::mt19937& random) const;

  MutateBytes mutate_bytes_;
  std::vector<std::pair<std::string, Json>> members_;
  Json extremes_;
};

}  // namespace volley::fuzz
