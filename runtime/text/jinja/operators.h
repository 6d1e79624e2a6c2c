#pragma once

#include <string_view>

#include "runtime/text/jinja/value.h"

// Python's operators, and its ways into containers.
namespace volley::jinja {

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
// `symbol` is ==, !=, <, <=, >, >=, in or not in.
bool compare(std::string_view symbol, const Value& left, const Value& right);
// `symbol` is +, -, *, /, //, %, ** or ~.
Value calculate(std::string_view symbol, const Value& left, const Value& right);

// What a for loop visits: items, keys or characters.
Items iterate(const Value& value);
size_t length(const Value& value);

const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, Value key, Value value);

// value.name prefers a method to an item, and value[key] an item to a method.
Value get_attribute(const Value& value, const Value& name);
Value get_item(const Value& value, const Value& key);
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace volley::jinja
