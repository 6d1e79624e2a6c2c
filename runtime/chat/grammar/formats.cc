#include <map>

#include "runtime/chat/grammar/regex.h"

namespace volley::grammar {
namespace {

std::map<std::string_view, std::string> known_formats() {
  const std::string year = R"((\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000))";
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date = "(" + year + "-" + day + R"(|(\d\d)" + fourth + "|" + fourth + "00)-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  const std::string clock = R"(T(\d{1,9}H(\d{1,9}M(\d{1,9}S)?)?|\d{1,9}M(\d{1,9}S)?|\d{1,9}S))";
  const std::string days = R"((\d{1,9}Y(\d{1,9}M(\d{1,9}D)?)?|\d{1,9}M(\d{1,9}D)?|\d{1,9}D))";

  // These lengths keep a name within its 253 characters.
  const std::string label = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?";
  const std::string host = "(" + label + R"(\.){0,5})" + label;
  const std::string atom = R"([\w%+'-]+)";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string group = hex + "{1,4}";
  const auto groups = [&](int most) {
    return most == 0 ? "" : "(" + group + "(:" + group + "){0," + std::to_string(most - 1) + "})?";
  };
  std::string ipv6 = "(" + group + ":){7}" + group;
  for (int before = 0; before <= 7; ++before)
    ipv6.append("|").append(groups(before)).append("::").append(groups(7 - before));
  const std::string in_path = R"(([\w.~!$&'()*+,;=:@-]|%)" + hex + "{2})";
  const std::string in_query = "(" + in_path + "|[/?])*";
  const std::string uri = "[a-z][a-z0-9+.-]{0,15}:(//" + host + R"((:\d{1,5})?|)" + in_path + "+)(/" + in_path +
                          R"(*)*(\?)" + in_query + ")?(#" + in_query + ")?";
  return {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", "P(" + days + "(" + clock + ")?|" + clock + R"(|\d{1,9}W))"},
      {"hostname", host},
      {"email", atom + R"((\.)" + atom + ")*@(" + label + R"(\.){1,5}[A-Za-z]{2,24})"},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"ipv6", ipv6},
      {"uuid", hex + "{8}(-" + hex + "{4}){3}-" + hex + "{12}"},
      {"uri", uri},
  };
}

}  // namespace

std::optional<std::string> regex_of_format(std::string_view format) {
  static const std::map<std::string_view, std::string> formats = known_formats();
  const auto found = formats.find(format);
  return found == formats.end() ? std::nullopt : std::optional("^(" + found->second + ")$");
}

}  // namespace volley::grammar
