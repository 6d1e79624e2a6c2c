#include "base/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/jinja/print.h"

// Jinja's tests: what follows `is`.
namespace volley::jinja {
namespace {

using enum Kind;

template <Kind... kKinds>
Value is_kind(const Value& subject, const Arguments& arguments) {
  arguments.bind({});
  return Value::boolean((subject.is(kKinds) || ...));
}

Value is_defined(const Value& subject, const Arguments& arguments) {
  return Value::boolean(!is_kind<kUndefined>(subject, arguments).truthy());
}

template <bool kWanted>
Value is_boolean(const Value& subject, const Arguments& arguments) {
  return Value::boolean(is_kind<kBool>(subject, arguments).truthy() && subject.truthy() == kWanted);
}

Value other(const Arguments& arguments) { return arguments.bind({"other"}, 1)[0]; }

template <char... kSymbol>
Value compares(const Value& subject, const Arguments& arguments) {
  return Value::boolean(compare(std::string{kSymbol...}, subject, other(arguments)));
}

template <int kRemainder>
Value has_parity(const Value& subject, const Arguments&) {
  return Value::boolean(equal(calculate("%", subject, Value::integer(2)), Value::integer(kRemainder)));
}

Value is_divisible(const Value& subject, const Arguments& arguments) {
  return Value::boolean(!calculate("%", subject, other(arguments)).truthy());
}

Value is_same(const Value& subject, const Arguments& arguments) {
  const Value second = other(arguments);
  if (subject.kind() != second.kind()) return Value::boolean(false);
  if (subject.has_items()) return Value::boolean(&subject.as_items() == &second.as_items());
  if (subject.is(kDict)) return Value::boolean(&subject.as_entries() == &second.as_entries());
  return Value::boolean(equal(subject, second));
}

template <LetterCase kCase, LetterCase kOpposite>
Value is_in_case(const Value& subject, const Arguments&) {
  const Text text = to_text(subject);
  return Value::boolean(change_case(text, kCase).bytes() == text.bytes() &&
                        change_case(text, kOpposite).bytes() != text.bytes());
}

constexpr NamedBuiltin kTests[] = {
    {"defined", is_defined},
    {"undefined", is_kind<kUndefined>},
    {"none", is_kind<kNone>},
    {"boolean", is_kind<kBool>},
    {"true", is_boolean<true>},
    {"false", is_boolean<false>},
    {"integer", is_kind<kInteger, kHugeInteger>},
    {"float", is_kind<kFloat>},
    {"number", is_kind<kBool, kInteger, kHugeInteger, kFloat>},
    {"string", is_kind<kString, kMarkup>},
    {"mapping", is_kind<kDict>},
    {"sequence", is_kind<kUndefined, kString, kMarkup, kList, kTuple, kDict>},
    {"iterable", is_kind<kUndefined, kString, kMarkup, kList, kTuple, kDict, kView, kGenerator, kLoop>},
    {"callable", is_kind<kUndefined, kFunction, kLoop>},
    {"even", has_parity<0>},
    {"odd", has_parity<1>},
    {"divisibleby", is_divisible},
    {"sameas", is_same},
    {"lower", is_in_case<LetterCase::kLower, LetterCase::kUpper>},
    {"upper", is_in_case<LetterCase::kUpper, LetterCase::kLower>},
    {"in", compares<'i', 'n'>},
    {"==", compares<'=', '='>},
    {"eq", compares<'=', '='>},
    {"equalto", compares<'=', '='>},
    {"!=", compares<'!', '='>},
    {"ne", compares<'!', '='>},
    {"<", compares<'<'>},
    {"lt", compares<'<'>},
    {"lessthan", compares<'<'>},
    {"<=", compares<'<', '='>},
    {"le", compares<'<', '='>},
    {">", compares<'>'>},
    {"gt", compares<'>'>},
    {"greaterthan", compares<'>'>},
    {">=", compares<'>', '='>},
    {"ge", compares<'>', '='>},
};

}  // namespace

Builtin test_named(std::string_view name) {
  const Builtin test = find_builtin(kTests, name);
  if (test == nullptr) throw BadInput("the test '{}' is not supported", name);
  return test;
}

}  // namespace volley::jinja
