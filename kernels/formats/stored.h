#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/rows.h"
#include "kernels/formats/expert.h"
#include "kernels/formats/matrix.h"

// Matrices as checkpoints store them, and their way into the resident formats.
namespace volley {

enum class StoredType : uint8_t {
  kF32,
  kF16,
  kBf16,
  // ggml's blocks
  kQ2Zero,
  kQ4Zero,
  kQ4One,
  kQ5Zero,
  kQ5One,
  kQ8Zero,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq4Nl,
  kIq4Xs,
  kIq3S,
  kIq3Xxs,
  kIq2S,
  kIq2Xs,
  kIq2Xxs,
  kIq1M,
  kIq1S,
  kMxfp4,
  // Codes and scales in separate tensors
  kFp8,
  kNvfp4,
  kInt4,  // compressed-tensors' pack-quantized, as is the next
  kInt8,
  kAwq,  // the GEMM layout
  kMxfp4Split,
  kMxfp8,
  kGptq4,
  kGptq8,
};
inline constexpr int kStoredTypes = 33;

struct StoredTypeInfo {
  std::string_view name;  // "Q4_K"
  int ggml_id;            // -1 outside GGUF
  int block_weights;      // with block_bytes, the size of a row of codes
  int block_bytes;
};

const StoredTypeInfo& info(StoredType type);
std::optional<StoredType> stored_type_of_ggml(uint32_t id);

struct StoredFormat {
  StoredType type = StoredType::kBf16;
  // These three are for kFp8, kInt4, kInt8, kAwq and GPTQ.
  int group = 0;  // the columns that share a scale; 0 is a whole row. A row's last group may be short.
  ScaleType scale = ScaleType::kHalf;
  bool zero_points = false;  // kAwq always has them
  int run = 0;               // if not 0, the columns are stored out of order, in runs of this many

  constexpr bool quantized() const { return type > StoredType::kBf16; }
  constexpr bool gptq() const { return type == StoredType::kGptq4 || type == StoredType::kGptq8; }
  friend constexpr bool operator==(StoredFormat, StoredFormat) = default;
};

// "Q4_K", "int4 per 32".
std::string describe(StoredFormat format);

// Some rows of a stored matrix, in host memory of any alignment. Strides are in bytes. In terms of the matrix's N rows,
// K columns and G groups in a row, the arrays are:
//            codes               scales                  zeros
//   ggml     [N, blocks]
//   kFp8     [N, K]              [N / scale_rows, G]
//   kNvfp4   [N, K / 2]          [N, K / 16] E4M3
//   kInt4    [N, K / 8] words    [N, G]                  [N / 8, G] words
//   kInt8    [N, K / 4] words    [N, G]                  [N / 4, G] words
//   kAwq     [K, N / 8] words    [G, N]                  [G, N / 8] words
//   kMxfp4Split [N, K / 2]       [N, K / 32] E8M0
//   kMxfp8   [N, K]              [N, K / 32] E8M0
//   kGptq4   [K / 8, N] words    [G, N]                  [G, N / 8] words
//   kGptq8   [K / 4, N] words    [G, N]                  [G, N / 4] words
// GPTQ without zero_points may still have zeros, which must then all be the middle code.
// They need not start at the matrix's first row, as long as they all start at the same one.
struct StoredRows {
  struct Array {
    const std::byte* data = nullptr;
    int64_t stride = 0;
  };

  StoredFormat format;
  Range rows;  // of the arrays
  int cols = 0;
  Array codes;
  Array scales;
  Array zeros;
  int scale_rows = 1;              // kFp8: the rows that share a row of scales
  float global_scale = 1;          // kNvfp4: it multiplies
  std::span<const int> run_order;  // with format.run: the model's run i is stored as run run_order[i]
  int zero_offset = 0;             // GPTQ: its first version stores zero points less one
};

// Rows that lie one after the other in `bytes`, in a floating-point type or in ggml's blocks.
StoredRows contiguous_rows(StoredFormat format, int cols, std::span<const std::byte> bytes);

// The exact weights of row `row` of `source`, counted from its first, with the columns in the model's order.
void decode_stored_row(const StoredRows& source, int row, std::span<float> weights);

// The resident format for rows of `cols` weights: F16 for a 16-bit type, and a lossless packed format for a quantized
// one. It is F32 for F32, and where rows, groups or runs are not whole chunks.
MatrixFormat resident_format(StoredFormat stored, int cols);

// Stores the `columns` of all rows of `source` as rows first_row, first_row + step and so on of `target`, in host
// memory. Its format is the resident one, or a column slice of that. BadInput, which names the row, for a weight that
// is not finite or is past FP16's range.
void transcode_rows(const StoredRows& source, Range columns, const Matrix& target, int first_row, int step = 1);

struct StoredExpertFormats {
  StoredFormat gate;
  StoredFormat up;
  StoredFormat down;
};

// The resident format of a layer's experts before sharding. AWQ keeps its own layout where its groups are whole tiles.
ExpertFormat expert_format(const StoredExpertFormats& stored, int hidden, int width);

// Whether their gate and up weights are decoded alike, whatever their scales are.
bool same_codes(const ExpertFormat& a, const ExpertFormat& b);

// What `--experts NAME` stands for: the name of any type, in either letter case. Rows that are not whole
// blocks take a type with blocks of 32, as they do in published files. BadInput lists the names.
StoredExpertFormats named_expert_formats(std::string_view name, int hidden, int width);

// The same for a mix of types, "GATE_UP[/DOWN][:LAYERS],...". Layer i takes element i % size of the result.
std::vector<StoredExpertFormats> named_expert_mix(std::string_view mix, int hidden, int width);

// Stores the `columns` of `source` as the rows from `first_row` of a shard's part, in a slot of any layout but AWQ's.
// The slot is in host memory and starts as zeros.
void transcode_expert_rows(const StoredRows& source, Range columns, const ExpertLayout& layout, ExpertPart part,
                           int first_row, std::span<std::byte> slot);

// One of the two powers of two around `scale`, in E8M0. Over all bytes `random`, their root mean square is `scale`.
std::byte generated_e8m0(float scale, std::byte random);

// Fills `blocks` with random weights of mean zero in one of ggml's block types.
void generate_blocks(StoredType type, uint64_t key, float deviation, std::span<std::byte> blocks);

}  // namespace volley
