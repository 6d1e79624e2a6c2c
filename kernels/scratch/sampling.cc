#include "kernels/scratch/sampling.h"

#include "kernels/scratch/workspace.h"

namespace volley {

size_t sampling_scratch_bytes(int vocabulary, int requests) {
  Carver counter;
  const SamplingScratch layout(counter, vocabulary, requests);
  return counter.used();
}

}  // namespace volley
