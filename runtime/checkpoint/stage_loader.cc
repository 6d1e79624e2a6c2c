#include "runtime/checkpoint/stage_loader.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <iterator>
#include <mutex>
#include <numeric>
#include <tuple>

#include "base/error.h"
#include "base/shared_tasks.h"
#include "runtime/checkpoint/host_pages.h"
#include "runtime/checkpoint/needed_tensors.h"

namespace volley {
namespace {

constexpr size_t kStagingBudget = 48 * kMiB;  // for all threads together
constexpr size_t kPieceBytes = 2 * kMiB;      // of a matrix, as it is held
constexpr std::string_view kTask = "loading weights";

// One thread's host memory.
struct Staging {
  // Pinned, so that no further copy has to be made while other threads wait for the back end.
  Staging(size_t bytes, Backend& backend) : pages(bytes) { pages.pin(backend, 1); }

  std::span<std::byte> zeros(size_t count) const {
    const std::span<std::byte> bytes = pages.bytes().first(count);
    std::ranges::fill(bytes, std::byte{0});
    return bytes;
  }

  HostPages pages;
  ReadBuffers read;
  std::vector<float> floats;
};

// What one thread reads, converts and uploads at a time.
struct Piece {
  Extent extent;
  size_t staged_bytes = 0;
  std::function<void(Staging&)> load;
};

// Where the rows that the rank holds at `held` lie in the tensor.
std::vector<Range> stored_rows(const TensorSpec& tensor, Range held) {
  std::vector<Range> found;
  int start = 0;
  for (const Range rows : tensor.rows) {
    const int first = std::max(held.first - start, 0);
    const int end = std::min(held.end() - start, rows.count);
    if (first < end) found.push_back({rows.first + first, end - first});
    start += rows.count;
  }
  return found;
}

class StageLoader {
 public:
  StageLoader(const CheckpointReader& reader, const LoadTargets& targets, Backend& backend)
      : reader_(reader), backend_(backend) {
    for (const MatrixLoad& load : targets.stage.matrices) add_pieces(load);
    for (const VectorLoad& load : targets.stage.vectors) add_pieces(load);
    for (const ExpertTarget& target : targets.experts) add_pieces(target);
    std::ranges::sort(pieces_, {}, [](const Piece& piece) { return std::tie(piece.extent.file, piece.extent.offset); });
  }

  void run(int threads, const Progress& progress) {
    size_t total = 0;
    size_t largest = 1;
    for (const Piece& piece : pieces_) {
      total += piece.extent.bytes;
      largest = std::max(largest, piece.staged_bytes);
    }
    std::atomic<size_t> done = 0;
    const auto report = [&] {
      if (progress) progress(kTask, done, total);
    };
    report();
    const int affordable = static_cast<int>(kStagingBudget / (largest + kReadBytes));
    std::vector<Staging> stagings;
    std::generate_n(std::back_inserter(stagings), std::max(std::min(threads, affordable), 1),
                    [&] { return Staging(largest, backend_); });
    share_tasks(pieces_.size(), static_cast<int>(stagings.size()), [&](size_t index, int thread) {
      pieces_[index].load(stagings[thread]);
      done += pieces_[index].extent.bytes;
      if (thread == 0) report();
    });
    report();
  }

 private:
  // A piece is made of whole row groups of the held matrix, so it may take rows from several places in the tensor.
  void add_pieces(const MatrixLoad& load) {
    const size_t group_bytes = load.target.slice(0, kRowGroupSize).bytes();
    const int step = kRowGroupSize * static_cast<int>(std::max<size_t>(kPieceBytes / group_bytes, 1));
    for (int first = 0; first < load.target.rows; first += step) {
      const Matrix target = load.target.slice(first, std::min(step, load.target.rows - first));
      const std::vector<Range> sources = stored_rows(load.tensor, {first, target.rows});
      Extent extent = reader_.locate_rows(load.tensor, sources.front());
      for (const Range rows : std::span(sources).subspan(1))
        extent.bytes += reader_.locate_rows(load.tensor, rows).bytes;
      pieces_.push_back(
          {extent, target.bytes(), [=, this, &load](Staging& staging) { load_rows(load, sources, target, staging); }});
    }
  }

  // The largest piece decides how many threads load, so a table as large as a vision tower's positions is cut up too.
  void add_pieces(const VectorLoad& load) {
    const size_t cols = load.tensor.columns.count;
    const int step = static_cast<int>(std::max<size_t>(kPieceBytes / (cols * sizeof(float)), 1));
    size_t held = 0;
    for (const Range all : load.tensor.rows) {
      for (int first = all.first; first < all.end(); first += step) {
        const Range rows{first, std::min(step, all.end() - first)};
        const std::span<float> target = load.target.subspan(held, rows.count * cols);
        pieces_.push_back({reader_.locate_rows(load.tensor, rows), target.size_bytes(),
                           [=, this, &load](Staging& staging) { load_values(load.tensor, rows, target, staging); }});
        held += target.size();
      }
    }
  }

