#pragma once

#include <nccl.h>

#include <string_view>

namespace volley {

// The functions of NCCL that Volley calls. None takes a versioned structure, so the library that is found may be older
// than the header.
struct NcclLibrary {
  decltype(&ncclGetUniqueId) get_unique_id = nullptr;
  decltype(&ncclCommInitRank) comm_init_rank = nullptr;
  decltype(&ncclCommDestroy) comm_destroy = nullptr;
  decltype(&ncclCommAbort) comm_abort = nullptr;
  decltype(&ncclCommGetAsyncError) comm_get_async_error = nullptr;
  decltype(&ncclGetErrorString) get_error_string = nullptr;
  decltype(&ncclGetLastError) get_last_error = nullptr;
  decltype(&ncclAllReduce) all_reduce = nullptr;
  decltype(&ncclAllGather) all_gather = nullptr;
  decltype(&ncclSend) send = nullptr;
  decltype(&ncclRecv) recv = nullptr;
  decltype(&ncclGroupStart) group_start = nullptr;
  decltype(&ncclGroupEnd) group_end = nullptr;
};

// Opens libnccl.so.2 on first use: it is far too large to load for a job of one rank.
const NcclLibrary& nccl();

// A Failure with NCCL's own explanation unless the result is success.
void check_nccl(ncclResult_t result, std::string_view action);

}  // namespace volley
