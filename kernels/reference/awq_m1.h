#pragma once

#include "kernels/ops/awq_m1.h"

namespace volley::reference {

// On arrays in host memory. The comments in it number the seven roundings of the contract.
void awq_m1(const AwqM1& op);

}  // namespace volley::reference