  void add_pieces(const ExpertTarget& target) {
    const ExpertLoad& load = *target.load;
    for (int expert = 0; expert < target.count(); ++expert) {
      pieces_.push_back({reader_.locate_expert(load, expert), load.pool.layout.weight_bytes(),
                         [=, this, &target](Staging& staging) { load_expert(target, expert, staging); }});
    }
  }

  void load_rows(const MatrixLoad& load, std::span<const Range> sources, const Matrix& target, Staging& staging) {
    const std::span<std::byte> codes = staging.zeros(target.code_bytes());
    staging.floats.resize(target.scale_count());
    const Matrix staged{target.format, target.rows, target.cols, codes.data(), staging.floats.data()};
    // A cut that would split a packed format's chunks leaves plain weights.
    const MatrixFormat whole = load.whole.packed() ? target.format : load.whole;
    int held = 0;
    for (const Range rows : sources) {
      if (target.format.packed()) {
        reader_.read_stored(load.tensor, rows, staging.read, [&](int row, const StoredRows& stored) {
          transcode_rows(stored, load.tensor.columns, staged, held + row);
        });
      } else {
        reader_.read_rows(load.tensor, rows, staging.read, [&](int row, std::span<const float> weights) {
          pack_row(weights, whole, load.tensor.columns, staged, held + row);
        });
      }
      held += rows.count;
    }
    upload(staging.floats, target.scales);
    const std::scoped_lock lock(mutex_);
    send(staging, codes, target.codes);
  }

  void load_values(const TensorSpec& tensor, Range rows, std::span<float> target, Staging& staging) {
    staging.floats.clear();
    reader_.read_rows(tensor, rows, staging.read, [&](int, std::span<const float> values) {
      for (const float value : values.subspan(tensor.columns.first, tensor.columns.count)) {
        if (!std::isfinite(value)) throw BadInput("the value {} is not finite", value);
        staging.floats.push_back(tensor.factor * (tensor.kind == TensorClass::kCentredNorm ? 1 + value : value));
      }
    });
    upload(staging.floats, target.data());
  }

  void load_expert(const ExpertTarget& target, int expert, Staging& staging) {
    const ExpertLoad& load = *target.load;
    if (target.store) return reader_.read_expert(load, expert, staging.read, target.store->experts.slot(expert));
    const int slot = load.pool_slots.first + expert;
    const std::span<std::byte> codes = staging.zeros(load.pool.layout.weight_bytes());
    reader_.read_expert(load, expert, staging.read, codes);
    const std::scoped_lock lock(mutex_);
    send(staging, codes, load.pool.slot(slot).data());
    backend_.admit_experts(load.pool, {slot, 1});
  }

  // The caller holds mutex_. It waits for the copy, so the staging pages can be reused on return.
  void send(const Staging& staging, std::span<const std::byte> codes, std::byte* target) {
    if (staging.pages.mapped() == nullptr) return backend_.upload_bytes(codes, target);
    backend_.copy_bytes(codes, target);
    backend_.wait();
  }

  void upload(const std::vector<float>& values, float* target) {
    if (values.empty()) return;
    const std::scoped_lock lock(mutex_);
    backend_.upload(std::span(values), target);
  }

  const CheckpointReader& reader_;
  Backend& backend_;
  std::vector<Piece> pieces_;
  std::mutex mutex_;  // for the back end
};

}  // namespace

void add_draft_head(ModelSpec& model, const std::optional<DraftSpec>& head, const std::function<void()>& find_tensors) {
  if (!head) return;
  model.draft = head;
  try {
    find_tensors();
    // This throws if a format that was found does not fit its tensor's shape.
    describe_tensors(model);
  } catch (const BadInput& error) {
    model.draft.reset();
    model.draft_problem = error.what();
  }
}

void load_weights(const CheckpointReader& reader, const LoadTargets& targets, Backend& backend, int threads,
                  const Progress& progress) {
  StageLoader(reader, targets, backend).run(threads, progress);
}

void initialise_tables(const ModelSpec& model, const LoadTargets& targets, Backend& backend) {
  const StageMemory& memory = targets.stage;
  if (!memory.rope_frequencies.empty()) backend.upload<float>(model.rope.frequencies, memory.rope_frequencies.data());
  if (!memory.block_gain.empty()) backend.upload<float>(std::array{model.block_gain()}, memory.block_gain.data());
  for (const ExpertTarget& target : targets.experts) {
    const ExpertLoad& load = *target.load;
    std::vector<int32_t> slots(load.slots.size(), kAbsentExpert);
    // An expert cache fills its slots itself, after the load.
    if (!target.store) std::iota(slots.begin(), slots.begin() + load.pool_slots.count, load.pool_slots.first);
    backend.upload<int32_t>(slots, load.slots.data());
  }
  const auto clear_counters = [&](const Layer& layer) {
    const auto* moe = std::get_if<MoeBlock>(&layer.feed_forward);
    if (moe == nullptr) return;
    backend.zero_bytes(std::as_writable_bytes(moe->counters.uses));
    backend.zero_bytes(std::as_writable_bytes(std::span(moe->counters.misses, 1)));
  };
  std::ranges::for_each(memory.layers, clear_counters);
  if (memory.draft) clear_counters(memory.draft->layer);
}

}  // namespace volley
