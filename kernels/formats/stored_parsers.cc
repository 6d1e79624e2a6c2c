// The byte layouts of the quantized types that checkpoints have.

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "kernels/formats/packings.h"
#include "kernels/formats/records.h"
#include "kernels/formats/row_parts.h"

namespace volley {
namespace {

using Bytes = const uint8_t*;

// Where the parts of one block go.
struct BlockParts {
  uint8_t* codes;
  uint16_t* factors;
  uint32_t* scale;

  void set_chunk(int chunk, ChunkBytes values) const { store_unaligned(values, codes + kChunkWeights * chunk); }
  void set_grid_chunk(int chunk, uint32_t record, uint32_t signs) const {
    store_unaligned(record | uint64_t{signs} << 32, codes + kChunkWeights * chunk);
  }
};

uint32_t u16_at(Bytes at) { return load_unaligned<uint16_t>(at); }
uint32_t u32_at(Bytes at) { return load_unaligned<uint32_t>(at); }
int nibble_at(Bytes bytes, int index) { return (bytes[index / 2] >> (4 * (index % 2))) & 15; }

// The same field of 16 consecutive bytes.
ChunkBytes fields_at(Bytes at, int shift, uint8_t mask) {
  return std::bit_cast<ChunkBytes>(load_unaligned<ChunkWords>(at) >> shift) & mask;
}

// 16 consecutive fields of kBits bits, each in a byte.
template <int kBits>
ChunkBytes spread_fields(uint64_t fields) {
  constexpr uint64_t kOne = 1;
  ChunkWords words{fields & ((kOne << (8 * kBits)) - 1), fields >> (8 * kBits)};
  words = (words | words << (32 - 4 * kBits)) & (0x0000000100000001 * ((kOne << (4 * kBits)) - 1));
  words = (words | words << (16 - 2 * kBits)) & (0x0001000100010001 * ((kOne << (2 * kBits)) - 1));
  words = (words | words << (8 - kBits)) & (0x0101010101010101 * ((kOne << kBits) - 1));
  return std::bit_cast<ChunkBytes>(words);
}

void parse_q2_0(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 4; ++chunk) out.set_chunk(chunk, spread_fields<2>(u32_at(block + 2 + 4 * chunk)));
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <bool kMinimum, bool kFifthBit>
void parse_nibbles(Bytes block, BlockParts out) {
  *out.scale = kMinimum ? u32_at(block) : u16_at(block);
  const Bytes high = block + (kMinimum ? 4 : 2);
  for (int chunk = 0; chunk < 2; ++chunk) {
    ChunkBytes codes = fields_at(high + (kFifthBit ? 4 : 0), 4 * chunk, 15);
    if constexpr (kFifthBit) codes |= spread_fields<1>(u16_at(high + 2 * chunk)) << 4;
    out.set_chunk(chunk, codes);
  }
}

void parse_q8_0(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 2; ++chunk)
    out.set_chunk(chunk, load_unaligned<ChunkBytes>(block + 2 + 16 * chunk) ^ 0x80);
}

// In 64 bytes, of which each half holds 128 weights in four passes.
ChunkBytes two_bits_of_256(Bytes bytes, int chunk) {
  return fields_at(bytes + 32 * (chunk / 8) + 16 * (chunk % 2), 2 * (chunk / 2 % 4), 3);
}

// In 32 bytes, in eight passes.
ChunkBytes one_bit_of_256(Bytes bytes, int chunk) { return fields_at(bytes + 16 * (chunk % 2), chunk / 2, 1); }

void parse_q2_k(Bytes block, BlockParts out) {
  *out.scale = u32_at(block + 80);
  for (int chunk = 0; chunk < 16; ++chunk) {
    out.set_chunk(chunk, two_bits_of_256(block + 16, chunk));
    out.factors[chunk] = byte_pair(block[chunk] & 15, -(block[chunk] >> 4));
  }
}

void parse_q3_k(Bytes block, BlockParts out) {
  *out.scale = u16_at(block + 108);
  const Bytes factors = block + 96;
  for (int chunk = 0; chunk < 16; ++chunk) {
    out.set_chunk(chunk, two_bits_of_256(block + 32, chunk) | one_bit_of_256(block, chunk) << 2);
    const int low = (factors[chunk % 8] >> (4 * (chunk / 8))) & 15;
    const int high = (factors[8 + chunk % 4] >> (2 * (chunk / 4))) & 3;
    out.factors[chunk] = byte_pair(low + 16 * high - 32, 0);
  }
}

// Q4_K and Q5_K.
template <bool kFifthBit>
void parse_q4_k(Bytes block, BlockParts out) {
  *out.scale = u32_at(block);
  const Bytes factors = block + 4;
  for (int i = 0; i < 4; ++i) {
    out.factors[i] = byte_pair(factors[i] & 63, -(factors[i + 4] & 63));
    out.factors[i + 4] = byte_pair((factors[i + 8] & 15) | (factors[i] >> 6) << 4,
                                   -((factors[i + 8] >> 4) | (factors[i + 4] >> 6) << 4));
  }
  const Bytes nibbles = block + (kFifthBit ? 48 : 16);
  for (int chunk = 0; chunk < 16; ++chunk) {
    ChunkBytes codes = fields_at(nibbles + 32 * (chunk / 4) + 16 * (chunk % 2), 4 * (chunk / 2 % 2), 15);
    if constexpr (kFifthBit) codes |= one_bit_of_256(block + 16, chunk) << 4;
    out.set_chunk(chunk, codes);
  }
}

void parse_q6_k(Bytes block, BlockParts out) {
  *out.scale = u16_at(block + 208);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const ChunkBytes low = fields_at(block + 64 * (chunk / 8) + 16 * (chunk % 4), 4 * (chunk / 4 % 2), 15);
    out.set_chunk(chunk, low | two_bits_of_256(block + 128, chunk) << 4);
    out.factors[chunk] = block[192 + chunk];
  }
}

