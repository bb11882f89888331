// Deals query tiles out to blocks on the device, from lengths that the host never sees.
#pragma once

#include "attention/problem.cuh"
#include "attention/splits.cuh"
#include "common/scan.cuh"

constexpr int NOT_SPLIT = -1;

// A query tile with some or all of its keys.
struct Piece {
  Request request;
  QueryTile tile;
  Span key_tiles;
  int slot;       // of its partial result, or NOT_SPLIT
  bool is_first;  // among the tile's pieces
};

// Whole tiles, a block each, the last (and under a causal mask the longest) first.
//
// Packed request r owns the numbers from (its first row) / TILE_ROWS + r. That leaves at most one
// unused after each request, and lets a block find its own by bisection.
template <int TILE_ROWS, int TILE_KEYS, typename Visit>
__device__ void visit_whole_tile(const Problem& p, int number, Visit visit) {
  if (p.num_requests == 0) return;
  const int max_rows = p.tokens.length * p.output.group.value;
  const auto first_number = [&](int index) {
    if (!p.tokens) return index * ceil_div(max_rows, TILE_ROWS);
    return p.tokens[index] * p.output.group.value / TILE_ROWS + index;
  };
  Span candidates = {0, p.num_requests};
  while (candidates.size() > 1) {
    const int middle = candidates.begin + candidates.size() / 2;
    (first_number(middle) <= number ? candidates.begin : candidates.end) = middle;
  }
  const Request request = p.request(candidates.begin);
  const int index = number - first_number(request.index);
  if (index < 0 || index >= p.num_query_tiles<TILE_ROWS>(request)) return;
  const QueryTile tile = p.query_tile<TILE_ROWS>(request, index);
  const Span keys = p.keys_of_any(request, p.tokens_of(tile));
  visit(Piece{request, tile, keys.tiles<TILE_KEYS>(), NOT_SPLIT, true});
}

// Stream-K. All the work of a KV head lies on one line: request after request, query tile
// after query tile, one step for each tile of keys and one more for starting and finishing. Each
// worker takes an equal stretch of it, so only the tiles at a stretch's two ends can be split.
// The host sees to it that the line has fewer than 2^30 steps.
//
// With `tile_parts` workers for each query tile, steps are instead rounded up to a multiple of
// that. Requests of one length then give each worker a single piece.
template <int TILE_ROWS, int TILE_KEYS>
struct Stretch {
  Request request;
  Span key_tiles;
  int num_query_tiles;
  int tile_steps;

  __device__ Stretch(const Problem& p, int index, int tile_parts) : request(p.request(index)) {
    key_tiles = p.keys_of_any(request, request.tokens).template tiles<TILE_KEYS>();
    num_query_tiles = p.num_query_tiles<TILE_ROWS>(request);
    tile_steps = tile_parts > 1 ? ceil_div(max(key_tiles.size(), 1), tile_parts) * tile_parts
                                : key_tiles.size() + 1;
  }

  __device__ int steps() const { return num_query_tiles * tile_steps; }
};

// A worker's part of the line, and the first request that reaches into it.
struct Share {
  int tile_parts;
  int size;
  int begin;
  int end;
  int request_start;
  int request;
};

struct ShareSearch {
  int warp_steps[THREADS / WARP_SIZE];
  int request_start;
  int request;
};

// Every thread of the block measures a run of requests; the one whose run holds the share's
// beginning walks it again.
template <int TILE_ROWS, int TILE_KEYS>
__device__ Share find_share(const Problem& p, int worker, int num_workers, ShareSearch& search,
                            int tile_parts = 1) {
  const auto steps_of = [&](int index) {
    return Stretch<TILE_ROWS, TILE_KEYS>(p, index, tile_parts).steps();
  };
  const auto share_of = [&](int total) {
    const int size = ceil_div(total, num_workers);
    return Share{tile_parts, size, worker * size, min((worker + 1) * size, total), 0, 0};
  };
  if (p.num_requests == 1) return share_of(steps_of(0));

  const int run_size = ceil_div(p.num_requests, THREADS), first = threadIdx.x * run_size;
  const Span run = {first, min(first + run_size, p.num_requests)};
  int run_steps = 0;
  for (int index = run.begin; index < run.end; ++index) run_steps += steps_of(index);
  const int run_end = scan_block<THREADS>(run_steps, search.warp_steps);
  int total = 0;
#pragma unroll
  for (int steps : search.warp_steps) total += steps;
  Share share = share_of(total);
  if (share.begin >= total) return share;

  int start = run_end - run_steps;
  if (start <= share.begin && share.begin < run_end) {
    int index = run.begin;
    for (; index < run.end - 1; ++index) {
      const int next_start = start + steps_of(index);
      if (next_start > share.begin) break;
      start = next_start;
    }
    search.request = index;
    search.request_start = start;
  }
  __syncthreads();
  share.request = search.request;
  share.request_start = search.request_start;
  return share;
}

// Visits the pieces of a worker's share. Gives the record of the tile that goes on past its end.
//
// A tile that workers a to b share has the slots a + a to a + b, which no other tile's can meet.
template <int TILE_ROWS, int TILE_KEYS, typename Visit>
__device__ SplitTile visit_share(const Problem& p, int worker, const Share& share, Visit visit) {
  SplitTile record = {};
  if (share.begin >= share.end) return record;
  int request_start = share.request_start;
  for (int index = share.request; request_start < share.end; ++index) {
    const Stretch<TILE_ROWS, TILE_KEYS> stretch(p, index, share.tile_parts);
    const int tile_steps = stretch.tile_steps;
    int t = share.begin > request_start ? (share.begin - request_start) / tile_steps : 0;
    for (; t < stretch.num_query_tiles; ++t) {
      const int first = request_start + t * tile_steps;
      const int last = first + max(stretch.key_tiles.size() - 1, 0);
      if (first >= share.end) break;
      if (last < share.begin) continue;
      const int first_worker = first >= share.begin ? worker : first / share.size;
      const bool is_split = first < share.begin || last >= share.end;
      const QueryTile tile = p.query_tile<TILE_ROWS>(stretch.request, t);
      if (last >= share.end) {
        const int parts = last / share.size - first_worker + 1;
        record = {tile, 2 * first_worker, parts, worker - first_worker, parts - 1};
      }
      const int origin = stretch.key_tiles.begin;
      const Span own = {origin + max(share.begin - first, 0),
                        origin + min(share.end, last + 1) - first};
      const Span keys = p.keys_of_any(stretch.request, p.tokens_of(tile));
      const int slot = is_split ? first_worker + worker : NOT_SPLIT;
      visit(Piece{stretch.request, tile, own & keys.tiles<TILE_KEYS>(), slot,
                  first_worker == worker});
    }
    request_start += stretch.steps();
  }
  return record;
}
