#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/text/jinja/value.h"

namespace volley::jinja {

// The comments list the operands.
enum class Operation {
  kConstant,
  kVariable,
  kList,         // items
  kTuple,        // items
  kDict,         // key, value, key, value, ...
  kAttribute,    // subject, name
  kItem,         // subject, key
  kSlice,        // subject, start, stop, step
  kCall,         // function, arguments
  kFilter,       // subject, arguments
  kTest,         // subject, arguments
  kNamed,        // the value of the argument `name`
  kNot,          // operand
  kAnd,          // left, right
  kOr,           // left, right
  kArithmetic,   // left, right; `name` is the symbol
  kComparison,   // first operand, then a kNamed for each symbol and the operand after it
  kConditional,  // value, condition, alternative
  kCaptured,     // stands for the text of a set or filter block
};

struct Expression {
  Operation operation = Operation::kConstant;
  int line = 0;
  int height = 0;
  std::string name;
  Value constant;
  std::vector<Expression> operands;
};

// The comments list the expressions, then the bodies. A target is a variable, a tuple of targets or an attribute.
enum class Action {
  kPrint,     // value
  kIf,        // conditions; a body for each, and perhaps one for else
  kFor,       // target, items, perhaps a condition; body, else
  kSet,       // target, value
  kSetBlock,  // target, filters on kCaptured; body
  kFilter,    // filters on kCaptured; body
  kWith,      // target, value, target, value, ...; body
  kMacro,     // the variable it defines, then a kVariable or a kNamed default for each parameter; body
  kBreak,
  kContinue,
};

struct Statement;
using Body = std::vector<Statement>;

struct Statement {
  Action action = Action::kPrint;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
};

struct Template {
  std::string name;  // for errors
  Body body;
};

// BadInput has the name, the line, and what is wrong or not supported.
Template parse(std::string name, std::string_view source);

}  // namespace volley::jinja
