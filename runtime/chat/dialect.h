#pragma once

#include <array>
#include <string_view>

#include "runtime/chat/markup.h"
#include "runtime/text/chat_template.h"

namespace volley {

inline constexpr std::array<std::string_view, 6> kEfforts = {"minimal", "low", "medium", "high", "xhigh", "max"};

// What a chat template takes, as found by rendering small chats with it.
struct Dialect {
  CallFormat call_format = CallFormat::kNone;
  bool takes_late_system = false;
  bool needs_user = false;
  std::array<std::string_view, kEfforts.size()> efforts = kEfforts;  // for each, the nearest that it takes
};

Dialect find_dialect(const ChatTemplate& chat_template);

}  // namespace volley
