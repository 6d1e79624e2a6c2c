#pragma once

#include <cstddef>
#include <span>

namespace volley {

struct Upload {
  std::span<const std::byte> source;  // stays valid and unchanged
  std::byte* target = nullptr;
  bool mapped = false;  // whether Backend::map_host has taken the source
};

// Copies to a device that run beside its back end's work. A lane stands for some device memory that the two use in
// turn.
class UploadQueue {
 public:
  static constexpr int kLanes = 3;

  virtual ~UploadQueue() = default;

  // The back end's work up to here is the last to use the lane's memory.
  virtual void release(int lane) = 0;
  // They begin once the work before the lane's latest release is done.
  virtual void start(int lane, std::span<const Upload> uploads) = 0;
  // The back end's later work waits for the lane's uploads. The caller does not.
  virtual void await(int lane) = 0;
};

}  // namespace volley