void parse_iq4_xs(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int i = 0; i < 8; ++i) {
    const auto high = static_cast<int>((u16_at(block + 2) >> (2 * i)) & 3);
    out.factors[i] = byte_pair(nibble_at(block + 4, i) + 16 * high - 32, 0);
    out.set_chunk(2 * i, fields_at(block + 8 + 16 * i, 0, 15));
    out.set_chunk(2 * i + 1, fields_at(block + 8 + 16 * i, 4, 15));
  }
}

// From bit k for weight k to one_bit_field(k).
uint32_t sign_record(uint32_t first_eight, uint32_t last_eight) {
  static constexpr auto kRecords = [] {
    std::array<uint16_t, 256> records{};
    for (size_t signs = 0; signs < records.size(); ++signs) {
      for (int k = 0; k < 8; ++k) records[signs] |= ((signs >> k) & 1) << one_bit_field(k);
    }
    return records;
  }();
  return kRecords[first_eight] | kRecords[last_eight] << one_bit_field(8);
}

void parse_iq3_s(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const Bytes signs = block + 74 + 2 * chunk;
    out.set_grid_chunk(chunk, u32_at(block + 2 + 4 * chunk), sign_record(signs[0], signs[1]));
    out.factors[chunk] = nibble_at(block + 106, chunk / 2) | nibble_at(block + 66, chunk) << 4;
  }
}

// The eighth sign makes the number of negative weights even.
uint32_t complete(uint32_t seven) { return (seven & 127) | __builtin_parity(seven & 127) << 7; }

void parse_iq3_xxs(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const uint32_t word = u32_at(block + 66 + 4 * (chunk / 2));
    const uint32_t signs = word >> (14 * (chunk % 2));
    out.set_grid_chunk(chunk, u32_at(block + 2 + 4 * chunk), sign_record(complete(signs), complete(signs >> 7)));
    out.factors[chunk / 2] = word >> 28;
  }
}

