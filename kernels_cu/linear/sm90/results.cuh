// The Hopper GEMM's epilogue. Each warp finishes and stores its own strip:
// 16-bit results in aligned rows through TMA, and the rest one by one. So too a
// strip with a result that overflows, where the product minds that.
#pragma once

#include "common/ptx/tma.cuh"
#include "linear/sm90/shared.cuh"

static_assert(!(GROUPED && ACCUMULATES));

// Totals the splits from the first to the last, of which `sums` are number OWN.
template <int OWN>
__device__ void add_in_order(Sums& sums, const Inbox& inbox) {
#pragma unroll
  for (int q = 0; q < THREAD_QUADS; ++q) {
    Quad quads[SPLITS];
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
      if (split == OWN) continue;
      quads[split] = load<4>(inbox.sums[split - (split > OWN)][q][lane_index()].elements);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Sum total = OWN == 0 ? sums[4 * q + i] : quads[0][i];
#pragma unroll
      for (int split = 1; split < SPLITS; ++split) {
        total += split == OWN ? sums[4 * q + i] : quads[split][i];
      }
      sums[4 * q + i] = total;
    }
  }
}

// Adds up a warp's sums for split-K in one of its blocks, and says whether that is this block. The
// order is the same in all, so that the bits do not depend on the shape of the tile.
__device__ inline bool add_splits(Sums& sums, int warp) {
  Inbox& inbox = reinterpret_cast<Inbox*>(shared().stages)[warp / SPLITS];
  Mbarrier& filled = shared().inbox_filled[warp / SPLITS];
  const int split = split_index(), owner = warp % SPLITS;
  cluster_sync_relaxed();  // The other roles count as arrived once they have ended.
  if (owner != split) {
#pragma unroll
    for (int q = 0; q < THREAD_QUADS; ++q) {
      Quad quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) quad[i] = sums[4 * q + i];
      store_async(&inbox.sums[split - (split > owner)][q][lane_index()], owner, quad.words[0],
                  filled);
    }
    return false;
  }
  if (elect_one()) filled.arrive_expecting(sizeof(inbox.sums));
  filled.wait(0);
  static_assert(SPLITS <= 4);
  if (SPLITS <= 2 || owner < 2) {
    add_in_order<0>(sums, inbox);  // the first two may change places
  } else if (SPLITS == 3 || owner == 2) {
    add_in_order<2>(sums, inbox);
  } else {
    add_in_order<3>(sums, inbox);
  }
  return true;
}

// This thread's results.
struct Results {
  const Problem& problem;
  const Sums& sums;
  Strip strip;
  int repeated_tokens;

  // Whether another tile adds this token's results. This one then adds -0, which changes nothing.
  __device__ bool is_taken(int token_group, int j) const {
    return ACCUMULATES && strip.token(token_group, j) < repeated_tokens;
  }

  __device__ float operator()(int token_group, int output_group, int j) const {
    if (is_taken(token_group, j)) return -0.0f;
    const float first = finished(token_group, output_group * OUTPUT_FEATURES, j);
    if constexpr (GATED)
      return gated(problem, first, finished(token_group, 2 * output_group + 1, j));
    return activated(first);
  }

  __device__ float finished(int token_group, int feature_group, int j) const {
    const float sum = sums[sum_index(token_group, feature_group, j)];
    if (!HAS_FACTORS) return sum;
    const TileFactors& factors = shared().factors;
    const float token_factor = factors.tokens[strip.token(token_group, j)];
    if (!FEATURES_DIFFER) return sum * token_factor;
    return finish(sum, token_factor, factors.features[strip.feature(feature_group, j)]);
  }
};

__device__ inline void put_result(const Problem& problem, Out* out, float result) {
  Vector<float, 1> one;
  one[0] = result;
  put_results(problem, out, one);
}

// Whether any of the warp's real results does.
__device__ inline bool any_overflows(const Results& results, int tokens) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_GROUPS; ++i) {
    const int t = i / 2, j = i % 2;
    float of_token = 0.0f;
#pragma unroll
    for (int o = 0; o < OUTPUT_GROUPS; ++o) of_token = fmaxf(of_token, fabsf(results(t, o, j)));
    if (results.strip.token(t, j) < tokens) largest = fmaxf(largest, of_token);
  }
  return __any_sync(FULL_WARP, overflows(largest));
}

__device__ inline void store_each(const Results& results, const Tile& tile,
                                  const Problem& problem) {
#pragma unroll
  for (int i = 0; i < 2 * TOKEN_GROUPS; ++i) {
    const int t = i / 2, j = i % 2, token = results.strip.token(t, j);
    Out* row = problem.out.row(tile.batch, tile.first_token + token) + tile.first_output;
    const bool is_own = token < tile.tokens(problem) && !results.is_taken(t, j);
    const int row_end = is_own ? problem.outputs - tile.first_output : 0;
#pragma unroll
    for (int o = 0; o < OUTPUT_GROUPS; ++o) {
      const int output = results.strip.output(o, j);
      if (output < row_end) put_result(problem, row + output, results(t, o, j));
    }
  }
}

// A warp's panel of this number, and where in the strip its first result belongs.
struct PanelPlace {
  static constexpr int ACROSS = 8 * OUTPUT_GROUPS / PANEL_OUTPUTS;
  int token, output;
  Panel* panel;

  __device__ PanelPlace(Stage& kept, int warp, int index) {
    token = index / ACROSS * PANEL_TOKENS;
    output = index % ACROSS * PANEL_OUTPUTS;
    panel = index < SPARE_PANELS
                ? reinterpret_cast<Panel*>(shared().spare_panels) + warp * SPARE_PANELS + index
                : reinterpret_cast<Panel*>(&kept) + warp * STAGE_PANELS + index - SPARE_PANELS;
  }
};

