#pragma once

#include <cstdint>
#include <string>

namespace volley {

// What the driver says of a GPU's speed and links.
struct GpuFacts {
  double bandwidth = 0;  // bytes a second
  double clock = 0;      // hertz
  int multiprocessors = 0;
  std::string pci_address;    // "0000:3b:00.0"
  uint64_t nvlink_peers = 0;  // a bit for each of the first 64 devices
};

// Makes no context on any device.
GpuFacts gpu_facts(int device);

}  // namespace volley
