#include "runtime/checkpoint/json_walk.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"

namespace volley {
namespace {

using Json = nlohmann::json;
using Kind = JsonValue::Kind;

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxKeyBytes = 1024;
constexpr size_t kMaxQuotedBytes = 200;

class Walker final : public Json::json_sax_t {
 public:
  Walker(std::string_view origin, const JsonVisitor& visit) : origin_(origin), visit_(visit) {}

  bool null() override { return scalar({}); }
  bool boolean(bool) override { return scalar({}); }
  bool number_integer(int64_t) override { return scalar({}); }
  bool number_unsigned(uint64_t value) override { return scalar({.kind = Kind::kCount, .count = value}); }
  bool number_float(double, const std::string&) override { return scalar({}); }
  bool string(std::string& value) override { return scalar({.kind = Kind::kText, .text = value}); }
  bool binary(Json::binary_t&) override { return scalar({}); }
  bool start_object(size_t) override { return enter(); }
  bool end_object() override { return leave(Kind::kObject); }
  bool start_array(size_t) override {
    require_enclosing_object();
    return enter();
  }
  bool end_array() override { return leave(Kind::kArray); }

  bool key(std::string& name) override {
    if (name.size() > kMaxKeyBytes) {
      throw BadInput("{} has a name of {} bytes; the limit is {}", origin_, name.size(), kMaxKeyBytes);
    }
    path_[depth_ - 1] = name;
    return true;
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    throw BadInput("{} is not valid JSON: {}", origin_, std::string_view(error.what()).substr(0, kMaxQuotedBytes));
  }

 private:
  void require_enclosing_object() const {
    if (depth_ == 0) throw BadInput("{} must be a JSON object", origin_);
  }
  bool scalar(const JsonValue& value) {
    require_enclosing_object();
    visit_(std::span(path_).first(depth_), value);
    return true;
  }
  bool enter() {
    if (depth_ == kMaxDepth) throw BadInput("{} is nested more than {} levels deep", origin_, kMaxDepth);
    path_[depth_++].clear();
    return true;
  }
  bool leave(Kind kind) {
    visit_(std::span(path_).first(--depth_), {.kind = kind});
    return true;
  }

  std::string_view origin_;
  const JsonVisitor& visit_;
  std::vector<std::string> path_{kMaxDepth};
  size_t depth_ = 0;
};

}  // namespace

void walk_json(std::string_view text, std::string_view origin, const JsonVisitor& visit) {
  Walker walker(origin, visit);
  Json::sax_parse(text.begin(), text.end(), &walker);
}

}  // namespace volley
