#include "runtime/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/limits.h"
#include "runtime/text/jinja/print.h"
#include "runtime/text/unicode.h"

namespace volley::jinja {
namespace {

bool is_sequence(const Value& value) { return value.is(Kind::kList) || value.is(Kind::kTuple); }

bool equal_dicts(const Entries& left, const Entries& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = find_entry(right, entry.first);
           return other != nullptr && equal(entry.second, *other);
         });
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return !find_occurrences(container.as_bytes(), item.as_bytes(), 1, Side::kLeft).empty();
  return std::ranges::any_of(iterate(container), [&](const Value& other) { return equal(item, other); });
}

[[noreturn]] void fail_on_operands(std::string_view symbol, const Value& left, const Value& right) {
  if (left.is(Kind::kUndefined)) left.fail_as_not("a value");
  if (right.is(Kind::kUndefined)) right.fail_as_not("a value");
  throw BadInput("{} does not apply to {} and {}", symbol, left.type_name(), right.type_name());
}

bool power_overflows(int64_t base, int64_t exponent, int64_t& result) {
  // Past 64, only the parity of the exponent can matter.
  exponent = std::min(exponent, 64 + exponent % 2);
  for (result = 1; exponent > 0; --exponent) {
    if (__builtin_mul_overflow(result, base, &result)) return true;
  }
  return false;
}

