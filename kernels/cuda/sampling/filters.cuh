// The draw under top-k, top-p and min-p. Several blocks sort a request's tokens into bins by their logits, and keep
// each bin's count, its mass and its best draw. The sums show in which bin the filters cut, so the last block to finish
// takes the best draw down to that bin. Only if the cut may lie above that very token does it look for the exact
// threshold.
#pragma once

#include "kernels/cuda/sampling/pieces.cuh"
#include "kernels/cuda/sampling/threshold.cuh"
#include "kernels/ops/sampling.h"

namespace volley::cuda::sampling {

inline constexpr int kBins = LogitBins::kBins;

// The threads that call it are number `thread` of `threads`.
__device__ inline void clear_bins(LogitBins& bins, int thread, int threads) {
  for (int bin = thread; bin < kBins; bin += threads) {
    bins.mass[bin] = 0;
    bins.best_draw[bin] = 0;
    bins.count[bin] = 0;
  }
  if (thread == 0) bins.ticket = 0;
}

__device__ inline LogitBins::Wide pack_draw(ScoredToken draw) {
  return LogitBins::Wide{ordered_key(draw.score)} << 32 | ~static_cast<uint32_t>(draw.token);
}

__device__ inline ScoredToken unpack_draw(LogitBins::Wide packed) {
  if (packed == 0) return no_candidate();
  const auto key = static_cast<uint32_t>(packed >> 32);
  return {__uint_as_float(key >> 31 ? key ^ 0x80000000U : ~key), static_cast<int32_t>(~packed)};
}

// Shared memory has no native maximum for 64 bits. This loop ends as soon as it meets a larger value.
__device__ inline void raise_in_shared(LogitBins::Wide& most, LogitBins::Wide value) {
  for (LogitBins::Wide expected = 0; expected < value;) {
    const LogitBins::Wide found = atomicCAS(&most, expected, value);
    if (found == expected) return;
    expected = found;
  }
}

// The first bin whose running sum reaches `needed`; kBins if none does.
template <class T>
__device__ int bin_reaching(const T (&sums)[kBins], Weight needed) {
  int low = 0;
  for (int high = kBins; low < high;) {
    const int middle = (low + high) / 2;
    if (sums[middle] < needed) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class T>
__device__ Weight sum_before(const T (&sums)[kBins], int bin) {
  return bin > 0 ? sums[bin - 1] : 0;
}

// One request's draw. All threads of a block call each public function together.
class FilteredDraw {
 public:
  __device__ FilteredDraw(const SampleRequest& request, ScoredToken best, const SamplingScratch& scratch, int row)
      : settings_(request.settings),
        position_(request.position),
        best_(best),
        logits_(scratch.adjusted.row(row)),
        pieces_(scratch.pieces.row(row)),
        row_bins_(scratch.bins[row]),
        listed_(scratch.listed.row(row)) {}

  // Adds one of `slices` parts of the row to its bins. True in the block that adds the last.
  __device__ bool add_slice(int slice, int slices, float own_best) const {
    clear_bins(bins(), threadIdx.x, kChoiceThreads);
    __syncthreads();
    // The likeliest token passes every filter, so a winner must beat its draw. Few can, and as the noise is below
    // -log(uniform), the others are ruled out without a logarithm. The margin covers all rounding.
    const float reach = -1.01F * log1pf(-noise_uniform(settings_.seed, position_, best_.token));
    each_token(slice, slices, last_bin_of_top_k(own_best), [&](ScoredToken token, int bin) {
      atomicAdd(&bins().count[bin], 1);
      add_in_shared(bins().mass[bin], mass(token.score));
      if (noise_uniform(settings_.seed, position_, token.token) > weight(token.score) * reach) return;
      if (passes_min_p(token.score)) raise_in_shared(bins().best_draw[bin], pack_draw(with_noise(token)));
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += kChoiceThreads) {
      if (bins().count[bin] == 0) continue;
      atomicAdd(&row_bins_.count[bin], bins().count[bin]);
      atomicAdd(&row_bins_.mass[bin], bins().mass[bin]);
      if (bins().best_draw[bin] != 0) atomicMax(&row_bins_.best_draw[bin], bins().best_draw[bin]);
    }
    return arrives_last(&row_bins_.ticket, slices);
  }

  // Once all slices are added.
  __device__ int draw() const {
#pragma unroll
    for (int first = 0; first < kBins; first += kChoiceThreads) {
      const int bin = first + threadIdx.x;
      bins().mass[bin] = __ldcg(&row_bins_.mass[bin]);
      bins().best_draw[bin] = __ldcg(&row_bins_.best_draw[bin]);
      bins().count[bin] = __ldcg(&row_bins_.count[bin]);
    }
    accumulate(bins().count);
    accumulate(bins().mass);

    // Top-p is a share of what top-k keeps. Of its last bin, top-k keeps at most all, and at least an even share.
    const int k_bin = bin_reaching(bins().count, needed_count());
    const Weight most_total = bins().mass[min(k_bin, kBins - 1)];
    Weight least_total = most_total;
    if (k_bin < kBins) {
      const Weight count = sum_before(bins().count, k_bin);
      const Weight mass = sum_before(bins().mass, k_bin);
      least_total = mass + (most_total - mass) / (bins().count[k_bin] - count) * (needed_count() - count);
    }
    const int last_bin = min(k_bin, bin_reaching(bins().mass, needed_mass(most_total)));
    const int token = best_draw(min(last_bin + 1, kBins), no_candidate());
    // It stays if it would even as the last of its bin.
    const float logit = logits_[token];
    if (logit == best_.score) return token;
    const int bin = bin_of(logit);
    if (bins().count[bin] <= needed_count() && bins().mass[bin] - mass(logit) < needed_mass(least_total)) return token;
    return draw_at_threshold(k_bin);
  }

 private:
  static constexpr Weight kUnreachable = ~Weight{0};

  // The block's own counts and masses, and in draw() the whole row's as running sums.
  __device__ static LogitBins& bins() {
    __shared__ LogitBins bins;
    return bins;
  }

  __device__ float relative(float logit) const { return (logit - best_.score) / settings_.temperature; }
  __device__ float weight(float logit) const { return expf(relative(logit)); }
  __device__ Weight mass(float logit) const { return static_cast<Weight>(weight(logit) * 0x1p40F); }
  __device__ bool passes_min_p(float logit) const {
    return settings_.min_p <= 0 || relative(logit) >= logf(settings_.min_p);
  }
  __device__ ScoredToken with_noise(ScoredToken token) const {
    return {relative(token.score) + gumbel_noise(settings_.seed, position_, token.token), token.token};
  }

  // A token stays if those above it count, and weigh, less than these.
  __device__ Weight needed_count() const { return settings_.top_k > 0 ? settings_.top_k : kUnreachable; }
  __device__ Weight needed_mass(Weight total) const {
    if (settings_.top_p >= 1) return kUnreachable;
    return max(static_cast<Weight>(ceil(static_cast<double>(total) * settings_.top_p)), Weight{1});
  }

  // The bins are the leading bits of the distance below the best logit, 128 for each doubling, so that they suit flat
  // and peaked rows alike. Tokens that lie 32 below get kBins: they have no mass, and no noise lifts them that far.
  __device__ int bin_of(float logit) const {
    constexpr float kOffset = 0x1p-7F;
    constexpr float kEnd = kOffset * (1 << kBins / 128);
    static_assert(kEnd == 32);
    const float distance = kOffset - relative(logit);
    return distance < kEnd ? static_cast<int>((__float_as_uint(distance) - __float_as_uint(kOffset)) >> 16) : kBins;
  }

  // A bound that spares a small top-k most pieces: the k-th best token is at least as good as the k-th best of the
  // maxima of some groups of pieces.
  __device__ int last_bin_of_top_k(float own_best) const {
    constexpr int kGroups = 64;
    constexpr int kGroupLanes = kChoiceThreads / kGroups;
    if (needed_count() > kGroups) return kBins - 1;
    __shared__ int tops[kGroups];
    __shared__ int last;
    const int top = bin_of(warp_max<kGroupLanes>(own_best));
    if (threadIdx.x % kGroupLanes == 0) tops[threadIdx.x / kGroupLanes] = top;
    if (threadIdx.x == 0) last = 0;
    __syncthreads();
    float above = 0;
#pragma unroll
    for (int i = 0; i < kGroups; i += kGroupLanes) above += tops[i + threadIdx.x % kGroupLanes] < top ? 1 : 0;
    if (warp_sum<kGroupLanes>(above) < settings_.top_k && threadIdx.x % kGroupLanes == 0) atomicMax(&last, top);
    __syncthreads();
    return min(last, kBins - 1);
  }

  // Calls visit(token, bin) for a slice's tokens up to `last_bin`, and reads only the pieces that have some.
  template <class Visit>
  __device__ void each_token(int slice, int slices, int last_bin, const Visit& visit) const {
    const int stride = slices * kChoiceWarps;
    for (int first = warp_index() * slices + slice; first < pieces_.size(); first += kWarp * stride) {
      const int own = first + lane_index() * stride;
      const bool wanted = own < pieces_.size() && bin_of(pieces_[own].adjusted_best.score) <= last_bin;
      for (uint32_t lanes = __ballot_sync(kAllLanes, wanted); lanes != 0; lanes &= lanes - 1) {
        const int piece = first + (__ffs(lanes) - 1) * stride;
        float logits[kLaneTokens];
        load_piece(logits_, piece, logits);
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          if (const int bin = bin_of(logits[i]); bin <= last_bin) visit({logits[i], token_of(piece, i)}, bin);
        }
        __syncwarp();
      }
    }
  }

  // The best of the threads' `own` draws and those of the bins before `end`; without any, the likeliest token.
  __device__ int best_draw(int end, ScoredToken own) const {
    for (int bin = threadIdx.x; bin < end; bin += kChoiceThreads) own = better(own, unpack_draw(bins().best_draw[bin]));
    const int token = block_best(own).token;
    return token == no_candidate().token ? best_.token : token;
  }

  __device__ int count_in(int bin) const { return bins().count[bin] - sum_before(bins().count, bin); }

  template <class Visit>
  __device__ void search_for_bin(int wanted, const Visit& visit) const {
    each_token(0, 1, wanted, [&](ScoredToken token, int bin) {
      if (bin == wanted) visit(token);
    });
  }

  // Lists a bin's tokens, if they fit, so that the passes of a radix select need not search the row.
  __device__ void open_bin(int bin) const {
    __shared__ int count;
    if (count_in(bin) > listed_.size()) return;
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    search_for_bin(bin, [&](ScoredToken token) { listed_[atomicAdd(&count, 1)] = token; });
    __syncthreads();
  }

  // `bin` is the latest that was opened.
  template <class Visit>
  __device__ void each_in_bin(int bin, const Visit& visit) const {
    const int count = count_in(bin);
    if (count > listed_.size()) return search_for_bin(bin, visit);
    for (int i = threadIdx.x; i < count; i += kChoiceThreads) visit(listed_[i]);
  }

  // The key of the logit in `bin` at which a filter has all that it needs.
  template <class T, class WeightOf>
  __device__ uint32_t threshold_in(int bin, const T (&sums)[kBins], Weight needed, const WeightOf& weight_of) const {
    return select_threshold(needed - sum_before(sums, bin), [&](const auto& add) {
      each_in_bin(bin, [&](ScoredToken token) { add(ordered_key(token.score), weight_of(token.score)); });
    });
  }

  // The mass of all tokens from the key `floor` up, which lies in `bin`.
  __device__ Weight mass_from(int bin, uint32_t floor) const {
    __shared__ Weight total;
    if (threadIdx.x == 0) total = sum_before(bins().mass, bin);
    __syncthreads();
    Weight own = 0;
    each_in_bin(bin, [&](ScoredToken token) { own += ordered_key(token.score) >= floor ? mass(token.score) : 0; });
    add_in_shared(total, own);
    __syncthreads();
    return total;
  }

  // Top-k or top-p cuts in some bin, or draw() would have had no doubt.
  __device__ int draw_at_threshold(int k_bin) const {
    uint32_t floor = 0;
    Weight total = bins().mass[kBins - 1];
    if (k_bin < kBins) {
      open_bin(k_bin);
      floor = threshold_in(k_bin, bins().count, needed_count(), [](float /*logit*/) { return Weight{1}; });
      total = mass_from(k_bin, floor);
    }
    const int p_bin = bin_reaching(bins().mass, needed_mass(total));
    if (p_bin < kBins) {
      if (p_bin != k_bin) open_bin(p_bin);
      floor = threshold_in(p_bin, bins().mass, needed_mass(total), [&](float logit) { return mass(logit); });
    }
    const int last_bin = min(k_bin, p_bin);
    ScoredToken own = no_candidate();
    each_in_bin(last_bin, [&](ScoredToken token) {
      if (ordered_key(token.score) >= floor && passes_min_p(token.score)) own = better(own, with_noise(token));
    });
    return best_draw(last_bin, own);
  }

  SamplingSettings settings_;
  int32_t position_;
  ScoredToken best_;
  std::span<const float> logits_;
  std::span<const LogitPiece> pieces_;
  LogitBins& row_bins_;
  std::span<ScoredToken> listed_;
};

}  // namespace volley::cuda::sampling
