#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/limits.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/jinja/print.h"

namespace volley::jinja {
namespace {

// `path` is None for the item itself, an index, or names and indices joined by dots.
Value follow(Value item, const Value& path) {
  if (path.is(Kind::kNone)) return item;
  if (!path.is_string()) return get_item(item, path);
  const Value parts = call_method(path, "split", {{Value::string(".")}});
  for (const Value& part : parts.as_items()) {
    const std::string_view name = part.as_bytes();
    int64_t index = 0;
    const auto [end, error] = std::from_chars(name.begin(), name.end(), index);
    item = get_item(item, error == std::errc() && end == name.end() ? Value::integer(index) : part);
  }
  return item;
}

// Each item, after the key that it is compared by.
Entries keyed(const Items& items, const Value& path, const Value& case_sensitive) {
  Entries entries;
  for (const Value& item : items) {
    Value key = follow(item, path);
    if (key.is_string() && !case_sensitive.truthy())
      key = Value::string(change_case(key.as_text(), LetterCase::kLower));
    entries.emplace_back(std::move(key), item);
  }
  return entries;
}

Value sorted(Entries entries, bool reverse) {
  std::ranges::stable_sort(entries, [&](const auto& left, const auto& right) {
    return reverse ? less(right.first, left.first) : less(left.first, right.first);
  });
  Items items;
  for (auto& entry : entries) items.push_back(std::move(entry.second));
  return Value::list(std::move(items));
}

Value sort(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"reverse", "case_sensitive", "attribute"});
  return sorted(keyed(iterate(subject), given[2], given[1]), given[0].truthy());
}

Value dictsort(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"case_sensitive", "by", "reverse"});
  const std::string by = given[1].is(Kind::kNone) ? "key" : given[1].as_bytes();
  if (by != "key" && by != "value") throw BadInput("dictsort sorts by 'key' or 'value', found '{}'", by);
  return sorted(keyed(pairs_of(subject), Value::integer(by == "key" ? 0 : 1), given[0]), given[2].truthy());
}

Value unique(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"case_sensitive", "attribute"});
  Entries seen;
  Items items;
  for (const auto& entry : keyed(iterate(subject), given[1], given[0])) {
    if (find_entry(seen, entry.first) != nullptr) continue;
    seen.push_back(entry);
    items.push_back(entry.second);
  }
  return Value::list(std::move(items), Kind::kGenerator);
}

template <bool kLargest>
Value extreme(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"case_sensitive", "attribute"});
  const Entries entries = keyed(iterate(subject), given[1], given[0]);
  if (entries.empty()) return Value::undefined("the list is empty");
  constexpr auto kKey = &Entries::value_type::first;
  return (kLargest ? std::ranges::max_element(entries, less, kKey) : std::ranges::min_element(entries, less, kKey))
      ->second;
}

template <int kIndex>
Value item_at(const Value& subject, const Arguments&) {
  const bool indexable = subject.is_string() || subject.has_items();
  return get_item(indexable ? subject : Value::list(iterate(subject)), Value::integer(kIndex));
}

Value count(const Value& subject, const Arguments&) { return Value::integer(length(subject)); }

Value items(const Value& subject, const Arguments&) {
  return Value::list(subject.is(Kind::kUndefined) ? Items() : pairs_of(subject), Kind::kGenerator);
}

Value join(const Value& subject, const Arguments& arguments) {
  const auto given = arguments.match({"d", "attribute"});
  const Text separator = to_text(given[0].value_or(Value::string("")));
  const Items parts = iterate(subject);
  Text result;
  for (const Value& part : parts) {
    if (&part != parts.data()) result.append(separator);
    print(follow(part, given[1].value_or(Value())), result);
  }
  return Value::string(std::move(result));
}

Value reverse(const Value& subject, const Arguments&) {
  const Value sequence = subject.is_string() ? subject : Value::list(iterate(subject), Kind::kGenerator);
  return get_slice(sequence, {}, {}, Value::integer(-1));
}

Value sum(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"attribute", "start"});
  Value total = given[1].is(Kind::kNone) ? Value::integer(0) : given[1];
  for (const Value& item : iterate(subject)) total = calculate("+", total, follow(item, given[0]));
  return total;
}

Value take_first(Arguments& arguments) {
  if (arguments.positional.empty()) throw BadInput("the name of an attribute, filter or test is missing");
  Value first = arguments.positional.front();
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

// map and select take anything false, such as none, for an empty list.
Items items_if_any(const Value& subject) { return subject.truthy() ? iterate(subject) : Items(); }

Value map_attribute(const Value& subject, const Arguments& arguments) {
  const Items given = arguments.bind({"attribute", "default"}, 1);
  Items results = items_if_any(subject);
  for (Value& item : results) {
    item = follow(item, given[0]);
    if (item.is(Kind::kUndefined) && !given[1].is(Kind::kNone)) item = given[1];
  }
  return Value::list(std::move(results), Kind::kGenerator);
}

Value map(const Value& subject, const Arguments& arguments) {
  if (arguments.positional.empty()) return map_attribute(subject, arguments);
  thread_local int depth = 0;  // the filter that map applies may be map
  const DepthGuard guard(depth, kMaxNesting, "the nesting of map");
  spend_steps(arguments.positional.size() + arguments.named.size());
  Arguments rest = arguments;
  const Builtin filter = filter_named(take_first(rest).as_bytes());
  Items results = items_if_any(subject);
  for (Value& item : results) item = filter(item, rest);
  return Value::list(std::move(results), Kind::kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  spend_steps(arguments.positional.size() + arguments.named.size());
  Arguments rest = arguments;
  const Value path = kByAttribute ? take_first(rest) : Value();
  const Builtin test = rest.positional.empty() ? nullptr : test_named(take_first(rest).as_bytes());
  Items results = items_if_any(subject);
  std::erase_if(results, [&](const Value& item) {
    const Value tested = follow(item, path);
    return (test == nullptr ? tested : test(tested, rest)).truthy() != kKeep;
  });
  return Value::list(std::move(results), Kind::kGenerator);
}

constexpr NamedBuiltin kListFilters[] = {
    {"count", count},
    {"dictsort", dictsort},
    {"first", item_at<0>},
    {"items", items},
    {"join", join},
    {"last", item_at<-1>},
    {"length", count},
    {"list", [](const Value& subject, const Arguments&) { return Value::list(iterate(subject)); }},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

std::span<const NamedBuiltin> list_filters() { return kListFilters; }

}  // namespace volley::jinja
