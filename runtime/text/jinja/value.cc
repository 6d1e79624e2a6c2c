#include "runtime/text/jinja/value.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "runtime/text/jinja/limits.h"

namespace volley::jinja {

Value::Value() = default;
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value::~Value() = default;

Value& Value::operator=(Value other) noexcept {
  data_ = std::move(other.data_);
  kind_ = other.kind_;
  depth_ = other.depth_;
  return *this;
}

Value::Value(Kind kind, Data data, int depth) : data_(std::move(data)), kind_(kind), depth_(depth) {
  if (depth > kMaxNesting) throw BadInput("the nesting of a value is deeper than the limit of {}", kMaxNesting);
}

Value Value::undefined(std::string_view complaint) { return string(Text(complaint), Kind::kUndefined); }
Value Value::boolean(bool value) { return {Kind::kBool, int64_t{value}}; }
Value Value::integer(int64_t value) { return {Kind::kInteger, value}; }
Value Value::real(double value) { return {Kind::kFloat, value}; }
Value Value::string(std::string_view text) { return string(Text(text)); }
Value Value::name_space(Variables& variables) { return {Kind::kNamespace, &variables}; }

Value Value::unsigned_integer(uint64_t value) {
  return {value > INT64_MAX ? Kind::kHugeInteger : Kind::kInteger, static_cast<int64_t>(value)};
}

Value Value::string(Text text, Kind kind) {
  spend_steps(1);
  text.shrink_to_fit();  // the limit on text does not count the room that appending leaves
  return {kind, std::make_shared<const Text>(std::move(text))};
}

Value Value::list(Items items, Kind kind) {
  spend_steps(items.size());
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth_);
  return {kind, std::make_shared<const Items>(std::move(items)), depth + 1};
}

Value Value::dict(Entries entries) {
  spend_steps(entries.size());
  int depth = 0;
  for (const auto& [key, value] : entries) depth = std::max({depth, key.depth_, value.depth_});
  return {Kind::kDict, std::make_shared<const Entries>(std::move(entries)), depth + 1};
}

Value Value::loop(std::shared_ptr<Loop> loop, const Value& holds) {
  return {Kind::kLoop, std::move(loop), holds.depth_ + 1};
}

Value Value::function(Function function, const Value& holds) {
  return {Kind::kFunction, std::make_shared<const Function>(std::move(function)), holds.depth_ + 1};
}

bool Value::truthy() const {
  if (is(Kind::kUndefined) || is(Kind::kNone)) return false;
  if (is_number()) return as_real() != 0;
  if (is_string()) return !as_bytes().empty();
  if (has_items()) return is(Kind::kGenerator) || !as_items().empty();
  return !is(Kind::kDict) || !as_entries().empty();
}

const char* Value::type_name() const {
  constexpr std::array kNames = {
      "undefined", "none",        "a boolean", "an integer", "an integer past 63 bits",     "a float",
      "a string",  "a string",    "a list",    "a tuple",    "a range or a view of a dict", "a generator",
      "a dict",    "a namespace", "a loop",    "a function"};
  static_assert(kNames.size() == static_cast<size_t>(Kind::kFunction) + 1);
  return kNames[static_cast<size_t>(kind_)];
}

void Value::fail_as_not(const char* needed) const {
  if (is(Kind::kUndefined)) throw BadInput("{}", std::get<std::shared_ptr<const Text>>(data_)->bytes());
  throw BadInput("needed {}, found {}", needed, type_name());
}

int64_t Value::as_integer() const {
  if (!is_integral()) fail_as_not("an integer");
  return std::get<int64_t>(data_);
}

uint64_t Value::as_huge_integer() const {
  if (!is(Kind::kHugeInteger)) fail_as_not("an integer past 63 bits");
  return std::get<int64_t>(data_);
}

double Value::as_real() const {
  if (!is_number()) fail_as_not("a number");
  if (is(Kind::kHugeInteger)) return static_cast<double>(as_huge_integer());
  return is_integral() ? static_cast<double>(as_integer()) : std::get<double>(data_);
}

const Text& Value::as_text() const {
  if (!is_string()) fail_as_not("a string");
  return *std::get<std::shared_ptr<const Text>>(data_);
}

const Items& Value::as_items() const {
  if (!has_items()) fail_as_not("a list");
  return *std::get<std::shared_ptr<const Items>>(data_);
}

const Entries& Value::as_entries() const {
  if (!is(Kind::kDict)) fail_as_not("a dict");
  return *std::get<std::shared_ptr<const Entries>>(data_);
}

Variables& Value::as_namespace() const {
  if (!is(Kind::kNamespace)) fail_as_not("a namespace");
  return *std::get<Variables*>(data_);
}

Loop& Value::as_loop() const {
  if (!is(Kind::kLoop)) fail_as_not("a loop");
  return *std::get<std::shared_ptr<Loop>>(data_);
}

const Function& Value::as_function() const {
  if (!is(Kind::kFunction)) fail_as_not("a function");
  return *std::get<std::shared_ptr<const Function>>(data_);
}

std::vector<std::optional<Value>> Arguments::match(const std::vector<std::string_view>& parameters) const {
  if (positional.size() > parameters.size()) {
    throw BadInput("needed at most {} arguments, found {}", parameters.size(), positional.size());
  }
  spend_steps(parameters.size() * (1 + named.size()));
  std::vector<std::optional<Value>> values(parameters.size());
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : named) {
    const size_t index = std::ranges::find(parameters, name) - parameters.begin();
    if (index == values.size()) throw BadInput("the argument '{}' is not supported", name);
    if (values[index]) throw BadInput("the argument '{}' is given twice", name);
    values[index] = value;
  }
  return values;
}

Items Arguments::bind(std::initializer_list<std::string_view> parameters, size_t required) const {
  Items values;
  for (const std::optional<Value>& value : match(parameters)) {
    if (!value && values.size() < required)
      throw BadInput("the argument '{}' is missing", parameters.begin()[values.size()]);
    values.push_back(value.value_or(Value()));
  }
  return values;
}

bool Loop::reach(size_t count) {
  while (source_ && items_.size() < count) {
    std::optional<Value> item = source_();
    if (!item) break;
    items_.push_back(std::move(*item));
  }
  return items_.size() >= count;
}

std::optional<Value> Loop::advance() {
  if (!reach(taken_ + 1)) return std::nullopt;
  return items_[taken_++];
}

Value Loop::attribute(std::string_view name) {
  if (name == "index") return Value::integer(taken_);
  if (name == "index0") return Value::integer(index());
  if (name == "first") return Value::boolean(taken_ == 1);
  if (name == "last") return Value::boolean(!reach(taken_ + 1));
  if (name == "previtem") return taken_ > 1 ? items_[taken_ - 2] : Value::undefined("there is no previous item");
  if (name == "nextitem") return reach(taken_ + 1) ? items_[taken_] : Value::undefined("there is no next item");
  if (name == "depth") return Value::integer(1);
  if (name == "depth0") return Value::integer(0);
  reach(SIZE_MAX);
  if (name == "length") return Value::integer(items_.size());
  if (name == "revindex") return Value::integer(items_.size() - index());
  if (name == "revindex0") return Value::integer(items_.size() - taken_);
  return Value::undefined("loop." + std::string(name) + " is not supported");
}

}  // namespace volley::jinja
