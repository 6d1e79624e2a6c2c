#include "runtime/chat/grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <string>

#include "runtime/chat/grammar/regex.h"

namespace volley::grammar {
namespace {

constexpr CharRange kDigits = {'0', '9'};
constexpr CharRange kPoint = {'.', '.'};
constexpr CharRange kMinus = {'-', '-'};

struct Decimal {
  std::string whole;
  std::string fraction;  // without zeros at its end
};

Decimal magnitude_of(long double number) {
  std::array<char, 512> buffer{};
  char* const limit = buffer.data() + buffer.size();
  const long double size = std::abs(number);
  // A fraction is meant as its author wrote it, which is the shortest text of its double.
  char* const end = size == std::floor(size)
                        ? std::to_chars(buffer.data(), limit, size, std::chars_format::fixed, 0).ptr
                        : std::to_chars(buffer.data(), limit, static_cast<double>(size), std::chars_format::fixed).ptr;
  char* const point = std::find(buffer.data(), end, '.');
  return {{buffer.data(), point}, {std::min(point + 1, end), end}};
}

// Adds states that compare an unsigned decimal with `bound`, and returns the first. `accepts` is for less, equal and
// greater.
int add_comparison(Automaton& automaton, const Decimal& bound, std::array<bool, 3> accepts) {
  enum Order : uint8_t { kLess, kEqual, kGreater };
  const auto branch = [&](int from, char32_t digit, std::array<int, 3> targets) {
    if (digit > '0') automaton.connect(from, {{'0', digit - 1}}, targets[kLess]);
    automaton.connect(from, {{digit, digit}}, targets[kEqual]);
    if (digit < '9') automaton.connect(from, {{digit + 1, '9'}}, targets[kGreater]);
  };
  const int less = automaton.add_state(accepts[kLess]);
  const int greater = automaton.add_state(accepts[kGreater]);
  for (const int decided : {less, greater}) automaton.connect(decided, {kPoint, kDigits}, decided);

  int fraction = automaton.add_state(accepts[kEqual]);
  branch(fraction, '0', {less, fraction, greater});
  for (auto digit = bound.fraction.rbegin(); digit != bound.fraction.rend(); ++digit) {
    const int before = automaton.add_state(accepts[kLess]);
    branch(before, *digit, {less, fraction, greater});
    fraction = before;
  }

  // By the order so far: after as many whole digits as the bound has, then after fewer and fewer.
  std::array<int, 3> next{};
  const std::array<int, 3> after_point = {less, fraction, greater};
  for (const Order order : {kLess, kEqual, kGreater}) {
    next[order] = automaton.add_state(automaton.states[after_point[order]].accepts);
    automaton.connect(next[order], {kPoint}, after_point[order]);
    automaton.connect(next[order], {kDigits}, greater);
  }
  for (auto digit = bound.whole.rbegin(); digit != bound.whole.rend(); ++digit) {
    std::array<int, 3> before{};
    for (const Order order : {kLess, kEqual, kGreater}) {
      before[order] = automaton.add_state(accepts[kLess]);
      automaton.connect(before[order], {kPoint}, less);
      if (order != kEqual) automaton.connect(before[order], {kDigits}, next[order]);
    }
    branch(before[kEqual], *digit, next);
    next = before;
  }
  return next[kEqual];
}

Automaton within(Bound bound, bool is_lower, bool integers_only) {
  // 0.99999999999999999999 is read as 1, so an open range ends at the next double.
  if (bound.exclusive && !integers_only) {
    const double inward = is_lower ? std::numeric_limits<double>::max() : std::numeric_limits<double>::lowest();
    bound = {std::nextafter(static_cast<double>(bound.value), inward), false};
  }
  const bool below = !is_lower;
  const bool above = is_lower;
  const std::array for_positive = {bound.value < 0 ? above : below, bound.value < 0 ? above : !bound.exclusive, above};
  const std::array for_negative = {bound.value > 0 ? below : above, bound.value > 0 ? below : !bound.exclusive, below};
  const Decimal magnitude = magnitude_of(bound.value);
  Automaton automaton;
  automaton.add_state();
  const int positive = add_comparison(automaton, magnitude, for_positive);
  const int negative = add_comparison(automaton, magnitude, for_negative);
  automaton.states[0].edges = automaton.states[positive].edges;
  automaton.connect(0, {kMinus}, negative);
  return automaton;
}

Automaton multiples_of(int divisor) {
  Automaton automaton;
  for (int remainder = 0; remainder < divisor; ++remainder) {
    automaton.add_state(remainder == 0);
    for (int digit = 0; digit <= 9; ++digit) {
      const char32_t code = '0' + digit;
      automaton.connect(remainder, {{code, code}}, (remainder * 10 + digit) % divisor);
    }
  }
  automaton.connect(0, {kMinus}, 0);
  return automaton;
}

}  // namespace

bool NumberRange::contains(long double number) const {
  if (lower && (lower->exclusive ? number <= lower->value : number < lower->value)) return false;
  if (upper && (upper->exclusive ? number >= upper->value : number > upper->value)) return false;
  return multiple_of == 0 || std::fmod(number, multiple_of) == 0;
}

Automaton numbers_in(const NumberRange& range, bool integers_only, Budget& budget) {
  integers_only = integers_only || range.multiple_of > 0;
  // Past 64 bits a reader may round a multiple to a number that is none.
  std::string source = range.multiple_of > 0 ? R"(^-?(0|[1-9]\d{0,17}))" : R"(^-?(0|[1-9]\d{0,19}))";
  if (!integers_only) source += R"((\.\d{1,24})?)";
  if (!integers_only && range.is_free()) source += R"(([eE](-\d{1,3}|\+?\d\d?))?)";
  Automaton numbers = compile_regex(source + "$", budget);
  if (range.lower) numbers = intersect(numbers, within(*range.lower, true, integers_only), budget);
  if (range.upper) numbers = intersect(numbers, within(*range.upper, false, integers_only), budget);
  if (range.multiple_of > 0) numbers = intersect(numbers, multiples_of(range.multiple_of), budget);
  return numbers;
}

}  // namespace volley::grammar
