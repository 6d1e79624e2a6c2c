#pragma once

#include <optional>

#include "runtime/chat/grammar/automaton.h"

namespace volley::grammar {

struct Bound {
  long double value = 0;  // holds any double or 64-bit integer
  bool exclusive = false;
};

struct NumberRange {
  std::optional<Bound> lower;
  std::optional<Bound> upper;
  int multiple_of = 0;  // 0 for any number

  bool is_free() const { return !lower && !upper && multiple_of == 0; }
  bool contains(long double number) const;
};

// JSON numbers of limited length, which stay in the range when they are read as doubles. Only a free range has
// exponents.
Automaton numbers_in(const NumberRange& range, bool integers_only, Budget& budget);

}  // namespace volley::grammar
