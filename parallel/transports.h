#pragma once

#include <memory>

#include "parallel/links.h"

namespace volley {

// For tensors in host memory, by the world's messages.
std::unique_ptr<Links> connect_host_links(World& world, Grid grid, Backend& backend);

// For several GPU ranks. A build without CUDA links a version that refuses.
std::unique_ptr<Links> connect_nccl_links(World& world, Grid grid, Backend& backend, AllReduce all_reduce);

}  // namespace volley
