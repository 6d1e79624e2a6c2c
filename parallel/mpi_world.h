#pragma once

#include <memory>

#include "parallel/world.h"

namespace volley {

// Starts MPI, and finishes it when destroyed.
std::unique_ptr<World> join_mpi_world(Seconds timeout);

}  // namespace volley