void parse_iq2_s(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const uint32_t signs = sign_record(block[34 + 2 * chunk], block[35 + 2 * chunk]);
    out.set_grid_chunk(chunk, u16_at(block + 2 + 2 * chunk) | signs << 16, signs);
    out.factors[chunk] = nibble_at(block + 74, chunk) | nibble_at(block + 66, chunk) << 4;
  }
}

void parse_iq2_xs(Bytes block, BlockParts out) {
  // An entry has nine bits of index and seven signs; low_bit.h says where the ninth goes.
  const auto signs = [](uint32_t entry) { return complete(entry >> 9) ^ (entry >> 1 & 128); };
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const Bytes entries = block + 2 + 4 * chunk;
    out.set_grid_chunk(chunk, entries[0] | entries[2] << 8,
                       sign_record(signs(u16_at(entries)), signs(u16_at(entries + 2))));
    out.factors[chunk] = nibble_at(block + 66, chunk);
  }
}

void parse_iq2_xxs(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const Bytes group = block + 2 + 8 * (chunk / 2);
    const uint32_t word = u32_at(group + 4);
    const uint32_t signs = word >> (14 * (chunk % 2));
    out.set_grid_chunk(chunk, u16_at(group + 2 * (chunk % 2)), sign_record(complete(signs), complete(signs >> 7)));
    out.factors[chunk / 2] = word >> 28;
  }
}

void parse_iq1_m(Bytes block, BlockParts out) {
  // Each of four words has four factors, and above them a quarter of the scale.
  const auto word = [&](int index) { return u16_at(block + 48 + 2 * index); };
  *out.scale = word(0) >> 12 | word(1) >> 12 << 4 | word(2) >> 12 << 8 | word(3) >> 12 << 12;
  for (int chunk = 0; chunk < 16; ++chunk) {
    out.set_grid_chunk(chunk, u16_at(block + 2 * chunk), block[32 + chunk]);
    out.factors[chunk] = (word(chunk / 4) >> (3 * (chunk % 4))) & 7;
  }
}

// It becomes IQ1_M's records, in which each eight weights have their own copy of the group's last bit.
void parse_iq1_s(Bytes block, BlockParts out) {
  *out.scale = u16_at(block);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const uint32_t word = u16_at(block + 34 + 2 * (chunk / 2));
    const uint32_t tops = word >> (6 * (chunk % 2));
    out.set_grid_chunk(chunk, u16_at(block + 2 + 2 * chunk), (tops & 7) | (tops << 1 & 0x70) | (word >> 15) * 0x88);
    out.factors[chunk / 2] = (word >> 12) & 7;
  }
}

Bytes row_of(StoredRows::Array array, int row) { return reinterpret_cast<Bytes>(array.data + row * array.stride); }

template <auto kParse>
void parse_blocks(const StoredRows& source, int row, Range columns, RowParts& parts) {
  const StoredTypeInfo& type = info(source.format.type);
  const int factor_group = parts.format.packing.factor_group;
  const int factors = factor_group == 0 ? 0 : type.block_weights / factor_group;
  const Bytes blocks = row_of(source.codes, row);
  const BlockParts all{parts.codes.data(), parts.factors.data(), parts.scales.data()};
  const int weights = type.block_weights;
  const int bytes = type.block_bytes;
  for (int i = columns.first / weights; i * weights < columns.end(); ++i) {
    kParse(blocks + i * bytes, {all.codes + i * weights, all.factors + i * factors, all.scale + i});
  }
}

// The types with separate scales.

Range groups_of(Range columns, int group) {
  return group == 0 ? Range{0, 1}
                    : Range{columns.first / group, ceil_div(columns.end(), group) - columns.first / group};
}

uint32_t scale_in(Bytes scales, int index, Packing packing) {
  return packing.scale_bytes() == 2 ? u16_at(scales + 2 * index) : u32_at(scales + 4 * index);
}

