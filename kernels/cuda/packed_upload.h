#pragma once

#include <span>

#include "kernels/cuda/common/queue.h"
#include "kernels/cuda/transfers.h"
#include "kernels/upload_queue.h"

namespace volley::cuda {

// As Backend::upload_together. Uploads that are large, or not of whole words, go through `transfers`.
void upload_packed(const Queue& queue, Transfers& transfers, std::span<const Upload> uploads);

}  // namespace volley::cuda
