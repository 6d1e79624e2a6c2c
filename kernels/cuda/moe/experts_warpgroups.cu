// The two grouped GEMMs of experts_grouped.cu with Hopper's wgmma, chosen from 65 rows up if experts have many
// rows each. The intermediate is stored in sorted order, so the down GEMM reads consecutive rows.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/operands.h"
#include "kernels/cuda/gemm/warpgroup_tile.cuh"
#include "kernels/cuda/moe/expert_banks.cuh"
#include "kernels/cuda/moe/experts.h"

namespace volley::cuda {
namespace {

using Tile = WarpgroupTile;

// Neighbouring tiles have the same batch, so that its rows are read from DRAM once.
template <class Bank, ExpertMatrix kMatrix>
struct ExpertWork {
  static constexpr bool kColdWeights = true;
  static constexpr bool kDown = kMatrix == ExpertMatrix::kDown;

  struct Place {
    static constexpr int first_step = 0;
    int rows;
    int slot;
    int first_row;
    int first_output;
  };

  struct Panel {
    const ExpertWork& work;
    Place place;

    __device__ bool empty() const { return place.first_output >= work.bank.outputs(); }
    __device__ static void begin() {}
    __device__ auto fragment(int output) const {
      return work.bank.template fragment<1>(place.slot, place.first_output + output);
    }
    __device__ __forceinline__ void store(const PanelSums& sums, const uint32_t* pairs, int output) const {
      const int own = place.first_output + output;
      if constexpr (kDown) {
        if (own >= work.bank.outputs()) return;
        const TileRows<Half> out(work.out, 0, own);
        sums.for_each(place.rows, [&](int row, float4 four) { store_halves(out[pairs[row]], four); });
      } else {
        const TileRows<Half> out(work.out, place.first_row, own / 2);
        sums.for_each(place.rows, [&](int row, float4 four) {
          *reinterpret_cast<uint32_t*>(out[row]) =
              ExpertRounding<Bank, true>::swiglu(work.bank, place.first_output + dealt(output), four);
        });
      }
    }
  };

  Bank bank;
  Rows<const Half> x;
  Rows<Half> out;
  std::span<const ExpertBatch> batches;
  const int32_t* order;
  int top_k;
  int inputs = bank.inputs();
  int steps = ceil_div(inputs, kStepInputs);
  int output_tiles = ceil_div(bank.outputs(), Tile::kOutputs);

  // The 128 outputs of a W13 panel become one step (64 values) of the down GEMM's input, and each fragment gives one
  // pair of them. Permuting the fragments makes those pairs come out interleaved, as Operands describes.
  __device__ static int dealt(int output) {
    const int fragment = output / kFragmentOutputs;
    return kDown ? output : kFragmentOutputs * (fragment % 4 * kChunkPairs + fragment / 4);
  }
  __device__ Place tile(int index) const {
    if (index / output_tiles >= batches.size()) return {};
    const ExpertBatch batch = batches.data()[index / output_tiles];
    return {batch.count, batch.slot, batch.first, index % output_tiles * Tile::kOutputs};
  }
  __device__ int source(Place tile, int row) const {
    return kDown ? tile.first_row + row : order[tile.first_row + row] / top_k;
  }
  __device__ uint32_t note(Place tile, int row) const { return kDown ? order[tile.first_row + row] : 0; }
  __device__ Panel panel(Place tile, int half) const {
    tile.first_output += half * Tile::kPanelOutputs;
    return {*this, tile};
  }
};

template <class Work>
__global__ void __launch_bounds__(Tile::kThreads, 1) warpgroups_kernel(const __grid_constant__ Work work) {
  release_next_kernel();
  work.bank.prepare();
  await_earlier_kernels();
  multiply_warpgroup_tiles(work);
}

template <ExpertMatrix kMatrix>
void launch_gemm(const Queue& queue, std::string_view name, const Moe& op, const MoeScratch& scratch,
                 Rows<const Half> x, Rows<Half> out) {
  with_prefill_bank(op.weights.pool, kMatrix, [&]<class Bank>(const Bank& bank) {
    if constexpr (!std::is_same_v<Bank, DenseExperts<F32Decoder>>) {
      using Work = ExpertWork<Bank, kMatrix>;
      launch<warpgroups_kernel<Work>>(queue, name, Tile::shape(queue.architecture),
                                      Work{bank, x, out, scratch.batches, scratch.order.data(), op.shape.top_k});
    }
  });
}

}  // namespace

bool multiply_by_warpgroups(const Queue& queue, const Moe& op, const MoeScratch& ungrouped) {
  if (!as_operands(queue.architecture, ungrouped.operands).interleaved) return false;
  // Converting FP32 weights takes registers that the sums do not leave.
  if (op.weights.pool.layout.format.encoding == ExpertEncoding::kF32) return false;
  const MoeScratch scratch = group_pairs(queue, op, ungrouped, Tile::kRows);
  launch_gemm<ExpertMatrix::kGateUp>(queue, "experts_warpgroups_w13", op, scratch, scratch.operands,
                                     scratch.intermediate);
  launch_gemm<ExpertMatrix::kDown>(queue, "experts_warpgroups_w2", op, scratch, scratch.intermediate, scratch.results);
  return true;
}

}  // namespace volley::cuda