void parse_scales(Bytes scales, Range columns, RowParts& parts) {
  const Range groups = groups_of(columns, parts.format.group);
  for (int i = groups.first; i < groups.end(); ++i) parts.scales[i] = scale_in(scales, i, parts.format.packing);
}

void parse_factors(Bytes factors, Range columns, RowParts& parts) {
  const Range groups = groups_of(columns, parts.format.packing.factor_group);
  std::copy_n(factors + groups.first, groups.count, parts.factors.begin() + groups.first);
}

void parse_nibble_row(Bytes nibbles, Range columns, RowParts& parts) {
  const BlockParts all{parts.codes.data()};
  int col = columns.first;
  for (; col + kChunkWeights <= columns.end(); col += kChunkWeights) {
    all.set_chunk(col / kChunkWeights, spread_fields<4>(load_unaligned<uint64_t>(nibbles + col / 2)));
  }
  for (; col < columns.end(); ++col) all.codes[col] = nibble_at(nibbles, col);
}

void parse_byte_row(Bytes bytes, Range columns, RowParts& parts) {
  std::copy_n(bytes + columns.first, columns.count, parts.codes.begin() + columns.first);
}

void parse_fp8(const StoredRows& source, int row, Range columns, RowParts& parts) {
  parse_byte_row(row_of(source.codes, row), columns, parts);
  parse_scales(row_of(source.scales, row / source.scale_rows), columns, parts);
}

void parse_nvfp4(const StoredRows& source, int row, Range columns, RowParts& parts) {
  parse_nibble_row(row_of(source.codes, row), columns, parts);
  parse_factors(row_of(source.scales, row), columns, parts);
  parts.scales[0] = std::bit_cast<uint32_t>(source.global_scale);
}

constexpr uint32_t kMxScale = to_half(1).bits;

void parse_mxfp4_blocks(const StoredRows& source, int row, Range columns, RowParts& parts) {
  const BlockParts all{parts.codes.data()};
  const Range blocks = groups_of(columns, kMxGroup);
  for (int i = blocks.first; i < blocks.end(); ++i) {
    const Bytes block = row_of(source.codes, row) + (1 + kMxGroup / 2) * i;
    parts.factors[i] = block[0];
    for (int half = 0; half < 2; ++half) all.set_chunk(2 * i + half, fields_at(block + 1, 4 * half, 15));
  }
  parts.scales[0] = kMxScale;
}

template <auto kParseCodes>
void parse_mx(const StoredRows& source, int row, Range columns, RowParts& parts) {
  kParseCodes(row_of(source.codes, row), columns, parts);
  parse_factors(row_of(source.scales, row), columns, parts);
  parts.scales[0] = kMxScale;
}

// The factors that give codes of kBits bits their zero point. 128 - zero would not fit in a signed byte, so eight-bit
// codes are mirrored.
template <int kBits>
uint16_t zero_point_factors(int zero) {
  return kBits == 4 ? byte_pair(1, 8 - zero) : byte_pair(-1, 127 - zero);
}

void mirror_codes(Range columns, RowParts& parts) {
  for (uint8_t& code : std::span(parts.codes).subspan(columns.first, columns.count)) code = ~code;
}

template <int kBits>
void parse_pack_quantized(const StoredRows& source, int row, Range columns, RowParts& parts) {
  constexpr int kPerWord = 32 / kBits;
  (kBits == 4 ? parse_nibble_row : parse_byte_row)(row_of(source.codes, row), columns, parts);
  parse_scales(row_of(source.scales, row), columns, parts);
  if (!source.format.zero_points) return;
  const Range groups = groups_of(columns, parts.format.group);
  for (int i = groups.first; i < groups.end(); ++i) {
    const uint32_t word = u32_at(row_of(source.zeros, row / kPerWord) + 4 * i);
    const auto zero = static_cast<int>((word >> (kBits * (row % kPerWord))) & ((1U << kBits) - 1));
    parts.factors[i] = zero_point_factors<kBits>(zero);
  }
  if constexpr (kBits == 8) mirror_codes(columns, parts);
}

