#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace volley {

struct Parameter {
  std::string name;
  std::string text;
};

// A call as the model wrote it, in either format.
struct WrittenCall {
  std::string name;
  std::vector<Parameter> parameters;
  std::optional<std::string> json_arguments;
};

struct Piece {
  std::string text;  // joined, these are all the input
  std::optional<WrittenCall> call;
};

// Finds the well-formed tool calls in a stream of text, reading each byte a bounded number of times.
class CallSplitter {
 public:
  std::vector<Piece> push(std::string_view text);
  std::vector<Piece> finish();

 private:
  enum class State : uint8_t { kText, kOpened, kName, kBody, kKey, kValue, kAfterValue, kJson, kClosing };

  // Each returns false when it needs more text.
  bool advance();
  bool read_text();
  bool read_opened();
  bool read_name(std::string& name, State next);
  bool read_body();
  bool read_value();
  bool read_after_value();
  bool read_json();
  bool read_closing();

  bool read_json_members();
  std::string_view rest() const { return std::string_view(buffer_).substr(cursor_); }
  std::string_view between(size_t begin, size_t end) const {
    return std::string_view(buffer_).substr(begin, end - begin);
  }
  void skip_space();
  bool take(std::string_view tag);
  bool awaits(std::string_view tag) const { return rest().size() < tag.size() && tag.starts_with(rest()); }
  bool enter(State state);
  // Hands over all before the cursor, as text or as the call.
  bool release(bool as_call = false);

  State state_ = State::kText;
  std::string buffer_;
  size_t start_ = 0;  // of what has not been handed over
  size_t cursor_ = 0;
  size_t entered_ = 0;  // the cursor when the state began
  size_t value_start_ = 0;
  WrittenCall call_;
  std::vector<Piece> pieces_;

  int json_depth_ = 0;
  bool in_json_string_ = false;
  std::vector<size_t> json_marks_;  // the braces, colons and commas of the outermost object
};

}  // namespace volley
