#include "launch/console.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/bytes.h"
#include "base/deadline.h"
#include "parallel/activity.h"

namespace volley {

void notice(std::string_view text) { std::fputs(fmt::format("volley: {}\n", text).c_str(), stderr); }

Output::Output() : file_(opened(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "standard output")) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
}

ProgressDisplay::ProgressDisplay(std::string label)
    : label_(std::move(label)), as_bar_(label_.empty() && isatty(STDERR_FILENO) != 0) {}

Progress ProgressDisplay::callback() {
  return [this](std::string_view task, size_t done, size_t total) {
    note_progress();
    update(task, done, total);
  };
}

void ProgressDisplay::update(std::string_view task, size_t done, size_t total) {
  const Clock::time_point now = Clock::now();
  if (task != task_ || done < first_done_) {
    end_bar();
    task_ = task;
    first_done_ = done;
    started_ = last_shown_ = now;
  }
  const bool finished = done >= total;
  if (finished ? !unfinished_ : now - last_shown_ < Seconds{as_bar_ ? 0.1 : 3.0}) return;
  last_shown_ = now;
  unfinished_ = !finished;

  const auto rate = static_cast<size_t>(static_cast<double>(done - first_done_) / Seconds(now - started_).count());
  const std::string figures =
      fmt::format("{} of {}, {}/s", format_bytes(done), format_bytes(total), format_bytes(rate));
  if (!as_bar_) return notice(fmt::format("{}{}: {}", label_, task, figures));
  // It must fit 80 columns, or each redrawing would take a new line.
  constexpr size_t kWidth = 14;
  const std::string bar(finished ? kWidth : kWidth * done / total, '#');
  std::fputs(fmt::format("\r{:.22} [{:<{}}] {}\x1b[K{}", task, bar, kWidth, figures, finished ? "\n" : "").c_str(),
             stderr);
}

void ProgressDisplay::end_bar() {
  if (as_bar_ && unfinished_) std::fputc('\n', stderr);
  unfinished_ = false;
}

}  // namespace volley
