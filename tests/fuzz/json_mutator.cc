#include "tests/fuzz/json_mutator.h"

namespace volley::fuzz {
namespace {

void collect(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (value.is_primitive()) return;
  for (Json& part : value) collect(part, values);
}

template <class Items>
auto& any_of(Items& items, std::mt19937& random) {
  return *std::next(items.begin(), random() % items.size());
}

}  // namespace

JsonMutator::JsonMutator(const Inputs& seeds, MutateBytes mutate_bytes)
    : mutate_bytes_(std::move(mutate_bytes)),
      extremes_(parse_json(R"([null, true, false, "", [], {}, 0, 1, -1, 2, 3, 16, 17, 1000, 65536, 1073741824,
          2147483647, 4294967296, 9223372036854775807, -9223372036854775808, 18446744073709551615, 0.5, -0.0, 1e-300,
          1e19, -1e300])")) {
  for (const std::string& seed : seeds) {
    if (!is_json(seed)) continue;
    Json document = parse_json(seed);
    std::vector<Json*> values;
    collect(document, values);
    for (const Json* value : values) {
      if (!value->is_object()) continue;
      for (const auto& [name, member] : value->get_ref<const Json::object_t&>()) members_.emplace_back(name, member);
    }
  }
}

std::optional<std::string> JsonMutator::mutate(std::string_view input, unsigned seed) const {
  if (members_.empty() || !is_json(input)) return std::nullopt;
  std::mt19937 random(seed);
  Json document = Json::parse(input);
  // Either any value, or the end of a walk from the root, which favours the few members near it.
  std::vector<Json*> values;
  collect(document, values);
  Json* chosen = random() % 2 == 0 ? any_of(values, random) : &document;
  while (chosen->is_structured() && !chosen->empty() && random() % 4 != 0) chosen = &any_of(*chosen, random);
  change(*chosen, random);
  return document.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

void JsonMutator::change(Json& value, std::mt19937& random) const {
  const auto& [name, member] = any_of(members_, random);
  const unsigned way = random() % 8;
  if (way == 0) {
    value = member;
  } else if (way == 1) {
    value = any_of(extremes_, random);
  } else if (value.is_primitive()) {
    change_scalar(value, random);
  } else if (way < 4 && !value.empty()) {
    value.erase(std::next(value.begin(), random() % value.size()));
  } else if (value.is_object()) {
    value[way == 4 ? mutate_bytes_(name) : name] = member;
  } else {
    value.push_back(value.empty() || way == 4 ? member : Json(any_of(value, random)));
  }
}

void JsonMutator::change_scalar(Json& value, std::mt19937& random) const {
  if (value.is_string()) {
    value = mutate_bytes_(value.get<std::string>());
  } else if (value.is_boolean()) {
    value = !value.get<bool>();
  } else if (value.is_number_integer() && random() % 3 != 0) {
    const auto number = value.get<uint64_t>();
    const std::array near{number + 1, number - 1, number * 2, number / 2};
    value = static_cast<int64_t>(any_of(near, random));
  } else {
    value = any_of(extremes_, random);
  }
}

}  // namespace volley::fuzz
