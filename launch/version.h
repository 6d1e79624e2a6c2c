#pragma once

#include <string>

namespace volley {

// "volley 0.1.0, commit 1a2b3c4d5e6f, GPU code for sm_70 sm_90".
std::string version_text();

}  // namespace volley
