#include "runtime/chat/grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <utility>

#include "runtime/text/unicode.h"

namespace volley::grammar {
namespace {

constexpr int kMaxGroupNesting = 64;

enum class Kind : uint8_t { kCharacter, kSequence, kChoice, kRepeat, kStart, kEnd };

struct Node {
  Kind kind = Kind::kSequence;
  CharSet set;
  std::vector<Node> parts;
  int least = 0;
  int most = 0;
};

CharSet single(char32_t code) { return {{code, code}}; }

class Parser {
 public:
  explicit Parser(std::string_view source) : rest_(source) {}

  Node parse() {
    Node node = choice(0);
    if (!rest_.empty()) throw BadInput("a ) closes no group");
    return node;
  }

 private:
  bool take(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  char32_t take_character() {
    if (rest_.empty()) throw BadInput("it ends too early");
    const Character character = character_at(rest_, 0);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  Node choice(int depth) {
    if (depth > kMaxGroupNesting) throw BadInput("its groups nest deeper than {}", kMaxGroupNesting);
    Node node{.kind = Kind::kChoice};
    do {
      Node sequence;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') sequence.parts.push_back(repeated(atom(depth)));
      node.parts.push_back(std::move(sequence));
    } while (take("|"));
    return node;
  }

  Node atom(int depth) {
    if (take("^")) return {.kind = Kind::kStart};
    if (take("$")) return {.kind = Kind::kEnd};
    if (take("(")) return group(depth);
    if (take("[")) return {Kind::kCharacter, bracket()};
    if (take(".")) return {Kind::kCharacter, all_but({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    if (take("*") || take("+") || take("?")) throw BadInput("a quantifier has nothing to repeat");
    return {Kind::kCharacter, character()};
  }

  Node group(int depth) {
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) throw BadInput("lookarounds are not supported");
    if (take("?<") || take("?P<")) {
      while (take_character() != '>') continue;
    } else if (!take("?:") && take("?")) {
      throw BadInput("flags are not supported");
    }
    Node node = choice(depth + 1);
    if (!take(")")) throw BadInput("a group is not closed");
    return node;
  }

  std::optional<int> count() {
    if (rest_.empty() || std::isdigit(static_cast<unsigned char>(rest_[0])) == 0) return std::nullopt;
    int value = kUnbounded - 1;  // stays if the number is larger still
    rest_.remove_prefix(std::from_chars(rest_.data(), rest_.data() + rest_.size(), value).ptr - rest_.data());
    return value;
  }

  std::optional<std::pair<int, int>> quantifier() {
    if (take("*")) return std::pair(0, kUnbounded);
    if (take("+")) return std::pair(1, kUnbounded);
    if (take("?")) return std::pair(0, 1);
    const std::string_view before = rest_;
    if (const std::optional<int> least = take("{") ? count() : std::nullopt) {
      const int most = take(",") ? count().value_or(kUnbounded) : *least;
      if (most < *least) throw BadInput("the counts of a quantifier are out of order");
      if (take("}")) return std::pair(*least, most);
    }
    rest_ = before;  // any other brace stands for itself
    return std::nullopt;
  }

  Node repeated(Node part) {
    const auto counts = quantifier();
    if (!counts) return part;
    take("?");  // a lazy quantifier matches in the same texts
    Node node{.kind = Kind::kRepeat, .least = counts->first, .most = counts->second};
    node.parts.push_back(std::move(part));
    return node;
  }

  CharSet bracket() {
    const bool negated = take("^");
    const auto is_single = [](const CharSet& set) { return set.size() == 1 && set[0].first == set[0].last; };
    std::vector<CharRange> ranges;
    while (!take("]")) {
      CharSet set = character();
      if (is_single(set) && !rest_.starts_with("-]") && take("-")) {
        const CharSet last = character();
        if (!is_single(last) || last[0].last < set[0].first) throw BadInput("a range of characters is not valid");
        set[0].last = last[0].last;
      }
      ranges.insert(ranges.end(), set.begin(), set.end());
    }
    return negated ? all_but(std::move(ranges)) : char_set(std::move(ranges));
  }

  CharSet hexadecimal(size_t digits) {
    uint32_t code = 0;
    const std::string_view text = rest_.substr(0, digits);
    const char* end = std::from_chars(text.data(), text.data() + text.size(), code, 16).ptr;
    if (static_cast<size_t>(end - rest_.data()) != digits) throw BadInput("an escape needs {} hex digits", digits);
    if (!includes(all_but({}), {code, code})) throw BadInput("surrogates are not supported");
    rest_.remove_prefix(digits);
    return single(code);
  }

  static CharSet class_of(char32_t letter) {
    if (letter == 'd') return {{'0', '9'}};
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    CharSet spaces = {{'\t', '\r'}, {0x2000, 0x200A}};
    for (const char32_t code : {0x20, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF}) {
      spaces.push_back({code, code});
    }
    return char_set(std::move(spaces));
  }

  CharSet character() {
    const bool escaped = take("\\");
    const char32_t code = take_character();
    if (!escaped || code > 0x7F || std::isalnum(static_cast<int>(code)) == 0) return single(code);
    if (code == 'd' || code == 'w' || code == 's') return class_of(code);
    if (code == 'D' || code == 'W' || code == 'S') return all_but(class_of(code - 'A' + 'a'));
    if (code == 'x' || code == 'u') return hexadecimal(code == 'x' ? 2 : 4);
    const size_t control = std::string_view("tnvfr").find(static_cast<char>(code));
    if (control == std::string_view::npos) throw BadInput("\\{} is not supported", static_cast<char>(code));
    return single('\t' + control);
  }

  std::string_view rest_;
};

// Thompson's construction, from the end backwards; then the moves that read nothing are folded away.
class Compiler {
 public:
  explicit Compiler(Budget& budget) : budget_(budget) {}

  Automaton compile(const Node& pattern) {
    const Node anything{Kind::kRepeat, {}, {{Kind::kCharacter, all_but({})}}, 0, kUnbounded};
    const int end = add({});
    Automaton automaton;
    std::vector<int> entries = {build(anything, build(pattern, build(anything, end)))};
    std::vector<int> state_of(steps_.size(), -1);  // state 0 is never entered again, so only it is at the start
    visited_.assign(2 * steps_.size(), -1);
    automaton.add_state();
    for (size_t state = 0; state < entries.size(); ++state) {
      for (const auto& [index, ended] : closure(entries[state], static_cast<int>(state))) {
        if (index == end) automaton.states[state].accepts = true;
        const Step& step = steps_[index];
        if (step.kind != Kind::kCharacter || ended) continue;
        if (state_of[step.next[0]] < 0) {
          state_of[step.next[0]] = automaton.add_state();
          entries.push_back(step.next[0]);
        }
        budget_.spend(step.set->size());
        automaton.connect(static_cast<int>(state), *step.set, state_of[step.next[0]]);
      }
    }
    return automaton;
  }

 private:
  struct Step {
    Kind kind = Kind::kChoice;
    std::vector<int> next;
    const CharSet* set = nullptr;
  };

  int add(Step step) {
    if (steps_.size() == kMaxAutomatonStates) throw BadInput("it needs more than {} states", kMaxAutomatonStates);
    steps_.push_back(std::move(step));
    return static_cast<int>(steps_.size()) - 1;
  }

  int build(const Node& node, int next) {
    budget_.spend(4);
    if (node.kind == Kind::kRepeat) return build_repeat(node, next);
    if (node.kind == Kind::kSequence) {
      for (auto part = node.parts.rbegin(); part != node.parts.rend(); ++part) next = build(*part, next);
      return next;
    }
    if (node.kind != Kind::kChoice) return add({node.kind, {next}, &node.set});
    Step choice;
    for (const Node& part : node.parts) choice.next.push_back(build(part, next));
    return add(std::move(choice));
  }

  int build_repeat(const Node& node, int next) {
    int entry = next;
    if (node.most == kUnbounded) {
      entry = add({});
      const int body = build(node.parts[0], entry);
      steps_[entry].next = {body, next};
    } else {
      for (int copy = node.least; copy < node.most; ++copy) entry = add({.next = {build(node.parts[0], entry), next}});
    }
    for (int copy = 0; copy < node.least; ++copy) entry = build(node.parts[0], entry);
    return entry;
  }

  // The steps that are reached without reading, and whether a $ was passed on the way.
  std::vector<std::pair<int, bool>> closure(int entry, int state) {
    std::vector<std::pair<int, bool>> reached = {{entry, false}};
    for (size_t index = 0; index < reached.size(); ++index) {
      const Step& step = steps_[reached[index].first];
      const bool ended = reached[index].second || step.kind == Kind::kEnd;
      budget_.spend(1 + step.next.size());
      if (step.kind == Kind::kCharacter || (step.kind == Kind::kStart && state != 0)) continue;
      for (const int next : step.next) {
        if (std::exchange(visited_[2 * next + (ended ? 1 : 0)], state) != state) reached.emplace_back(next, ended);
      }
    }
    return reached;
  }

  Budget& budget_;
  std::vector<Step> steps_;
  std::vector<int> visited_;  // the last state whose closure has each (step, ended)
};

}  // namespace

Automaton compile_regex(std::string_view source, Budget& budget) {
  budget.spend(16 * source.size());
  return Compiler(budget).compile(Parser(source).parse());
}

}  // namespace volley::grammar
