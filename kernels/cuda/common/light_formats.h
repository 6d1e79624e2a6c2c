// The formats that take so little to decode that kernels with few registers to spare are compiled for them.
#pragma once

#include "kernels/formats/matrix.h"

namespace volley::cuda {

// The formats whose decoders need the fewest registers.
constexpr bool is_lean(MatrixFormat format) {
  return format.encoding == MatrixEncoding::kInt8 || format.encoding == MatrixEncoding::kF16;
}

// With Q8_0, which takes hardly more than int8. It is the one packed format in which published files hold
// hyper-connections.
constexpr bool decodes_lightly(MatrixFormat format) {
  return is_lean(format) || (format.packed() && format.packing == kQ8ZeroPacking);
}

}  // namespace volley::cuda