void parse_awq(const StoredRows& source, int row, Range columns, RowParts& parts) {
  const int nibble = row / 8 * 8 + AwqMatrix::nibble(row);
  const StoredRows::Array codes = source.codes;
  uint8_t* target = parts.codes.data();
  for (int col = columns.first; col < columns.end(); ++col) target[col] = nibble_at(row_of(codes, col), nibble);
  const Range groups = groups_of(columns, parts.format.group);
  for (int i = groups.first; i < groups.end(); ++i) {
    parts.scales[i] = scale_in(row_of(source.scales, i), row, parts.format.packing);
    parts.factors[i] = byte_pair(1, parts.format.packing.zero - nibble_at(row_of(source.zeros, i), nibble));
  }
}

template <int kBits>
void parse_gptq(const StoredRows& source, int row, Range columns, RowParts& parts) {
  constexpr int kPerWord = 32 / kBits;
  constexpr uint32_t kLargest = (1U << kBits) - 1;
  const Range words = groups_of(columns, kPerWord);
  for (int i = words.first; i < words.end(); ++i) {
    const uint32_t word = u32_at(row_of(source.codes, i) + 4 * row);
    if constexpr (kBits == 4) {
      store_unaligned(std::bit_cast<ChunkWords>(spread_fields<4>(word))[0], &parts.codes[kPerWord * i]);
    } else {
      store_unaligned(word, &parts.codes[kPerWord * i]);
    }
  }
  const Range groups = groups_of(columns, parts.format.group);
  for (int i = groups.first; i < groups.end(); ++i) {
    parts.scales[i] = scale_in(row_of(source.scales, i), row, parts.format.packing);
    if (source.zeros.data == nullptr) continue;
    const uint32_t word = u32_at(row_of(source.zeros, i) + 4 * (row / kPerWord));
    const auto zero = static_cast<int>(((word >> (kBits * (row % kPerWord))) + source.zero_offset) & kLargest);
    if (source.format.zero_points) {
      parts.factors[i] = zero_point_factors<kBits>(zero);
    } else if (zero != parts.format.packing.zero) {
      throw BadInput(
          "qzeros gives group {} the zero point {}, but the config's sym means {}; its sym or its checkpoint_format is "
          "wrong",
          i, zero, parts.format.packing.zero);
    }
  }
  if (kBits == 8 && source.format.zero_points) mirror_codes(columns, parts);
}

using RowParser = void (*)(const StoredRows& source, int row, Range columns, RowParts& parts);

struct TypeEntry {
  StoredTypeInfo info;
  RowParser parse = nullptr;
  Packing packing;  // in a block type but MXFP4, a scale record serves one block
};

using enum CodeType;
constexpr ScaleType kHalfPair = ScaleType::kHalfPair;

