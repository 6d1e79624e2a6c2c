#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "planner/plan.h"

// The bytes that a token sends on each kind of link, for `plan` and `bench`.
namespace volley {

nlohmann::ordered_json traffic_json(const Plan& plan);
std::string traffic_line(const Plan& plan);

}  // namespace volley
