#include "kernels/reference/convolution.h"

#include <algorithm>

#include "kernels/reference/arithmetic.h"

namespace volley::reference {

void convolve(const Batch& batch, const Convolution& op, int part) {
  const int first = part * Convolution::kPartChannels;
  const int end = std::min(first + Convolution::kPartChannels, op.in.cols);
  for (const Segment& segment : batch.segments) {
    for (int offset = 0; offset < segment.rows; ++offset) {
      const int position = segment.first_position + offset;
      const float* in = op.in[segment.first_row + offset];
      float* out = op.out[segment.first_row + offset];
      std::copy(in + first, in + end, op.history.at(segment.slot, position) + first);
      std::fill(out + first, out + end, 0.0F);
      for (int tap = 0; tap < op.taps; ++tap) {
        const int earlier = position - (op.taps - 1 - tap) * op.dilation;
        if (earlier < 0) continue;
        const float* values = op.history.at(segment.slot, earlier);
        for (int channel = first; channel < end; ++channel) {
          out[channel] += op.weights[channel * op.taps + tap] * values[channel];
        }
      }
      for (int channel = first; channel < end; ++channel) out[channel] = silu(out[channel]);
    }
  }
}

}  // namespace volley::reference
