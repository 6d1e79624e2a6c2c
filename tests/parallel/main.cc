#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "tests/parallel/job.h"

namespace {
volley::World* joined = nullptr;
}

volley::World& volley::job() { return *joined; }

// mpirun -np 4 parallel_test [GOOGLETEST FLAGS] [TIMEOUT IN SECONDS]
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const auto world = volley::join_world(volley::Seconds{argc > 1 ? std::strtod(argv[1], nullptr) : 120});
  if (world->size() != volley::kTestRanks) {
    std::cerr << "start this with mpirun -np " << volley::kTestRanks << "\n";
    return 2;
  }
  joined = world.get();
  if (RUN_ALL_TESTS() != 0) world->abort(1);
}