// Puts the results from this token and output of the strip on in a panel, as 8 x 8 matrices.
template <typename Half>
__device__ void fill_panel(Panel& panel, const Results& results, int token, int output) {
  constexpr int ACROSS = PANEL_OUTPUTS / 8, MATRICES = PANEL_TOKENS / 8 * ACROSS;
  static_assert(MATRICES % 4 == 0 || !STORES_PANELS);
  uint32_t pairs[MATRICES / 4][4];  // all made first: reads of factors cannot pass a stmatrix
#pragma unroll
  for (int m = 0; m < MATRICES; ++m) {
    const int t = token / 8 + m / ACROSS, o = output / 8 + m % ACROSS;
    pairs[m / 4][m % 4] = pack_pair<Half>(results(t, o, 0), results(t, o, 1));
  }
#pragma unroll
  for (int first = 0; first < MATRICES; first += 4) {
    const uint32_t m = first + lane_index() / 8, row = m / ACROSS * 8 + lane_index() % 8;
    stmatrix<WEIGHTS_ARE_A>(panel.at(row, m % ACROSS * 8), pairs[first / 4]);
  }
}

// TMA would run on into the next group, so the warp stores panels in which one ends.
__device__ inline void store_partial_panels(const Problem& problem, const Tile& tile, Stage& kept,
                                            int warp) {
  constexpr int VECTOR = 8, ROW_VECTORS = PANEL_OUTPUTS / VECTOR;
#pragma unroll 1
  for (int index = 0; index < WARP_PANELS; ++index) {
    const PanelPlace place(kept, warp, index);
    const Strip strip(warp);
    const int token = strip.first_token + place.token, rows = tile.group_tokens - token;
    for (int i = lane_index(); rows < PANEL_TOKENS && i < rows * ROW_VECTORS; i += WARP_SIZE) {
      const int row = i / ROW_VECTORS, column = i % ROW_VECTORS * VECTOR;
      const int output = tile.first_output + strip.first_output() + place.output + column;
      const uint8_t* bytes = place.panel->data + Panel::swizzled(row, 2 * column);
      Out* out = problem.out.row(tile.batch, tile.first_token + token + row) + output;
      if (output < problem.outputs) store_word(out, load_word<uint4>(bytes));
    }
  }
  __syncwarp();
}

// Holds a warp until no consumer still reads the stages. Warps may wait in different places.
__device__ inline void sync_consumers() {
  constexpr int COUNT = CONSUMER_WARPS * WARP_SIZE;
  GROUPED || MINDS_OVERFLOW ? barrier_sync_apart(1, COUNT) : barrier_sync(1, COUNT);
}

// Hands a full panel to TMA, unless its group ends in it.
__device__ inline void send_panel(const PanelPlace& place, const Tile& tile, const TensorMap& out,
                                  Strip strip) {
  fence_async_shared();
  __syncwarp();
  const int row = strip.first_token + place.token;
  if (!elect_one() || (GROUPED && row + PANEL_TOKENS > tile.group_tokens)) return;
  const int output = tile.first_output + strip.first_output() + place.output;
  const int at[] = {tile.batch, tile.first_token + row, output};
  if constexpr (ACCUMULATES) {
    tma_add(out, at, place.panel);
  } else {
    tma_store(out, at, place.panel);
  }
}

// TMA is slower than the warps, so it gets each panel as soon as that is full. Leaves
// two groups of stores under way: first those from the kept stage, then the spare panels'.
template <typename Half>
__device__ void store_panels(const Sums& sums, const Problem& problem, const Tile& tile,
                             const TensorMap& out, Stage& kept, int warp) {
  const Strip strip(warp);
  tma_store_wait<0>();
  __syncwarp();
  if (STAGE_PANELS > 0 && SPLITS == 1) sync_consumers();
#pragma unroll
  for (int i = WARP_PANELS - 1; i >= 0; --i) {
    const PanelPlace place(kept, warp, i);
    if (TOKEN_PARTS == 1 || place.token < tile.group_tokens) {
      fill_panel<Half>(*place.panel, {problem, sums, strip, tile.repeated_tokens}, place.token,
                       place.output);
      send_panel(place, tile, out, strip);
    }
    if (i == SPARE_PANELS || i == 0) tma_store_commit();
  }
  if (GROUPED && tile.group_tokens % PANEL_TOKENS) store_partial_panels(problem, tile, kept, warp);
}

struct Writer {
  const Problem& problem;
  const TensorMap& out;
  int warp;
  Slot<1> factor_slot;

  __device__ void write(Sums& sums, const Tile& tile, Stage& kept) {
    if (SPLITS > 1 && !add_splits(sums, warp)) return;
    if (HAS_FACTORS) shared().factor_ring.wait_filled(factor_slot);
    const Results results = {problem, sums, Strip(warp), tile.repeated_tokens};
    if constexpr (!STORES_PANELS) {
      store_each(results, tile, problem);
    } else if (MINDS_OVERFLOW && any_overflows(results, tile.tokens(problem))) {
      if (STAGE_PANELS > 0 && SPLITS == 1) sync_consumers();
      store_each(results, tile, problem);
    } else {
      store_panels<Out>(sums, problem, tile, out, kept, warp);
    }
    if (HAS_FACTORS) shared().factor_ring.release(factor_slot);
    factor_slot.advance();
  }

  // Does what other warps wait for in `write`, and no more.
  __device__ void skip() {
    if (STAGE_PANELS > 0) sync_consumers();
    if (!HAS_FACTORS) return;
    shared().factor_ring.wait_filled(factor_slot);
    shared().factor_ring.release(factor_slot);
    factor_slot.advance();
  }
};