// In the order of StoredType.
constexpr auto kTypes = std::to_array<TypeEntry>({
    {{"F32", 0, 1, 4}},
    {{"F16", 1, 1, 2}},
    {{"BF16", 30, 1, 2}},
    {{"Q2_0", 42, 64, 18}, parse_blocks<parse_q2_0>, kQ2ZeroPacking},
    {{"Q4_0", 2, 32, 18}, parse_blocks<parse_nibbles<false, false>>, kQ4ZeroPacking},
    {{"Q4_1", 3, 32, 20}, parse_blocks<parse_nibbles<true, false>>, {kBits4, 0, kHalfPair}},
    {{"Q5_0", 6, 32, 22}, parse_blocks<parse_nibbles<false, true>>, kQ5ZeroPacking},
    {{"Q5_1", 7, 32, 24}, parse_blocks<parse_nibbles<true, true>>, kQ5OnePacking},
    {{"Q8_0", 8, 32, 34}, parse_blocks<parse_q8_0>, kQ8ZeroPacking},
    {{"Q2_K", 10, 256, 84}, parse_blocks<parse_q2_k>, kQ2KPacking},
    {{"Q3_K", 11, 256, 110}, parse_blocks<parse_q3_k>, kQ3KPacking},
    {{"Q4_K", 12, 256, 144}, parse_blocks<parse_q4_k<false>>, kQ4KPacking},
    {{"Q5_K", 13, 256, 176}, parse_blocks<parse_q4_k<true>>, kQ5KPacking},
    {{"Q6_K", 14, 256, 210}, parse_blocks<parse_q6_k>, kQ6KPacking},
    {{"IQ4_NL", 20, 32, 18}, parse_blocks<parse_nibbles<false, false>>, kIq4NlPacking},
    {{"IQ4_XS", 23, 256, 136}, parse_blocks<parse_iq4_xs>, kIq4XsPacking},
    {{"IQ3_S", 21, 256, 110}, parse_blocks<parse_iq3_s>, kIq3SPacking},
    {{"IQ3_XXS", 18, 256, 98}, parse_blocks<parse_iq3_xxs>, kIq3XxsPacking},
    {{"IQ2_S", 22, 256, 82}, parse_blocks<parse_iq2_s>, kIq2SPacking},
    {{"IQ2_XS", 17, 256, 74}, parse_blocks<parse_iq2_xs>, kIq2XsPacking},
    {{"IQ2_XXS", 16, 256, 66}, parse_blocks<parse_iq2_xxs>, kIq2XxsPacking},
    {{"IQ1_M", 29, 256, 56}, parse_blocks<parse_iq1_m>, kIq1MPacking},
    {{"IQ1_S", 19, 256, 50}, parse_blocks<parse_iq1_s>, kIq1SPacking},
    {{"MXFP4", 39, 32, 17}, parse_mxfp4_blocks, kMxfp4Packing},
    {{"FP8", -1, 1, 1}, parse_fp8, {kE4m3}},
    {{"NVFP4", -1, 2, 1}, parse_nvfp4, kNvfp4Packing},
    {{"int4", -1, 8, 4}, parse_pack_quantized<4>, {kBits4, 8}},
    {{"int8", -1, 4, 4}, parse_pack_quantized<8>, {kBits8, 128}},
    {{"AWQ", -1, 8, 4}, parse_awq, {kBits4, 8}},
    {{"MXFP4", -1, 2, 1}, parse_mx<parse_nibble_row>, kMxfp4Packing},
    {{"MXFP8", -1, 1, 1}, parse_mx<parse_byte_row>, kMxfp8Packing},
    {{"GPTQ", -1, 8, 4}, parse_gptq<4>, {kBits4, 8}},
    {{"GPTQ8", -1, 4, 4}, parse_gptq<8>, {kBits8, 128}},
});
static_assert(kTypes.size() == kStoredTypes);

const TypeEntry& entry(StoredType type) { return kTypes[static_cast<size_t>(type)]; }

}  // namespace

const StoredTypeInfo& info(StoredType type) { return entry(type).info; }

MatrixFormat parts_format(StoredFormat stored) {
  if (!stored.quantized()) throw Failure("{} is not a quantized type", describe(stored));
  const TypeEntry& type = entry(stored.type);
  Packing packing = type.packing;
  if (stored.type == StoredType::kNvfp4 || packing.mx()) return {MatrixEncoding::kPacked, 0, packing};
  if (type.info.ggml_id >= 0) return {MatrixEncoding::kPacked, type.info.block_weights, packing};
  packing.scale = stored.scale;
  if (stored.type == StoredType::kAwq || (stored.zero_points && stored.type != StoredType::kFp8)) {
    packing.factor = FactorType::kBytePair;
    packing.factor_group = stored.group;
  }
  return {MatrixEncoding::kPacked, stored.group, packing};
}

void parse_stored_row(const StoredRows& source, int row, Range columns, RowParts& parts) {
  entry(source.format.type).parse(source, row, columns, parts);
}

}  // namespace volley
