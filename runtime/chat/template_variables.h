#pragma once

#include "runtime/chat/dialect.h"
#include "runtime/chat/json.h"

namespace volley {

// The messages, tools and settings of a request, in the form that a template of this dialect takes.
Json template_variables(const Json& request, const Dialect& dialect);

}  // namespace volley
