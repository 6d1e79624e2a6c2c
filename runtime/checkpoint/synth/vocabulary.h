#pragma once

#include <string>

#include "runtime/text/text_metadata.h"

namespace volley::synth {

// A tokenizer in which each of `size` ids has a text, and a ChatML template: the bytes, then every short word in
// lower case, then three control tokens. Under 260 ids there is room only for ASCII. BadInput, which names `config`, if
// not even for that.
TextMetadata generate_vocabulary(int size, const std::string& config);

}  // namespace volley::synth
