#include "runtime/checkpoint/synth/vocabulary.h"

#include <array>

#include "base/error.h"
#include "runtime/text/bpe.h"

namespace volley::synth {
namespace {

constexpr std::array kControlTokens{"<|endoftext|>", "<|im_start|>", "<|im_end|>"};
constexpr int kAscii = 128;

constexpr const char* kChatTemplate = R"({% for message in messages %}
{{ '<|im_start|>' + message.role }}
{% if message.content is string %}
{{ message.content }}{% elif message.content %}
{% for part in message.content %}{{ part.text }}{% endfor %}
{% endif %}
{{ '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}
{{ '<|im_start|>assistant' }}
{% endif %}
)";

}  // namespace

TextMetadata generate_vocabulary(int size, const std::string& config) {
  const int ordinary = size - static_cast<int>(kControlTokens.size());
  // Readers of GGUF want at least one merge.
  if (ordinary <= kAscii) {
    throw BadInput("{}: a generated tokenizer needs a vocab_size of at least {}, but it is {}", config,
                   size - ordinary + kAscii + 1, size);
  }
  TextMetadata text{.model = "gpt2",
                    .pre = "qwen35",
                    .bos_token = ordinary,
                    .eos_token = size - 1,
                    .padding_token = ordinary,
                    .add_bos = false,
                    .chat_template = kChatTemplate};
  const int bytes = ordinary > 256 ? 256 : kAscii;
  for (int byte = 0; byte < bytes; ++byte) {
    text.tokens.push_back(spelling_of_bytes(std::string(1, static_cast<char>(byte))));
  }
  for (int word = 0; bytes + word < ordinary; ++word) {
    const std::string stem = text.tokens[word < 26 ? ' ' : bytes + word / 26 - 1];
    const auto letter = static_cast<char>('a' + word % 26);
    text.merges.push_back(stem + ' ' + letter);
    text.tokens.push_back(stem + letter);
  }
  text.types.assign(ordinary, TokenType::kNormal);
  text.tokens.insert(text.tokens.end(), kControlTokens.begin(), kControlTokens.end());
  text.types.resize(size, TokenType::kControl);
  return text;
}

}  // namespace volley::synth
