#pragma once

// Marks a function that cannot be constexpr for use on both host and GPU.
#ifdef __CUDACC__
#define VOLLEY_ANYWHERE __host__ __device__
#else
#define VOLLEY_ANYWHERE
#endif
