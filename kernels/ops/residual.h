#pragma once

#include <span>

#include "base/rows.h"
#include "kernels/formats/matrix.h"
#include "kernels/ops/batch.h"

// The residual has one or more streams of `hidden` values a row, side by side. Throughout the operators a norm is
// x / sqrt(mean(x^2) + epsilon) * weight; the loader has added the 1 where a model stores weights around zero.
namespace volley {

// stream[s] += gains[s] * update. A block's write is deferred so that it fuses with the next read.
struct ResidualWrite {
  Rows<const float> update;  // [rows, hidden]; empty for nothing to write
  Rows<const float> gains;   // [rows, streams]; empty for ones
};

struct ResidualShape {
  int hidden = 0;
  int streams = 1;
  int low_rank = 0;  // of the hyper-connections; 0 with one stream, where a read is a plain norm
  float epsilon = 0;
};

struct ResidualReadWeights {
  std::span<const float> norm;  // [streams * hidden]; each stream is normalised alone
  Matrix down;                  // [low_rank, streams * hidden]
  Matrix up;                    // [streams * hidden, low_rank]
  Matrix inject;                // [streams, streams * hidden]; empty where no block writes back
};

// Applies `pending` to `residual`, then with n = norm(residual) and C streams:
//   one stream:  out = n
//   otherwise:   out = mean over streams of sigmoid(up * silu(down * n / C)) . n;  gains = 2 sigmoid(inject * n / C)
struct ResidualRead {
  ResidualShape shape;
  ResidualReadWeights weights;
  Rows<float> residual;
  ResidualWrite pending;
  Rows<float> out;    // [rows, hidden]
  Rows<float> gains;  // [rows, streams], written if there is an inject matrix; never the buffer of pending.gains
};

struct NgramShape {
  int taps = 0;
  int dilation = 0;
};

struct NgramWeights {
  Matrix key;                       // [streams * hidden, embedding]
  Matrix value;                     // [hidden, embedding]
  std::span<const float> key_norm;  // [streams * hidden], as are the next two
  std::span<const float> query_norm;
  std::span<const float> conv_norm;
  std::span<const float> conv;  // [streams * hidden, taps], oldest tap first
};

// PLE. For each stream, a = norm(key * e) . norm(residual) / sqrt(hidden) and
// G = sigmoid(sign(a) sqrt(max(|a|, 1e-6))) * (value * e); then residual += G + silu(dilated convolution of norm(G)).
struct NgramInjection {
  ResidualShape residual_shape;
  NgramShape shape;
  NgramWeights weights;
  Rows<const float> embeddings;  // e: [rows, embedding]
  History history;               // of norm(G)
  Rows<float> residual;
};

}  // namespace volley
