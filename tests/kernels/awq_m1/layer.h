#pragma once

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/awq_m1/contract.h"

namespace volley {

// Runs on the host twin and on a GPU.
class AwqM1Test : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  Backend& backend() { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

struct LayerShape {
  int hidden = 0;
  int width = 0;
  int group = 0;
  int top_k = 0;
  int slots = 0;
  int metadata_bytes = 3;
};

struct Token {
  std::vector<double> x;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

// The operator's arguments, each in an allocation of its own, so that a memory checker sees overruns.
class M1Layer {
 public:
  M1Layer(Backend& backend, const LayerShape& shape);

  AwqM1& op() { return op_; }
  int device() const { return backend_->cuda_stream() == nullptr ? kHostDevice : 0; }

  // `expert` must outlive the layer.
  void place(int slot, const contract::Expert& expert);
  void use_slot_table(const std::vector<int32_t>& table);

  // Sends the inputs, and fills the results with NaNs.
  void send(const Token& token);
  contract::Result receive();
  contract::Result run(const Token& token);

  contract::Result expected(const Token& token) const;

 private:
  Array allocate(ElementType type, std::vector<int64_t> shape);
  AwqArrays allocate_bank(int inputs, int outputs);
  void place(int slot, const contract::Quantized& matrix, const AwqArrays& bank);

  Backend* backend_;
  LayerShape shape_;
  std::vector<DeviceMemory> memory_;
  AwqM1 op_;
  std::map<int, const contract::Expert*> experts_;
  std::vector<int32_t> table_;
};

// The contract's two bounds, each with a floor of one subnormal step.
testing::AssertionResult within_bounds(const std::vector<double>& got, const std::vector<double>& want);
// Names the first element that differs.
testing::AssertionResult same(const std::vector<double>& got, const std::vector<double>& want);

}  // namespace volley
