#pragma once

#include <curl/curl.h>
#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/error.h"

namespace volley {

// One request to a port of the loopback address, by libcurl. It advances only within a call; destroying it hangs up.
class HttpExchange {
 public:
  HttpExchange(int port, const std::string& path, std::optional<std::string> sent = {},
               const std::vector<std::string>& headers = {}, const char* method = nullptr)
      : sent_(std::move(sent)) {
    const auto append = +[](const char* bytes, size_t /*one*/, size_t count, std::string* text) {
      text->append(bytes, count);
      return count;
    };
    for (const std::string& header : headers) headers_.reset(curl_slist_append(headers_.release(), header.c_str()));
    CURL* easy = easy_.get();
    curl_easy_setopt(easy, CURLOPT_URL, fmt::format("http://127.0.0.1:{}{}", port, path).c_str());
    curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, method);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, append);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, &body);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, append);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, &head);
    if (sent_) {
      curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE, static_cast<long>(sent_->size()));
      curl_easy_setopt(easy, CURLOPT_POSTFIELDS, sent_->data());
    }
    curl_multi_add_handle(multi_.get(), easy);
  }
  ~HttpExchange() { curl_multi_remove_handle(multi_.get(), easy_.get()); }

  // A Failure if the response ends first.
  void advance_until(const std::function<bool()>& holds) {
    wait_until([&] { return !advance() || holds(); }, kPatience, "a response to get further");
    if (!holds()) throw Failure("the response ended early: {}{}", head, body);
  }
  void wait_for(std::string_view text) {
    advance_until([&] { return body.find(text) != std::string::npos; });
  }
  // The status, or 0 if the response did not come or broke off.
  int finish() {
    wait_until([&] { return !advance(); }, kPatience, "a response to end");
    int left = 0;
    const CURLMsg* done = curl_multi_info_read(multi_.get(), &left);
    if (done != nullptr && done->data.result == CURLE_OK)
      curl_easy_getinfo(easy_.get(), CURLINFO_RESPONSE_CODE, &status_);
    return static_cast<int>(status_);
  }

  nlohmann::ordered_json json() {
    finish();
    return nlohmann::ordered_json::parse(body);
  }
  // Those of a stream, which must end properly.
  std::vector<nlohmann::ordered_json> events() {
    if (finish() != 200 || !body.ends_with("\n\ndata: [DONE]\n\n")) throw Failure("a broken stream: {}{}", head, body);
    std::vector<nlohmann::ordered_json> found;
    std::istringstream lines(body);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("data: {")) found.push_back(nlohmann::ordered_json::parse(line.substr(line.find('{'))));
    }
    return found;
  }

  std::string head;
  std::string body;

 private:
  static constexpr Seconds kPatience{100};

  bool advance() {
    int running = 0;
    curl_multi_perform(multi_.get(), &running);
    if (running > 0) curl_multi_poll(multi_.get(), nullptr, 0, 2, nullptr);
    return running > 0;
  }

  std::optional<std::string> sent_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_{curl_multi_init(), curl_multi_cleanup};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy_{curl_easy_init(), curl_easy_cleanup};
  long status_ = 0;
};

}  // namespace volley
