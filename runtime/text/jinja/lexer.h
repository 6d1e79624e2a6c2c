#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace volley::jinja {

enum class TokenKind { kText, kPrintBegin, kTagBegin, kClose, kName, kString, kInteger, kFloat, kSymbol, kEnd };

struct Token {
  TokenKind kind = TokenKind::kEnd;
  std::string text;  // of a string, without its quotes and escapes
  int line = 0;
};

// With trim_blocks and lstrip_blocks; the last token is kEnd. `line` follows along, and so says where a BadInput is.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace volley::jinja
