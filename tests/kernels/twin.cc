#include "tests/kernels/twin.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/scratch/workspace.h"

namespace volley {
namespace {

// NaN in FP32 and FP16, and -1 as an index.
constexpr int kPoison = 0xFF;

float deviation_for(float gain, int inputs) { return gain / std::sqrt(static_cast<float>(inputs)); }

}  // namespace

Matrix Twin::Side::operator()(const Matrix& matrix) const {
  return {matrix.format, matrix.rows, matrix.cols, (*this)(matrix.codes), (*this)(matrix.scales)};
}

FeedForwardWeights Twin::Side::operator()(const FeedForwardWeights& weights) const {
  return {(*this)(weights.gate), (*this)(weights.up), (*this)(weights.down)};
}

ExpertPool Twin::Side::operator()(const ExpertPool& pool) const {
  return {pool.layout, (*this)(pool.base), pool.slots};
}

History Twin::Side::operator()(const History& history) const {
  return {(*this)(history.data), history.length, history.width};
}

Batch Twin::Side::operator()(const Batch& batch) const {
  return {.rows = (*this)(batch.rows),
          .segments = (*this)(batch.segments),
          .pages = (*this)(batch.pages),
          .max_length = batch.max_length,
          .shifts = (*this)(batch.shifts),
          .most_segment_rows = batch.most_segment_rows};
}

Twin::Twin(std::unique_ptr<Backend> tested, bool rounds_operands)
    : tested_(std::move(tested)), rounds_operands_(rounds_operands) {}

double Twin::noise(int roundings) const {
  constexpr double kRoundingDeviation = 0.43 * 0x1p-11;  // relative, over evenly spread logarithms
  return kSingleNoise + (rounds_operands_ ? 8 * kRoundingDeviation * std::sqrt(roundings) : 0);
}

void Twin::start_case(bool skewed) {
  first_run_ = {};
  buffers_.clear();
  skewed_ = skewed;
  replays_first_run_ = false;
}

std::byte* Twin::add(const std::string& name, const Geometry& geometry, bool weights) {
  if (geometry.bytes() == 0) return nullptr;
  Buffer& buffer = buffers_[name];
  if (weights || buffer.geometry != geometry) {
    if (first_run_.replay) throw Failure("the test moves \"{}\" after the graph was captured", name);
    buffer = {geometry, weights, reference_->allocate(geometry.bytes())};
  }
  std::byte* data = buffer.reference.bytes().data();
  std::memset(data, kPoison, geometry.bytes());
  return data + geometry.offset * geometry.element_bytes();
}

void* Twin::translate(const void* pointer, const Backend& side) const {
  if (pointer == nullptr) return nullptr;
  for (const auto& [name, buffer] : buffers_) {
    const std::span<std::byte> bytes = buffer.reference.bytes();
    const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(bytes.data());
    if (offset < bytes.size()) return (&side == tested_.get() ? buffer.tested.bytes() : bytes).data() + offset;
  }
  throw Failure("the test uses memory that is in none of its buffers");
}

Rows<float> Twin::output(const std::string& name, int rows, int cols) {
  const Geometry geometry{Element::kFloat, rows, cols, skewed_ ? (cols + 1) | 1 : cols, skewed_ ? 1 : 0};
  return {reinterpret_cast<float*>(add(name, geometry, false)), rows, cols, geometry.stride};
}

Rows<float> Twin::input(const std::string& name, int rows, int cols, float deviation) {
  const Rows<float> values = output(name, rows, cols);
  for (int row = 0; row < rows; ++row) randomize(values.row(row), 0, deviation);
  return values;
}

std::span<float> Twin::parameter(const std::string& name, int count, float mean, float deviation) {
  const std::span<float> values = table<float>(name, 1, count).flat();
  randomize(values, mean, deviation);
  return values;
}

History Twin::history(const std::string& name, int slots, int length, int width) {
  return {table<float>(name, slots * length, width).data, length, width};
}

Matrix Twin::matrix(const std::string& name, MatrixFormat format, int rows, int cols, float gain) {
  Matrix result{format, rows, cols};
  const int row_bytes = static_cast<int>(result.row_bytes());
  const int scales = result.scales_per_row();
  result.codes =
      add(name, {Element::kByte, format.packed() ? round_up(rows, kRowGroupSize) : rows, row_bytes, row_bytes}, true);
  result.scales = reinterpret_cast<float*>(add(name + " scales", {Element::kFloat, rows, scales, scales}, true));
  reference_->generate(result, next_key(), deviation_for(gain, cols));
  return result;
}

FeedForwardWeights Twin::feed_forward_weights(MatrixFormat format, int hidden, int width) {
  return {matrix("gate", format, width, hidden), matrix("up", format, width, hidden),
          matrix("down", format, hidden, width)};
}

ExpertPool Twin::pool(const ExpertLayout& layout, int slots) {
  const int slot_bytes = static_cast<int>(layout.slot_bytes());
  const ExpertPool result{layout, add("pool", {Element::kByte, slots, slot_bytes, slot_bytes}, true), slots};
  reference_->generate(result, next_key(), {deviation_for(1, layout.hidden), deviation_for(1, layout.width)});
  reference_->admit_experts(result, {0, slots});
  return result;
}

void Twin::randomize(std::span<float> values, float mean, float deviation) {
  const uint64_t key = next_key();
  for (size_t i = 0; i < values.size(); ++i) values[i] = mean + generated_weight(key, i, deviation);
}

void Twin::randomize(std::span<Half> values) {
  const uint64_t key = next_key();
  for (size_t i = 0; i < values.size(); ++i) values[i] = to_half(generated_weight(key, i, 1));
}

int Twin::random_below(int limit) { return static_cast<int>(next_key() % limit); }

std::vector<int32_t> Twin::shuffled(int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(values[i], values[random_below(i + 1)]);
  return values;
}

void Twin::prepare_buffers() {
  for (auto& [name, buffer] : buffers_) {
    const std::span<const std::byte> bytes = buffer.reference.bytes();
    if (buffer.tested.bytes().empty()) {
      buffer.tested = tested_->allocate(bytes.size());
      if (buffer.weights) tested_->upload_bytes(bytes, buffer.tested.bytes().data());
    }
    if (!buffer.weights) buffer.start.assign(bytes.begin(), bytes.end());
  }
}

void Twin::prepare_workspace(size_t scratch_bytes) {
  const std::vector<std::byte> poison(workspace_bytes(scratch_bytes), std::byte{kPoison});
  workspace_ = tested_->allocate(poison.size());
  tested_->upload_bytes(poison, workspace_.bytes().data());
  tested_->use_workspace(workspace_.bytes().first(poison.size()));
}

void Twin::send_start() {
  for (auto& [name, buffer] : buffers_) {
    if (!buffer.weights) tested_->upload_bytes(buffer.start, buffer.tested.bytes().data());
  }
}

void Twin::fetch_results() {
  for (auto& [name, buffer] : buffers_) {
    buffer.result.resize(buffer.start.size());
    if (!buffer.weights) tested_->download_bytes(buffer.tested.bytes().data(), buffer.result);
  }
}

Graph Twin::capture(const Work& work) {
  return tested_->capture([work, side = Side(*this, *tested_)] { work(side); });
}

std::string Twin::compare_with_reference(const std::vector<TwinOutput>& outputs) const {
  std::string report;
  for (const auto& [name, buffer] : buffers_) {
    if (buffer.weights) continue;
    const auto listed = std::ranges::find(outputs, name, &TwinOutput::name);
    const TwinOutput output = listed == outputs.end() ? TwinOutput{} : *listed;
    const std::string differences = describe_differences(
        buffer.geometry, buffer.result.data(), buffer.reference.bytes().data(), output.tolerance, output.axes);
    if (!differences.empty()) report.append("  ").append(name).append(": ").append(differences);
  }
  return report;
}

std::string Twin::compare_replay(const Work& work) {
  const Graph graph = capture(work);
  send_start();
  graph.replay();
  std::string report;
  for (const auto& [name, buffer] : buffers_) {
    if (buffer.weights) continue;
    const std::vector<std::byte> again = tested_->download(buffer.tested.bytes().first(buffer.result.size()));
    const std::string differences = describe_differences(buffer.geometry, again.data(), buffer.result.data(), {}, {});
    if (!differences.empty())
      report.append("  replay against first run, ").append(name).append(": ").append(differences);
  }
  return report;
}

std::string Twin::run(size_t scratch_bytes, const std::vector<TwinOutput>& outputs, const Work& work) {
  prepare_buffers();
  work(Side(*this, *reference_));
  if (!first_run_.replay) prepare_workspace(scratch_bytes);
  tested_->forget_kernels_run();
  std::string report;
  try {
    if (replays_first_run_ && !first_run_.replay) first_run_ = capture(work);
    send_start();
    replays_first_run_ ? first_run_.replay() : work(Side(*this, *tested_));
    fetch_results();
    report = compare_with_reference(outputs);
    if (report.empty() && !replays_first_run_) report = compare_replay(work);
  } catch (const Error& error) {
    // If the device is lost, the next run throws from outside this block and ends the test.
    report = std::string("  thrown: ") + error.what() + "\n";
  }
  if (report.empty()) return report;
  report += "  kernels:";
  for (const std::string& kernel : tested_->kernels_run()) report.append(" ").append(kernel);
  return report;
}

bool has_clear_cut(std::span<const float> scores, int kept, float margin) {
  if (kept >= std::ssize(scores)) return true;
  std::vector<float> sorted(scores.begin(), scores.end());
  std::ranges::sort(sorted, std::greater{});
  const float last = sorted[kept - 1];
  if (sorted[kept] != last) return last - sorted[kept] > margin;
  return std::ranges::all_of(sorted, [&](float score) { return score == last || std::abs(score - last) > margin; });
}

}  // namespace volley
