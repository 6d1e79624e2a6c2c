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

int length_of(std::span<const BatchRow> rows) { return std::ranges::max(rows, {}, &BatchRow::position).position + 1; }

GraphBuckets::GraphBuckets(Backend& backend, int most, int context, const Work& work) : work_(work) {
  for (int count = 1; count <= std::min(most, kMostGraphs); ++count) {
    graphs_.push_back(backend.capture([work, count, context] { work(count, context); }));
  }
}

void GraphBuckets::run(int count, int max_length) const {
  if (count == 0) return;
  if (has_graph(count)) return graphs_[count - 1].replay();
  work_(count, max_length);
}

}  // namespace volley
