#include "tests/kernels/awq_m1/layer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace volley {
namespace {

size_t element_bytes(ElementType type) { return type == ElementType::kUint8 ? 1 : type == ElementType::kF16 ? 2 : 4; }

std::span<Half> halves(const Array& array) {
  return {static_cast<Half*>(array.data), static_cast<size_t>(array.shape[0] * array.shape[1])};
}

template <class T>
void upload(Backend& backend, const std::vector<T>& values, void* target) {
  backend.upload<T>(values, static_cast<T*>(target));
}

}  // namespace

void AwqM1Test::SetUp() {
  if (GetParam() == "host") {
    backend_ = make_reference_backend();
    return;
  }
  const GpuSurvey survey = survey_gpus();
  if (survey.gpus.empty()) GTEST_SKIP() << survey.why_none;
  backend_ = make_cuda_backend(0, Seconds{60});
}

INSTANTIATE_TEST_SUITE_P(Backends, AwqM1Test, testing::Values("host", "cuda"),
                         [](const auto& instance) { return instance.param; });

M1Layer::M1Layer(Backend& backend, const LayerShape& shape) : backend_(&backend), shape_(shape) {
  op_.input = allocate(ElementType::kF16, {1, shape.hidden});
  op_.w13 = allocate_bank(shape.hidden, 2 * shape.width);
  op_.w2 = allocate_bank(shape.width, shape.hidden);
  op_.expert_ids = allocate(ElementType::kInt32, {1, shape.top_k});
  op_.route_weights = allocate(ElementType::kF32, {1, shape.top_k});
  op_.intermediate = allocate(ElementType::kF16, {shape.top_k, shape.width});
  op_.output = allocate(ElementType::kF16, {1, shape.hidden});
}

Array M1Layer::allocate(ElementType type, std::vector<int64_t> shape) {
  size_t bytes = element_bytes(type);
  for (const int64_t size : shape) bytes *= size;
  return contiguous_array(memory_.emplace_back(backend_->allocate(bytes)).bytes().data(), type, std::move(shape),
                          device());
}

AwqArrays M1Layer::allocate_bank(int inputs, int outputs) {
  const int groups = inputs / shape_.group;
  return {allocate(ElementType::kInt32, {shape_.slots, inputs, outputs / 8}),
          shape_.metadata_bytes == 3 ? allocate(ElementType::kUint8, {shape_.slots, groups, outputs, 3})
                                     : allocate(ElementType::kInt32, {shape_.slots, groups, outputs})};
}

void M1Layer::place(int slot, const contract::Quantized& matrix, const AwqArrays& bank) {
  const auto put = [&](const std::vector<std::byte>& bytes, const Array& array) {
    upload(*backend_, bytes, static_cast<std::byte*>(array.data) + slot * bytes.size());
  };
  put(matrix.tiled_codes(), bank.codes);
  put(matrix.metadata(shape_.metadata_bytes), bank.metadata);
}

void M1Layer::place(int slot, const contract::Expert& expert) {
  experts_[slot] = &expert;
  place(slot, expert.w13, op_.w13);
  place(slot, expert.w2, op_.w2);
}

void M1Layer::use_slot_table(const std::vector<int32_t>& table) {
  if (table.size() != table_.size()) op_.slot_table = allocate(ElementType::kInt32, {std::ssize(table)});
  table_ = table;
  upload(*backend_, table, op_.slot_table.data);
}

void M1Layer::send(const Token& token) {
  std::vector<Half> x(token.x.size());
  std::ranges::transform(token.x, x.begin(), [](double value) { return to_half(static_cast<float>(value)); });
  upload(*backend_, x, op_.input.data);
  upload(*backend_, token.ids, op_.expert_ids.data);
  upload(*backend_, token.weights, op_.route_weights.data);
  for (const Array* written : {&op_.intermediate, &op_.output}) {
    upload(*backend_, std::vector(halves(*written).size(), Half{0xFFFF}), written->data);
  }
}

contract::Result M1Layer::receive() {
  const auto values = [&](const Array& array) {
    std::vector<double> result;
    for (const Half value : backend_->download(halves(array))) result.push_back(to_float(value));
    return result;
  };
  return {values(op_.intermediate), values(op_.output)};
}

contract::Result M1Layer::run(const Token& token) {
  send(token);
  backend_->awq_m1(op_);
  return receive();
}

contract::Result M1Layer::expected(const Token& token) const {
  std::vector<const contract::Expert*> routes;
  for (const int32_t id : token.ids) {
    const int slot = table_.empty() ? id : id >= 0 && id < std::ssize(table_) ? table_[id] : -1;
    routes.push_back(slot >= 0 && slot < shape_.slots ? experts_.at(slot) : nullptr);
  }
  return contract::evaluate(token.x, routes, token.weights, shape_.width);
}

testing::AssertionResult within_bounds(const std::vector<double>& got, const std::vector<double>& want) {
  constexpr double kRelative = 2e-3;
  constexpr double kFloor = 0x1p-24;
  size_t worst = 0;
  double largest = 0;
  double error_squares = 0;
  double squares = 0;
  const auto error = [&](size_t i) { return std::abs(got.at(i) - want[i]); };
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::isnan(error(i)) || error(i) > error(worst)) worst = i;
    largest = std::max(largest, std::abs(want[i]));
    error_squares += error(i) * error(i);
    squares += want[i] * want[i];
  }
  const double norm_bound = kRelative * std::sqrt(squares) + std::sqrt(want.size()) * kFloor;
  if (error(worst) <= kRelative * largest + kFloor && std::sqrt(error_squares) <= norm_bound) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "element " << worst << " is " << got[worst] << ", not " << want[worst]
                                     << "; the error's norm is " << std::sqrt(error_squares) << " of " << norm_bound;
}

testing::AssertionResult same(const std::vector<double>& got, const std::vector<double>& want) {
  for (size_t i = 0; i < want.size(); ++i) {
    if (got.at(i) != want[i]) {
      return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not " << want[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace volley