int64_t calculate_integers(std::string_view symbol, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflow = false;
  if (symbol == "+") {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (symbol == "**") {
    overflow = power_overflows(left, right, result);
  } else if (left == INT64_MIN && right == -1) {
    overflow = true;
  } else {
    const bool rounds_down = left % right != 0 && (left < 0) != (right < 0);
    result = symbol == "%" ? left % right + (rounds_down ? right : 0) : left / right - (rounds_down ? 1 : 0);
  }
  if (overflow) throw BadInput("{} {} {} is past the limit of 64 bits", left, symbol, right);
  return result;
}

double calculate_reals(std::string_view symbol, double left, double right) {
  if (symbol == "+") return left + right;
  if (symbol == "-") return left - right;
  if (symbol == "*") return left * right;
  if (symbol == "/") return left / right;
  if (symbol == "**") return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return symbol == "%" ? std::copysign(remainder, right) : std::round((left - remainder) / right);
}

Value calculate_numbers(std::string_view symbol, const Value& left, const Value& right) {
  if ((symbol[0] == '/' || symbol == "%") && !right.truthy()) throw BadInput("division by zero");
  const bool whole =
      left.is_integral() && right.is_integral() && symbol != "/" && (symbol != "**" || right.as_integer() >= 0);
  return whole ? Value::integer(calculate_integers(symbol, left.as_integer(), right.as_integer()))
               : Value::real(calculate_reals(symbol, left.as_real(), right.as_real()));
}

Value add_strings(const Value& left, const Value& right) {
  const Kind kind = left.is(Kind::kMarkup) || right.is(Kind::kMarkup) ? Kind::kMarkup : Kind::kString;
  Text sum;
  for (const Value* part : {&left, &right}) {
    if (part->is(kind)) {
      sum.append(part->as_text());
    } else {
      sum.append(escape_html(part->as_text()));
    }
  }
  return Value::string(std::move(sum), kind);
}

Value repeat(const Value& value, int64_t count) {
  Text text;
  Items items;
  for (; count > 0 && value.truthy(); --count) {
    spend_steps(value.is_string() ? 1 : value.as_items().size());
    if (value.is_string()) {
      text.append(value.as_text());
    } else {
      items.insert(items.end(), value.as_items().begin(), value.as_items().end());
    }
  }
  return value.is_string() ? Value::string(std::move(text), value.kind()) : Value::list(std::move(items), value.kind());
}

// The indices start, start + step, ... that a slice takes.
struct Slice {
  int64_t start;
  int64_t step;
  int64_t count;
};

Slice resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& stride) {
  const int64_t step = stride.is(Kind::kNone) ? 1 : std::clamp(stride.as_integer(), -size - 1, size + 1);
  if (step == 0) throw BadInput("the step of a slice is zero");
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (bound.is(Kind::kNone)) return otherwise;
    return std::clamp(bound.as_integer() + (bound.as_integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t first = place(start, step > 0 ? lowest : highest);
  const int64_t end = place(stop, step > 0 ? highest : lowest);
  return {first, step, ceil_div(std::max<int64_t>(step > 0 ? end - first : first - end, 0), std::abs(step))};
}

size_t skip_characters(std::string_view text, size_t offset, int64_t count) {
  for (; count > 0; --count) offset += character_at(text, offset).size;
  for (; count < 0; ++count) offset -= character_before(text, offset).size;
  return offset;
}

Text slice_text(const Text& text, Slice slice) {
  if (slice.count == 0) return {};
  size_t offset = skip_characters(text.bytes(), 0, slice.start);
  if (slice.step == 1) return text.part(offset, skip_characters(text.bytes(), offset, slice.count));
  spend_steps(slice.count);
  Text result;
  for (int64_t index = 0; index < slice.count; ++index) {
    if (index > 0) offset = skip_characters(text.bytes(), offset, slice.step);
    result.append(text, offset, skip_characters(text.bytes(), offset, 1));
  }
  return result;
}

std::optional<Value> find_item(const Value& value, const Value& key) {
  if (value.is(Kind::kDict)) {
    const Value* found = find_entry(value.as_entries(), key);
    return found == nullptr ? std::nullopt : std::optional(*found);
  }
  if (!key.is_integral() || !(value.is_string() || value.has_items())) return std::nullopt;
  const auto size = static_cast<int64_t>(length(value));
  const int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return std::nullopt;
  return value.is_string() ? Value::string(slice_text(value.as_text(), {index, 1, 1})) : value.as_items()[index];
}

std::optional<Value> find_attribute(const Value& value, const Value& name) {
  if (!name.is_string()) return std::nullopt;
  spend_bytes(name.as_text().size());
  if (std::optional<Value> method = find_method(value, name.as_bytes())) return method;
  if (value.is(Kind::kLoop)) return value.as_loop().attribute(name.as_bytes());
  if (!value.is(Kind::kNamespace)) return std::nullopt;
  const auto found = value.as_namespace().find(name.as_bytes());
  return found == value.as_namespace().end() ? std::nullopt : std::optional(found->second);
}

Value missing(const Value& value, const Value& key) {
  if (value.is(Kind::kUndefined)) value.fail_as_not("a value");
  const std::string name = key.is_string() || key.is_number() ? to_repr(key).bytes() : key.type_name();
  return Value::undefined(std::string(value.type_name()) + " has no attribute or item " + name);
}

}  // namespace

bool equal(const Value& left, const Value& right) {
  spend_steps(1);
  if (left.is_integral() && right.is_integral()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() == right.as_real();
  if (left.is_string() && right.is_string()) {
    spend_bytes(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_bytes() == right.as_bytes();
  }
  if (left.kind() != right.kind()) return false;
  if (left.has_items()) return std::ranges::equal(left.as_items(), right.as_items(), equal);
  if (left.is(Kind::kDict)) return equal_dicts(left.as_entries(), right.as_entries());
  if (left.is(Kind::kNamespace)) return &left.as_namespace() == &right.as_namespace();
  return left.is(Kind::kNone) || left.is(Kind::kUndefined);
}

bool less(const Value& left, const Value& right) {
  spend_steps(1);
  if (left.is_integral() && right.is_integral()) return left.as_integer() < right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() < right.as_real();
  if (left.is_string() && right.is_string()) {
    spend_bytes(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_bytes() < right.as_bytes();
  }
  if (!is_sequence(left) || left.kind() != right.kind()) fail_on_operands("ordering", left, right);
  const auto [first, second] = std::ranges::mismatch(left.as_items(), right.as_items(), equal);
  return second != right.as_items().end() && (first == left.as_items().end() || less(*first, *second));
}

bool compare(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==") return equal(left, right);
  if (symbol == "!=") return !equal(left, right);
  if (symbol == "in") return contains(right, left);
  if (symbol == "not in") return !contains(right, left);
  const bool strictly = symbol[0] == '<' ? less(left, right) : less(right, left);
  return strictly || (symbol.ends_with('=') && equal(left, right));
}

Value calculate(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") {
    Text joined = to_text(left);
    print(right, joined);
    return Value::string(std::move(joined));
  }
  if (left.is_number() && right.is_number()) return calculate_numbers(symbol, left, right);
  if (symbol == "+" && left.is_string() && right.is_string()) return add_strings(left, right);
  if (symbol == "+" && is_sequence(left) && left.kind() == right.kind()) {
    Items items = left.as_items();
    items.insert(items.end(), right.as_items().begin(), right.as_items().end());
    return Value::list(std::move(items), left.kind());
  }
  if (symbol == "*" && left.is_integral() && !right.is_number()) return calculate(symbol, right, left);
  if (symbol == "*" && right.is_integral() && (left.is_string() || is_sequence(left))) {
    return repeat(left, right.as_integer());
  }
  if (symbol == "%" && left.is_string()) {
    return Value::string(format_percent(left.as_text(), right.is(Kind::kTuple) ? right.as_items() : Items{right}));
  }
  fail_on_operands(symbol, left, right);
}

Items iterate(const Value& value) {
  spend_steps(length(value));
  if (value.has_items()) return value.as_items();
  Items items;
  if (value.is(Kind::kDict)) {
    for (const auto& entry : value.as_entries()) items.push_back(entry.first);
  }
  for (size_t begin = 0, end = 0; value.is_string() && begin < value.as_text().size(); begin = end) {
    end = skip_characters(value.as_bytes(), begin, 1);
    items.push_back(Value::string(value.as_text().part(begin, end)));
  }
  return items;
}

size_t length(const Value& value) {
  if (value.is(Kind::kUndefined)) return 0;
  if (value.is(Kind::kDict)) return value.as_entries().size();
  if (!value.is_string()) return value.as_items().size();
  spend_bytes(value.as_text().size());
  return count_characters(value.as_bytes());
}

const Value* find_entry(const Entries& entries, const Value& key) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  return found == entries.end() ? nullptr : &found->second;
}

void set_entry(Entries& entries, Value key, Value value) {
  auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  if (found == entries.end()) found = entries.emplace(found, std::move(key), Value());
  found->second = std::move(value);
}

Value get_attribute(const Value& value, const Value& name) {
  std::optional<Value> found = find_attribute(value, name);
  if (!found) found = find_item(value, name);
  return found ? *found : missing(value, name);
}

Value get_item(const Value& value, const Value& key) {
  std::optional<Value> found = find_item(value, key);
  if (!found) found = find_attribute(value, key);
  return found ? *found : missing(value, key);
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const auto size = static_cast<int64_t>(value.is_string() ? length(value) : value.as_items().size());
  const Slice slice = resolve_slice(size, start, stop, step);
  if (value.is_string()) return Value::string(slice_text(value.as_text(), slice), value.kind());
  Items items;
  items.reserve(slice.count);
  for (int64_t index = 0; index < slice.count; ++index)
    items.push_back(value.as_items()[slice.start + index * slice.step]);
  return Value::list(std::move(items), value.kind());
}

}  // namespace volley::jinja
