#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels/cuda/queue.h"

// For tuning only: with EXPERT_STAMPS=1, prints when the blocks of the last pairs of launches passed each mark.
namespace volley::cuda {

constexpr int kStampLaunches = 96, kStampBlocks = 400, kMarks = 5;
static __device__ unsigned stamp_times[kStampLaunches][kStampBlocks][kMarks + 1];

struct Stamps {
  int launch = -1;

  __device__ void mark(int index) const {
    if (launch < 0 || threadIdx.x != 0) return;
    unsigned time, multiprocessor;
    asm volatile("mov.u32 %0, %%globaltimer_lo; mov.u32 %1, %%smid;" : "=r"(time), "=r"(multiprocessor)::"memory");
    unsigned* own = stamp_times[launch][blockIdx.y * gridDim.x + blockIdx.x];
    own[index] = time;
    if (index == 0) own[kMarks] = multiprocessor;
  }
};

static Stamps next_stamps(int blocks, int rows) {
  static int next = 0;
  static int counts[2];
  if (knob("EXPERT_STAMPS", 0) == 0 || blocks > kStampBlocks || rows != 1) return {};
  counts[next % 2] = blocks;
  if (next == 0) {
    std::atexit([] {
      static unsigned times[kStampLaunches][kStampBlocks][kMarks + 1];
      if (cudaMemcpyFromSymbol(times, stamp_times, sizeof(times)) != cudaSuccess) return;
      for (int kernel = 0; kernel < 2; ++kernel) {
        for (int mark = 0; mark <= kMarks; ++mark) {
          double means[5] = {};
          for (int launch = kernel; launch < kStampLaunches; launch += 2) {
            std::vector<int> values(mark == kMarks ? 132 : 0);
            for (int block = 0; block < counts[kernel]; ++block) {
              const unsigned value = times[launch][block][mark];
              if (mark == kMarks) values[value % 132] += 1000;
              if (mark < kMarks) values.push_back(static_cast<int>(value - times[launch - kernel][0][1]));
            }
            std::sort(values.begin(), values.end());
            for (int i = 0; i < 5; ++i) means[i] += values[(values.size() - 1) * i / 4] / (500.0 * kStampLaunches);
          }
          fprintf(stderr, "STAMP kernel %d mark %d quartiles %.2f %.2f %.2f %.2f %.2f\n", kernel, mark, means[0],
                  means[1], means[2], means[3], means[4]);
        }
      }
    });
  }
  return {next++ % kStampLaunches};
}

}  // namespace volley::cuda
