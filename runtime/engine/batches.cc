#include "runtime/engine/batches.h"

#include <algorithm>

namespace volley {

Batch device_batch(const Activations& buffers, int rows, int max_length) {
  const int segments = std::min(rows, buffers.pages.rows);
  return {buffers.rows.first(rows), buffers.segments.first(segments), buffers.pages.first(segments), max_length,
          buffers.shifts.first(buffers.shifts.empty() ? 0 : rows)};
}

DraftChains device_chains(const Activations& buffers, const Head& head, const DraftHead& draft, int count) {
  return {.chains = draft.chains.first(count),
          .samples = head.samples,
          .shifts_ahead = draft.shifts_ahead,
          .rows = buffers.rows,
          .segments = buffers.segments,
          .shifts = buffers.shifts,
          .requests = draft.requests};
}

void Uploads::add_rows(const Activations& buffers, std::span<const BatchRow> rows, std::vector<Segment> segments) {
  segments.resize(std::min(rows.size(), buffers.segments.size()));
  add(rows, buffers.rows.data());
  add<Segment>(segments, buffers.segments.data());
}

void Uploads::send(Backend& backend) {
  backend.upload_together(uploads_);
  uploads_.clear();
  sources_.clear();
}

std::vector<Batch> upload_halves(const RowSharing& sharing, const Batch& batch, std::span<const BatchRow> rows,
                                 std::span<const Segment> segments, Backend& backend) {
  const int cut = first_half_rows(batch.size(), sharing.ranks);
  if (segments[rows[cut].segment].tentative != 0) return {};
  std::vector<BatchRow> new_rows;
  std::vector<Segment> new_segments;
  std::vector<Batch> halves;
  for (const Range own : {Range{0, cut}, Range{cut, batch.size() - cut}}) {
    const Range of_step{rows[own.first].segment, rows[own.end() - 1].segment + 1 - rows[own.first].segment};
    const auto part = [&](auto all) { return all.empty() ? all : all.subspan(own.first, own.count); };
    halves.push_back({.rows = part(sharing.half_rows),
                      .segments = sharing.half_segments.subspan(new_segments.size(), of_step.count),
                      .pages = batch.pages.slice(of_step.first, of_step.count),
                      .max_length = length_of(part(rows)),
                      .shifts = part(batch.shifts),
                      .image_rows = part(batch.image_rows),
                      .most_segment_rows = batch.most_segment_rows});
    for (const BatchRow& row : part(rows)) new_rows.push_back({row.token, row.position, row.segment - of_step.first});
    for (Segment segment : segments.subspan(of_step.first, of_step.count)) {
      const int first = std::max(segment.first_row, own.first);
      segment.rows = std::min(segment.first_row + segment.rows, own.end()) - first;
      segment.first_position = rows[first].position;
      segment.first_row = first - own.first;
      new_segments.push_back(segment);
    }
  }
  Uploads uploads;
  uploads.add<BatchRow>(new_rows, sharing.half_rows.data());
  uploads.add<Segment>(new_segments, sharing.half_segments.data());
  uploads.send(backend);
  return halves;
}

int length_of(std::span<const BatchRow> rows) { return std::ranges::max(rows, {}, &BatchRow::position).position + 1; }

GraphBuckets::GraphBuckets(Backend& backend, int most, int context, const Work& work) : work_(work) {
  for (int count = 1; count <= most; ++count) {
    graphs_.push_back(backend.capture([work, count, context] { work(count, context); }));
  }
}

void GraphBuckets::run(int count, int max_length) const {
  if (count == 0) return;
  if (has_graph(count)) return graphs_[count - 1].replay();
  work_(count, max_length);
}

}  // namespace volley
