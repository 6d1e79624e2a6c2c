// RAII owners of CUDA's handles.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace volley::cuda {

template <auto kDestroy>
struct Destroyer {
  template <class Pointer>
  void operator()(Pointer handle) const {
    kDestroy(handle);
  }
};

template <class Pointer, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using PinnedMemory = Owned<std::byte*, cudaFreeHost>;

// A non-blocking stream: it does not synchronize with the default stream.
Stream make_stream();
// The same, but its blocks start before those that wait in other streams.
Stream make_urgent_stream();
// For ordering, not for timing.
Event make_event();
Event make_timing_event();

}  // namespace volley::cuda
