#include "runtime/checkpoint/synth/recipe.h"

#include <utility>

#include "base/bytes.h"
#include "runtime/checkpoint/ngram_hash.h"

namespace volley::synth {

uint64_t File::bytes() const {
  uint64_t total = header.size();
  for (const Tensor& tensor : tensors) total += round_up(tensor.bytes(), alignment);
  return total;
}

std::vector<File> split_into_files(std::vector<Tensor> tensors, uint64_t bytes) {
  std::vector<File> files;
  uint64_t held = 0;
  for (Tensor& tensor : tensors) {
    if (files.empty() || held + tensor.bytes() > bytes) {
      files.emplace_back();
      held = 0;
    }
    held += tensor.bytes();
    files.back().tensors.push_back(std::move(tensor));
  }
  return files;
}

int64_t table_rows(const ModelSpec& model, int layer) {
  const NgramHash hash = derive_ngram_hash(model, layer);
  return round_up(hash.offsets.back() + hash.sizes.back(), model.ngram.rows_divisor);
}

}  // namespace volley::synth
