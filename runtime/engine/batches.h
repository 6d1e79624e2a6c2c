#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "model/memory/stage_memory.h"

// What the passes of a stage share: their batch on the device, and their CUDA graphs.
namespace volley {

// The stage's batch buffers, as a pass of `rows` rows sees them.
Batch device_batch(const Activations& buffers, int rows, int max_length);

// The batch buffers again, as the first `count` chains of drafts write them.
DraftChains device_chains(const Activations& buffers, const Head& head, const DraftHead& draft, int count);

// Gathers small uploads, which cost a GPU less together. Their targets must not overlap.
class Uploads {
 public:
  template <class T>
  void add(std::span<const T> source, T* target) {
    const std::span<const std::byte> bytes = std::as_bytes(source);
    uploads_.push_back({sources_.emplace_back(bytes.begin(), bytes.end()), reinterpret_cast<std::byte*>(target)});
  }
  void add_rows(const Activations& buffers, std::span<const BatchRow> rows, std::vector<Segment> segments);
  // This also orders the queue: no kernel after the uploads starts early, beside one before them.
  void send(Backend& backend);

 private:
  std::deque<std::vector<std::byte>> sources_;
  std::vector<Upload> uploads_;
};

// Cuts `batch`, whose rows and segments these are, into two halves. It gives none if that would cut a window of drafts.
std::vector<Batch> upload_halves(const RowSharing& sharing, const Batch& batch, std::span<const BatchRow> rows,
                                 std::span<const Segment> segments, Backend& backend);

// One more than the highest position among `rows`.
int length_of(std::span<const BatchRow> rows);

// Work whose launches depend only on a count. Each count up to a limit is captured once as a CUDA graph and replayed.
class GraphBuckets {
 public:
  // Every position is below `max_length`.
  using Work = std::function<void(int count, int max_length)>;

  GraphBuckets() = default;
  // Captures a graph for each count up to `most`, each valid for any position below `context`.
  GraphBuckets(Backend& backend, int most, int context, const Work& work);

  bool has_graph(int count) const { return count <= std::ssize(graphs_); }
  void run(int count, int max_length) const;
  int launches(int count) const { return graphs_.at(count - 1).launches; }

 private:
  Work work_;
  std::vector<Graph> graphs_;  // [count - 1]
};

}  // namespace volley
