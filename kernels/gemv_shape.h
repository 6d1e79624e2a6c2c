#pragma once

namespace volley {

// Steps of up to this many rows take the decode kernels.
inline constexpr int kFewRows = 16;

}  // namespace volley
