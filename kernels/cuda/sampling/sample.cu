// Sampling for every request of a step, without sorting: masks, penalties, temperature, top-k, top-p, min-p and a
// Gumbel-max draw. The first kernel adjusts the logits and summarises them in pieces of 256, on the whole GPU. The
// second has several blocks for each request, so that any settings take the same launches. A request without filters
// needs only the first of them. One with filters needs all but the last (filters.cuh), which ranks alternatives.

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/sampling/alternatives.cuh"
#include "kernels/cuda/sampling/filters.cuh"
#include "kernels/cuda/sampling/pieces.cuh"

namespace volley::cuda {
namespace sampling {
namespace {

constexpr int kSummaryThreads = 256;
constexpr int kSummaryWarps = kSummaryThreads / kWarp;
// The same for both kernels, so that the second can start beside the first.
constexpr int kSharedPercent = 50;

__device__ bool draws(const SampleRequest& request) {
  return request.forced == kNoToken && request.settings.temperature > 0;
}

__device__ bool filters(const SampleRequest& request) {
  const SamplingSettings& settings = request.settings;
  return draws(request) && (settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0);
}

// The first of the seen tokens from `token` up. A warp probes 32 places at once, since each round waits for memory.
__device__ int first_seen_from(std::span<const SeenToken> seen, int token) {
  int low = 0;
  for (int high = static_cast<int>(seen.size()); low < high;) {
    const int step = ceil_div(high - low, kWarp);
    const int probe = low + (lane_index() + 1) * step - 1;
    low += step * __popc(__ballot_sync(kAllLanes, probe < high && seen[probe].token < token));
    high = min(high, low + step - 1);
  }
  return low;
}

// A piece's seen tokens are neighbours in the list, so the warp takes them together.
__device__ void apply_penalties(const SamplingSettings& settings, std::span<const SeenToken> seen, int piece,
                                float (&logits)[kLaneTokens]) {
  __shared__ float staged[kSummaryWarps][LogitPiece::kTokens];
  float* own = staged[warp_index()];
  const int first = piece * LogitPiece::kTokens;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) own[token_of(0, i)] = logits[i];
  __syncwarp();
  for (int index = first_seen_from(seen, first) + lane_index(); index < seen.size(); index += kWarp) {
    const SeenToken entry = seen[index];
    const uint32_t place = entry.token - first;
    if (place >= LogitPiece::kTokens) break;
    own[place] = penalized(own[place], settings, entry);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) logits[i] = own[token_of(0, i)];
}

__global__ void summarize_logits(const Sampling op, const SamplingScratch scratch) {
  enter_kernel();
  const int row = blockIdx.y;
  const int piece = blockIdx.x * kSummaryWarps + warp_index();
  if (piece >= scratch.pieces.cols) return;
  float logits[kLaneTokens];
  load_piece(op.logits.row(row), piece, logits);
  const SampleRequest request = op.requests[row];
  const SamplingSettings& settings = request.settings;

  ScoredToken raw = no_candidate();
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    if (token_of(piece, i) < op.logits.cols) raw = better(raw, {logits[i], token_of(piece, i)});
  }
  raw = warp_best(raw);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) sum += logits[i] == -INFINITY ? 0 : expf(logits[i] - raw.score);

  if (request.seen.count > 0)
    apply_penalties(settings, op.seen.subspan(request.seen.first, request.seen.count), piece, logits);
  ScoredToken adjusted = no_candidate();
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    const int token = token_of(piece, i);
    if (token >= op.logits.cols) continue;
    float score = mask_allows(request, op.masks, token) ? logits[i] : -INFINITY;
    if (filters(request)) {
      scratch.adjusted[row][token] = score;
    } else if (draws(request)) {
      // Without a filter the draw needs no threshold, so it happens here.
      score += settings.temperature * gumbel_noise(settings.seed, request.position, token);
    }
    adjusted = better(adjusted, {score, token});
  }
  const LogitPiece summary{raw, warp_best(adjusted), warp_sum(sum)};
  if (lane_index() == 0) scratch.pieces[row][piece] = summary;
  if (filters(request)) clear_bins(scratch.bins[row], piece * kWarp + lane_index(), scratch.pieces.cols * kWarp);
}

__global__ void __launch_bounds__(kChoiceThreads, 1) choose_token(const Sampling op, const SamplingScratch scratch) {
  enter_kernel();
  const int row = blockIdx.x;
  const int slice = blockIdx.y;
  const int slices = gridDim.y - 1;
  const SampleRequest request = op.requests[row];
  if (slice > 0 && !(slice < slices ? filters(request) : op.ranks(row))) return;
  const RowSummary summary = summarize_row(scratch.pieces.row(row));
  int token = request.forced == kNoToken ? summary.adjusted_best.token : request.forced;
  const bool possible = summary.raw_sum > 0 && token >= 0 && token < op.logits.cols &&
                        (request.forced != kNoToken || summary.adjusted_best.score > -INFINITY);
  if (slice == slices) {
    const ScoredToken placed = possible ? rank_tokens(op.logits.row(row), scratch.pieces.row(row)) : no_candidate();
    if (threadIdx.x >= kMaxAlternatives) return;
    op.ranked[row].alternatives[threadIdx.x] =
        placed.token < op.logits.cols ? TokenLogprob{placed.token, summary.logprob(placed.score)} : TokenLogprob{};
    return;
  }
  if (possible && filters(request)) {
    const FilteredDraw filtered(request, summary.adjusted_best, scratch, row);
    if (!filtered.add_slice(slice, slices, summary.own_best)) return;
    token = filtered.draw();
  } else if (slice > 0) {
    return;
  }
  if (threadIdx.x != 0) return;
  op.put(row, possible ? Sample{token, summary.logprob(op.logits[row][token]), summary.raw_best.token}
                       : Sample{kNoToken, NAN, kNoToken});
}

}  // namespace
}  // namespace sampling

void sample(const Queue& queue, const Sampling& op, Carver free) {
  using namespace sampling;
  if (op.logits.cols > kMaxVocabulary) {
    throw BadInput("a vocabulary of {} is past the {} that can be sampled on a GPU", op.logits.cols, kMaxVocabulary);
  }
  if (op.requests.empty()) return;
  const int requests = static_cast<int>(op.requests.size());
  const SamplingScratch scratch(free, op.logits.cols, requests);
  const int pieces = scratch.pieces.cols;
  launch<summarize_logits>(queue, "summarize_logits",
                           {.grid = dim3(ceil_div(pieces, kSummaryWarps), requests),
                            .block = kSummaryThreads,
                            .shared_percent = kSharedPercent},
                           op, scratch);
  // At most one block for each SM, so that those with nothing to do delay no others.
  const int slices = std::clamp(queue.architecture.multiprocessors / requests - 1, 1, ceil_div(pieces, kChoiceWarps));
  launch<choose_token>(queue, "choose_token",
                       {.grid = dim3(requests, slices + 1), .block = kChoiceThreads, .shared_percent = kSharedPercent},
                       op, scratch);
}

}  // namespace volley::cuda
