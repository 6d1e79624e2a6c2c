#include "runtime/chat/arguments.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/text.h"
#include "runtime/chat/grammar/schema.h"
#include "runtime/chat/markup.h"

namespace volley {
namespace {

using grammar::Schema;
using grammar::Shape;

bool takes_strings(const Shape* shape) {
  const auto is_string = [](const Json* value) { return value->is_string(); };
  return (shape->kinds & grammar::kString) != 0 && (!shape->values || std::ranges::any_of(*shape->values, is_string));
}

// A template writes a string as it is and anything else as JSON. Without a schema, this undoes that.
bool looks_typed(std::string_view text) { return trimmed(text) == text && !text.starts_with('"') && is_json(text); }

std::string typed_value(const std::string& text, Schema& schema, const grammar::AllOf& schemas) {
  const std::vector<const Shape*> shapes = schema.shapes_of(schemas);
  if (std::ranges::any_of(shapes, takes_strings)) {
    const bool takes_others =
        std::ranges::any_of(shapes, [](const Shape* shape) { return shape->kinds != grammar::kString; });
    return takes_others && looks_typed(text) && schema.admits(schemas, parse_json(text)) ? text : json_string(text);
  }
  const std::string_view bare = trimmed(text);
  // Some templates write these as Python prints them.
  if (bare == "True" || bare == "False") return bare == "True" ? "true" : "false";
  if (bare == "None") return "null";
  return is_json(bare) ? std::string(bare) : json_string(text);
}

template <class Type>
std::string joined(const std::vector<Parameter>& parameters, const Type& type) {
  std::string object = "{";
  for (const Parameter& parameter : parameters) {
    if (object.size() > 1) object += ", ";
    object.append(json_string(parameter.name)).append(": ").append(type(parameter));
  }
  return object + "}";
}

// A schema may offer several objects. The first that fits is taken, or else the first.
std::optional<std::string> typed_by(const Json& document, const std::vector<Parameter>& parameters) {
  grammar::Budget budget;
  Schema schema(document, grammar::Strictness::kLenient, budget);
  const std::vector<const Shape*> shapes = schema.shapes_of(schema.root());
  std::optional<std::string> first;
  for (const Shape* shape : shapes) {
    std::string object = joined(parameters, [&](const Parameter& parameter) {
      if (shapes.size() > 1) budget.spend(parameter.text.size() / 16);
      return typed_value(parameter.text, schema, shape->member(parameter.name));
    });
    if (shapes.size() == 1 || schema.fits(*shape, parse_json(object))) return object;
    if (!first) first = std::move(object);
  }
  return first;
}

}  // namespace

std::string arguments_of(const WrittenCall& call, const Json* parameters) {
  if (call.json_arguments) return *call.json_arguments;
  const auto untyped = [&] {
    return joined(call.parameters, [](const Parameter& parameter) {
      return looks_typed(parameter.text) ? parameter.text : json_string(parameter.text);
    });
  };
  try {
    std::optional<std::string> typed = parameters != nullptr ? typed_by(*parameters, call.parameters) : std::nullopt;
    return typed ? std::move(*typed) : untyped();
  } catch (const BadInput&) {
    return untyped();  // a schema or a value past the limits must not cost the call
  }
}

bool satisfies(const std::string& arguments, const Json& parameters) {
  grammar::Budget budget;
  Schema schema(parameters, grammar::Strictness::kStrict, budget);
  try {
    return schema.admits(schema.root(), parse_json(arguments));
  } catch (const BadInput&) {
    return false;
  }
}

}  // namespace volley
