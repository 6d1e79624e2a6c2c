#include "runtime/chat/call_splitter.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/text.h"
#include "runtime/chat/json.h"
#include "runtime/chat/markup.h"

namespace volley {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
// Also the start of a parameter that has lost its name, which must not become part of the value before it.
constexpr std::string_view kAnyParameter = "<parameter";

std::optional<std::string> decoded_string(std::string_view json) {
  return json.starts_with('"') ? std::optional(parse_json(json).get<std::string>()) : std::nullopt;
}

}  // namespace

std::vector<Piece> CallSplitter::push(std::string_view text) {
  buffer_ += text;
  while (advance()) continue;
  if (state_ == State::kText) {
    buffer_.erase(0, start_);
    cursor_ -= std::exchange(start_, 0);
  }
  return std::exchange(pieces_, {});
}

std::vector<Piece> CallSplitter::finish() {
  cursor_ = buffer_.size();
  release(state_ == State::kClosing);  // only the closing tag is cut, so the call is whole
  return std::exchange(pieces_, {});
}

bool CallSplitter::advance() {
  switch (state_) {
    case State::kText:
      return read_text();
    case State::kOpened:
      return read_opened();
    case State::kName:
      return read_name(call_.name, State::kBody);
    case State::kBody:
      return read_body();
    case State::kKey:
      return read_name(call_.parameters.back().name, State::kValue);
    case State::kValue:
      return read_value();
    case State::kAfterValue:
      return read_after_value();
    case State::kJson:
      return read_json();
    case State::kClosing:
      return read_closing();
  }
  return false;
}

void CallSplitter::skip_space() { cursor_ = buffer_.size() - without_leading(rest(), kWhiteSpace).size(); }

bool CallSplitter::take(std::string_view tag) {
  const bool found = rest().starts_with(tag);
  if (found) cursor_ += tag.size();
  return found;
}

bool CallSplitter::enter(State state) {
  state_ = state;
  entered_ = cursor_;
  return true;
}

bool CallSplitter::release(bool as_call) {
  if (cursor_ > start_) pieces_.push_back({std::string(between(start_, cursor_))});
  if (as_call) pieces_.back().call = std::move(call_);
  call_ = {};
  start_ = cursor_;
  return enter(State::kText);
}

bool CallSplitter::read_text() {
  const size_t found = buffer_.find(kCallOpen, cursor_);
  cursor_ = found != kNotFound ? found : buffer_.size() - unfinished_marker(rest(), kCallOpen);
  release();
  return take(kCallOpen) && enter(State::kOpened);
}

bool CallSplitter::read_opened() {
  skip_space();
  if (take(kFunctionOpen)) return enter(State::kName);
  if (awaits(kFunctionOpen)) return false;
  if (!take("{")) return release();
  json_depth_ = 1;
  in_json_string_ = false;
  json_marks_ = {cursor_ - 1};
  return enter(State::kJson);
}

bool CallSplitter::read_name(std::string& name, State next) {
  cursor_ = std::min(buffer_.find_first_of("<>\n", cursor_), buffer_.size());
  if (rest().empty()) return false;
  name = between(entered_, cursor_);
  if (name.empty() || !take(">")) return release();
  value_start_ = cursor_;
  return enter(next);
}

bool CallSplitter::read_body() {
  skip_space();
  if (take(kParameterOpen)) {
    call_.parameters.emplace_back();
    return enter(State::kKey);
  }
  if (take(kFunctionClose) || rest().starts_with(kCallClose)) return enter(State::kClosing);
  return !awaits(kParameterOpen) && !awaits(kFunctionClose) && !awaits(kCallClose) && release();
}

bool CallSplitter::read_value() {
  const size_t found = buffer_.find(kParameterClose, cursor_);
  cursor_ = found != kNotFound ? found : buffer_.size() - unfinished_marker(rest(), kParameterClose);
  return take(kParameterClose) && enter(State::kAfterValue);
}

// Values are not escaped. So a closing tag ends one only before another tag, and, if the value has lines of its own,
// only beside a line break.
bool CallSplitter::read_after_value() {
  skip_space();
  bool before_tag = false;
  for (const std::string_view tag : {kAnyParameter, kFunctionClose, kCallClose}) {
    if (awaits(tag)) return false;
    before_tag = before_tag || rest().starts_with(tag);
  }
  std::string_view value = between(value_start_, entered_ - kParameterClose.size());
  const bool beside_break = value.ends_with('\n') || between(entered_, cursor_).find('\n') != kNotFound;
  if (!before_tag || (value.starts_with('\n') && !beside_break)) return enter(State::kValue);
  if (value.starts_with('\n')) value.remove_prefix(1);
  if (value.ends_with('\n')) value.remove_suffix(1);
  call_.parameters.back().text = value;
  return enter(State::kBody);
}

bool CallSplitter::read_json() {
  for (; json_depth_ > 0; ++cursor_) {
    if (rest().empty() || (in_json_string_ && rest() == "\\")) return false;
    const char byte = buffer_[cursor_];
    if (byte == (in_json_string_ ? '\n' : '<')) return release();
    if (byte == '"') in_json_string_ = !in_json_string_;
    if (in_json_string_) {
      if (byte == '\\' && (buffer_[cursor_ + 1] == '"' || buffer_[cursor_ + 1] == '\\')) ++cursor_;
      continue;
    }
    if (json_depth_ == 1 && (byte == ':' || byte == ',' || byte == '}')) json_marks_.push_back(cursor_);
    if (byte == '{' || byte == '[') ++json_depth_;
    if (byte == '}' || byte == ']') --json_depth_;
  }
  return read_json_members() ? enter(State::kClosing) : release();
}

// The arguments are kept as written: to parse and print them would change their numbers.
bool CallSplitter::read_json_members() {
  if (!is_json(between(json_marks_.front(), cursor_))) return false;
  for (size_t mark = 0; mark + 2 < json_marks_.size(); mark += 2) {
    const auto key = decoded_string(trimmed(between(json_marks_[mark] + 1, json_marks_[mark + 1])));
    const std::string_view value = trimmed(between(json_marks_[mark + 1] + 1, json_marks_[mark + 2]));
    if (key == "name" && call_.name.empty()) {
      call_.name = decoded_string(value).value_or("");
    } else if ((key == "arguments" || key == "parameters") && !call_.json_arguments) {
      const std::string& arguments = call_.json_arguments.emplace(decoded_string(value).value_or(std::string(value)));
      if (!trimmed(arguments).starts_with('{') || !is_json(arguments)) return false;
    } else {
      return false;
    }
  }
  return !call_.name.empty();
}

bool CallSplitter::read_closing() {
  skip_space();
  if (awaits(kCallClose)) return false;
  if (!take(kCallClose)) cursor_ = entered_;
  return release(true);
}

}  // namespace volley
