#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launch/devices.h"

// Where the ranks of a bare server run, at its start and after a fault.
namespace volley {

// The first of three arguments with which the program tries a device, followed by cpu or cuda and a GPU's index.
inline constexpr const char* kProbeFlag = "--try-device";

// Throws unless the device works.
void try_device(const std::string& kind, const std::string& index);

// That of --cluster, or else of this host.
Hardware server_hardware(const Options& options);

struct RankPlacement {
  Options options;                  // for the ranks
  std::vector<RankDevice> devices;  // of each
};

// As the options ask.
RankPlacement place_on_all(const ModelSpec& model, const Options& options, const Hardware& hardware);

// On the devices that remain. It keeps the TP degree if it can, and gives up --pp and the stages of --plan.
RankPlacement place_on_rest(const ModelSpec& model, const Options& options, const std::vector<RankDevice>& rest);

struct Absence {
  RankDevice device;
  std::string reason;
};

// Tries all devices at once, each from a new process, since a driver's faults stay with the process that met them.
std::vector<Absence> find_absent(const Options& options, const std::vector<RankDevice>& devices,
                                 const std::function<bool()>& cancelled);

// Whether a fault of one is a fault of the other.
bool same_device(const RankDevice& one, const RankDevice& other);
// "GPU 2 of node1", or for a processor "node1".
std::string device_label(const RankDevice& device);

}  // namespace volley
