#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace volley {

// Passes text on up to the first stop string, and holds back what could become one.
class StopFilter {
 public:
  explicit StopFilter(const std::vector<std::string>& stops);

  std::string push(std::string_view text);
  // What was held back. No stop string reaches across this point.
  std::string flush();
  bool stopped() const { return stopped_; }

 private:
  // Knuth, Morris and Pratt.
  struct Search {
    std::string stop;
    std::vector<size_t> fallback;  // for each size of a partial match, the next smaller one
    size_t matched = 0;

    size_t advanced(size_t size, char byte) const;
  };

  std::vector<Search> searches_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace volley
