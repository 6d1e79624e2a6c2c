#include "tests/kernels/sequences.h"

#include <algorithm>

#include "kernels/gemv_shape.h"

namespace volley {
namespace {

std::vector<int> longest_lengths(const Schedule& schedule) {
  std::vector<int> lengths{schedule.first_position};
  std::vector<int> longest = lengths;
  for (const std::vector<Stretch>& step : schedule.steps) {
    for (const Stretch& stretch : step) {
      lengths.resize(std::max<size_t>(lengths.size(), stretch.sequence + 1));
      longest.resize(lengths.size());
      int& length = lengths[stretch.sequence];
      length = (stretch.restart ? 0 : length) + stretch.rows;
      longest[stretch.sequence] = std::max(longest[stretch.sequence], length);
    }
  }
  return longest;
}

}  // namespace

Schedule varied_schedule() {
  return {{{{0, 1}},
           {{0, 1}},
           {{0, 2}},
           {{0, 3}},
           {{0, 8}},
           {{0, 16}},
           {{0, 17}},
           {{0, 37}},
           {{0, 130}},
           {{0, 1}},
           {{1, 1}, {0, 1}, {2, 37}},
           {{2, 1}, {1, 2}, {0, 3}},
           {{0, 1}, {1, 1}, {2, 1}},
           {{3, 64}, {1, 65}, {0, 2, true}},
           {{3, 5}, {1, 1}, {2, 5}, {0, 2}},
           {{0, 1}, {3, 1}}}};
}

Schedule crowded_schedule() {
  Schedule schedule;
  for (const auto& [sequences, most_rows] : {std::pair{40, 70}, {40, 1}, {17, 1}, {9, 5}, {3, 16}, {40, 2}}) {
    std::vector<Stretch>& step = schedule.steps.emplace_back();
    for (int sequence = 0; sequence < sequences; ++sequence)
      step.push_back({sequence, most_rows - sequence % most_rows});
  }
  return schedule;
}

Schedule short_schedule() { return {{{{0, 3}}, {{0, 1}}, {{1, 9}, {0, 1}}, {{0, 2}, {1, 1}}}}; }

Schedule replay_schedule() {
  Schedule schedule{{{{0, 3}}, {{1, 2}, {0, 1}}, {{0, 1}, {2, 1}, {1, 1}}}, 0, 1000};
  schedule.steps.insert(schedule.steps.end(), 24, {{0, 3}});
  schedule.steps.push_back({{2, 1}, {0, 1}, {1, 1, true}});
  return schedule;
}

Sequences::Sequences(Twin& twin, Schedule schedule) : twin_(twin), schedule_(std::move(schedule)) {
  const std::vector<int> lengths = longest_lengths(schedule_);
  schedule_.max_length = std::max(schedule_.max_length, *std::max_element(lengths.begin(), lengths.end()));
  positions_.resize(lengths.size());
  positions_[0] = schedule_.first_position;
  slots_ = twin.shuffled(static_cast<int>(lengths.size()) + 1);

  pages_ = 1;
  for (const int length : lengths) pages_ += ceil_div(length, kPageTokens);
  const std::vector<int32_t> order = twin.shuffled(pages_);
  auto next_page = order.begin();
  for (const int length : lengths) {
    // Entries past the end name the page that is never written.
    std::vector<int32_t>& table = page_tables_.emplace_back(ceil_div(schedule_.max_length, kPageTokens), order.back());
    for (int i = 0; i < ceil_div(length, kPageTokens); ++i) table[i] = *next_page++;
  }
}

bool Sequences::advance() {
  if (next_step_ == schedule_.steps.size()) return false;
  const std::vector<Stretch>& step = schedule_.steps[next_step_++];
  std::vector<BatchRow> rows;
  std::vector<Segment> segments;
  std::vector<int32_t> pages;
  kept_.clear();
  for (const Stretch& stretch : step) {
    int& position = positions_[stretch.sequence];
    if (stretch.restart) position = 0;
    const auto segment = static_cast<int32_t>(segments.size());
    segments.push_back({static_cast<int32_t>(rows.size()), stretch.rows, position, slots_[stretch.sequence],
                        stretch.kept < 0 ? 0 : 1});
    if (stretch.kept > 0) kept_.push_back({0, stretch.kept, position, slots_[stretch.sequence]});
    for (int i = 0; i < stretch.rows; ++i) rows.push_back({0, position + i, segment});
    position += stretch.kept < 0 ? stretch.rows : stretch.kept;
    pages.insert(pages.end(), page_tables_[stretch.sequence].begin(), page_tables_[stretch.sequence].end());
  }
  const int entries = static_cast<int>(std::min(rows.size(), positions_.size()));
  const int table_length = static_cast<int>(page_tables_[0].size());
  segments.resize(entries);
  pages.resize(static_cast<size_t>(entries) * table_length);
  batch_ = {twin_.array("batch rows", rows),
            twin_.array("batch segments", segments),
            {twin_.array("batch pages", pages).data(), entries, table_length, table_length},
            schedule_.max_length};
  // As in the engine, only a step that is too large for a graph tells more than its size.
  if (batch_.size() > kFewRows) batch_.most_segment_rows = std::ranges::max(step, {}, &Stretch::rows).rows;
  return true;
}

std::string Sequences::describe_step() const {
  std::string text = "step " + std::to_string(next_step_ - 1) + ", max_length " + std::to_string(batch_.max_length);
  for (const Segment& segment : batch_.segments) {
    if (segment.rows == 0) continue;
    text += " [" + std::to_string(segment.rows) + " rows at " + std::to_string(segment.first_position) + ", slot " +
            std::to_string(segment.slot) + "]";
  }
  return text;
}

}  // namespace volley
