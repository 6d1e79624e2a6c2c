#pragma once

namespace volley {

// The `volley` command. Returns its exit status.
int run_command_line(int argc, char** argv);

}  // namespace volley
