// Cuts groups of rows into the tiles that a grouped product works through (linear/groups.cuh).
#pragma once

#include "common/scan.cuh"
#include "linear/groups.cuh"

struct TileList {
  int* tiles;  // null if nobody wants the list
  int* num_tiles;
  int* num_drawn;
  int capacity;
  int tile_tokens;

  // `group(index)` gives all of a group's rows as one RowTile. The whole block must call it.
  template <typename Group>
  __device__ void write(int num_groups, Group group) const {
    if (tiles == nullptr) return;
    const auto tiles_of = [&](int index) { return ceil_div(group(index).tokens, tile_tokens); };
    const auto put_tiles = [&](int index, int64_t entry, int64_t) {
      for (RowTile rest = group(index); rest.tokens > 0 && entry < capacity; ++entry) {
        put(entry, rest);
        rest.first_token += tile_tokens;
        rest.tokens -= tile_tokens;
      }
    };
    __shared__ ItemScan<THREADS> scan;
    const int64_t total = scan_items(scan, num_groups, tiles_of, put_tiles);
    for (int64_t entry = total + threadIdx.x; entry < capacity; entry += THREADS) put(entry, {});
    if (threadIdx.x > 0) return;
    store_word(num_tiles, int(total < capacity ? total : capacity));
    store_word(num_drawn, 0);
  }

  __device__ void put(int64_t entry, RowTile rows) const {
    Vector<int, 4> fields;
    fields[0] = rows.weight_batch;
    fields[1] = rows.batch;
    fields[2] = rows.first_token;
    fields[3] = min(rows.tokens, tile_tokens);
    store(tiles + 4 * entry, fields);
  }
};
