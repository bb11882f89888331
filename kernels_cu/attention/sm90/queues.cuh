// The Hopper kernel's work: plan_pieces.cu lists the requests in two queues, and blocks draw
// pieces from them until both are empty.
//
// Constants: TILE_ROWS, TILE_KEYS.
#pragma once

#include "attention/schedule.cuh"
#include "common/warp.cuh"

// Tensor cores bound a request with many rows, and memory one with few.
constexpr int MANY_ROWS = 0, FEW_ROWS = 1, NUM_QUEUES = 2;

// Every third block starts on the few rows, so that a mixed batch uses both at once.
__device__ inline int first_queue() { return blockIdx.x % 3 == 2 ? FEW_ROWS : MANY_ROWS; }

// A request's pieces have consecutive numbers. They go through its KV heads a section at a time,
// whose keys fit in L2, and in each section from the last (longest) query tile to the first.
struct Entry {
  Request request;
  int first_piece;
  int end_piece;
  int section_heads;
  int parts;       // into which each query tile's keys are split, at most
  int first_slot;  // of the partial results
};

struct Queue {
  int num_drawn;
  int num_pieces;
  int num_entries;
};

struct Queues {
  Queue* queues;   // [queue]
  Entry* entries;  // [queue, request]
};

// A query tile of one KV head, with some or all of its keys. One without rows ends the work.
struct HeadPiece {
  Request request;
  QueryTile tile;
  int kv_head;
  Span key_tiles;    // never empty
  Span seen_by_all;  // keys that need no window
  int slot;          // of its partial result, or NOT_SPLIT
  bool is_first;     // among the parts
};

// There is a record for every two slots, and a split tile has at least two.
__device__ inline int record_of(int first_slot) { return first_slot / 2; }

// One warp's view of the queues.
class PieceSource {
 public:
  __device__ PieceSource(const Problem& p, const Queues& work, const Splits& splits)
      : p(p), work(work), splits(splits) {}

  __device__ HeadPiece draw() {
    while (queues_left > 0) {
      Queue& from = work.queues[queue];
      const int num_pieces = from.num_pieces, num_entries = from.num_entries;
      int number = 0;
      if (lane_index() == 0) number = atomicAdd(&from.num_drawn, 1);
      number = __shfl_sync(FULL_WARP, number, 0);
      if (number < num_pieces) {
        const HeadPiece piece = piece_of(entry_of(number, num_entries), number);
        if (piece.tile.num_rows > 0) return piece;
      } else {
        queue = NUM_QUEUES - 1 - queue;
        cursor = 0;
        --queues_left;
      }
    }
    return {};
  }

 private:
  // Numbers only grow, so the search goes on from where the last one ended.
  __device__ Entry entry_of(int number, int num_entries) {
    const Entry* entries = work.entries + queue * p.num_requests;
    for (int passed = WARP_SIZE; passed == WARP_SIZE; cursor += passed) {
      const int index = cursor + lane_index();
      const bool is_passed = index < num_entries && entries[index].end_piece <= number;
      passed = __popc(__ballot_sync(FULL_WARP, is_passed));
    }
    return entries[cursor];
  }

  // Has no rows if the tile has too few keys for this part.
  __device__ HeadPiece piece_of(const Entry& entry, int number) const {
    const int num_tiles = p.num_query_tiles<TILE_ROWS>(entry.request);
    const uint32_t head_pieces = num_tiles * entry.parts;
    const uint32_t section_pieces = head_pieces * entry.section_heads;
    const uint32_t in_request = number - entry.first_piece;
    const uint32_t in_section = in_request % section_pieces;
    const int first_head = in_request / section_pieces * entry.section_heads;
    const uint32_t heads = min(entry.section_heads, p.num_kv_heads - first_head);
    const int kv_head = first_head + in_section % heads;
    const int part = in_section / heads % entry.parts;
    const int index = num_tiles - 1 - in_section / heads / entry.parts;

    const QueryTile tile = p.query_tile<TILE_ROWS>(entry.request, index);
    const Span tokens = p.tokens_of(tile);
    Span key_tiles = p.keys_of_any(entry.request, tokens).tiles<TILE_KEYS>();
    key_tiles.end = max(key_tiles.end, 1);
    const uint32_t size = key_tiles.size(), parts = min(entry.parts, key_tiles.size());
    if (part >= parts) return {};
    int slot = NOT_SPLIT;
    if (parts > 1) {
      const int first_slot = entry.first_slot + index * entry.parts;
      if (kv_head == 0 && part < parts / 2 && lane_index() == 0) {
        splits.records[record_of(first_slot) + part] = {tile, first_slot, int(parts), part,
                                                        int(parts / 2)};
      }
      slot = first_slot + part;
      key_tiles = {key_tiles.begin + int(size * part / parts),
                   key_tiles.begin + int(size * (part + 1) / parts)};
    }
    const Span seen_by_all = p.keys_of_all(entry.request, tokens);
    return {entry.request, tile, kv_head, key_tiles, seen_by_all, slot, part == 0};
  }

  const Problem& p;
  const Queues& work;
  const Splits& splits;
  int queue = first_queue();
  int queues_left = NUM_QUEUES;
  int cursor = 0;
};
