#pragma once

#include <string>
#include <vector>

#include "runtime/checkpoint/synth/random_fills.h"

// The formats of safetensors checkpoints, which keep codes and scales in separate tensors.
namespace volley::synth {

inline constexpr int kFp8Block = 128;
inline constexpr float kFp8CodeDeviation = 13.51F;

// Weights of that deviation, to be multiplied by a scale.
Tensor fp8_codes(std::string name, int64_t rows, int64_t cols, uint64_t key);

// Appends the tensors of a matrix in FP8, NVFP4, AWQ, int4 or int8. BadInput if its shape does not suit the format.
void add_coded_matrix(const std::string& module, StoredFormat format, int outputs, int inputs, Stream stream,
                      std::vector<Tensor>& tensors);

}  // namespace volley::synth
