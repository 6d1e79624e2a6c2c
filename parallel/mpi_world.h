#pragma once

#include <memory>

#include "parallel/world.h"

namespace volley {

// Starts MPI, and finishes it when destroyed. The timeout of a wait counts from the awaited rank's last note_progress.
std::unique_ptr<World> join_mpi_world(Seconds timeout);

}  // namespace volley
