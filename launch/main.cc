#include "launch/launch.h"

int main(int argc, char** argv) { return volley::run_command_line(argc, argv); }
