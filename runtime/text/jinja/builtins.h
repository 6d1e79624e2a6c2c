#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "runtime/text/jinja/value.h"

// The filters, tests, methods and functions that a template can name.
namespace volley::jinja {

// A filter, a test or a method.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

struct NamedBuiltin {
  std::string_view name;
  Builtin call;
};

// Null for an unknown name.
Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name);

// BadInput for a name that is not supported.
Builtin filter_named(std::string_view name);
Builtin test_named(std::string_view name);
// The filters that work on the items of a list or dict.
std::span<const NamedBuiltin> list_filters();

// `subject`'s method, bound to it.
std::optional<Value> find_method(const Value& subject, std::string_view name);
Value call_method(const Value& subject, std::string_view name, const Arguments& arguments);

// A dict's (key, value) tuples.
Items pairs_of(const Value& dict);
// The arguments of dict() or namespace().
Entries entries_from(const Arguments& arguments);

// dict, range, raise_exception and strftime_now.
Variables global_functions();

}  // namespace volley::jinja
