#include <array>
#include <ctime>

#include "base/error.h"
#include "base/text.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/interpreter.h"
#include "runtime/text/jinja/limits.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/jinja/print.h"

namespace volley::jinja {
namespace {

Value range(const Arguments& arguments) {
  const Items given = arguments.bind({"start", "stop", "step"}, 1);
  const bool from_zero = given[1].is(Kind::kNone);
  const int64_t stop = given[from_zero ? 0 : 1].as_integer();
  const int64_t step = given[2].is(Kind::kNone) ? 1 : given[2].as_integer();
  if (step == 0) throw BadInput("the step of a range is zero");
  Items items;
  for (int64_t next = from_zero ? 0 : given[0].as_integer(); step > 0 ? next < stop : next > stop;) {
    if (items.size() == kMaxRange) throw BadInput("a range is longer than the limit of {}", kMaxRange);
    items.push_back(Value::integer(next));
    if (__builtin_add_overflow(next, step, &next)) break;
  }
  return Value::list(std::move(items), Kind::kView);
}

Value raise_exception(const Arguments& arguments) { throw Refusal(to_text(arguments.bind({"message"}, 1)[0]).bytes()); }

Value strftime_now(const Arguments& arguments) {
  const Value format = arguments.bind({"format"}, 1)[0];
  spend_bytes(format.as_text().size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, kKiB> buffer{};
  const std::string_view date(buffer.data(),
                              std::strftime(buffer.data(), buffer.size(), format.as_bytes().c_str(), &local));
  if ((date.empty() && format.truthy()) || find_invalid_utf8(date) != std::string_view::npos) {
    throw BadInput("the format of strftime_now must give 1 to {} bytes of UTF-8", buffer.size() - 1);
  }
  return Value::string(Text(date, !format.as_text().literal().empty()));
}

}  // namespace

Entries entries_from(const Arguments& arguments) {
  if (arguments.positional.size() > 1)
    throw BadInput("needed at most 1 argument, found {}", arguments.positional.size());
  Entries entries;
  for (const Value& source : arguments.positional) {
    for (const Value& pair : source.is(Kind::kDict) ? pairs_of(source) : iterate(source)) {
      if (pair.as_items().size() != 2)
        throw BadInput("needed a key and a value, found {} items", pair.as_items().size());
      set_entry(entries, pair.as_items()[0], pair.as_items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) set_entry(entries, Value::string(name), value);
  return entries;
}

Variables global_functions() {
  return {{"dict", Value::function([](const Arguments& arguments) { return Value::dict(entries_from(arguments)); })},
          {"raise_exception", Value::function(raise_exception)},
          {"range", Value::function(range)},
          {"strftime_now", Value::function(strftime_now)}};
}

}  // namespace volley::jinja
