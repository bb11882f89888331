// The tile scheduler: which tiles each block of the Hopper GEMM computes, and in what order.
#pragma once

#include "common/divisor.cuh"
#include "linear/sm90/shared.cuh"

// Counts clusters' tiles. They are numbered down bands of `band_height` tiles of tokens, to and
// fro, so that those at work at one time form a patch whose operands stay in L2.
// If GROUPED, the tiles of tokens are those of a list, and token_tiles is a typical group's.
struct Schedule {
  uint32_t count;
  uint32_t token_tiles;
  uint32_t feature_tiles;
  IndexDivisor batch_tiles;  // On an H100, plain divisions took 280 cycles more a tile.
  IndexDivisor band_tiles;
  IndexDivisor band_height;
  uint32_t weight_batches;
  uint32_t steps;
  int last_first_token;  // TMA is slow past an array's end, so the last tiles overlap.
  int last_first_output;
  Groups groups;
  Layer layer;

  __device__ Tile tile(uint32_t index, uint32_t token_tiles) const {
    const uint32_t batch = batch_tiles.quotient(index), in_batch = batch_tiles.remainder(index);
    const uint32_t band = band_tiles.quotient(in_batch), in_band = band_tiles.remainder(in_batch);
    const uint32_t first_row = band * band_height.value;
    const uint32_t height = min(band_height.value, token_tiles - first_row);
    const uint32_t along =
        height == band_height.value ? band_height.quotient(in_band) : in_band / height;
    const uint32_t row = first_row + in_band - along * height;
    const uint32_t column = band % 2 ? feature_tiles - 1 - along : along;
    const RowTile rows = GROUPED ? listed_rows(row) : counted_rows(batch, row);
    const int own_column = column * FEATURE_PEERS + feature_peer();
    const int first_output = min(own_column * TILE_OUTPUTS, last_first_output);
    const int first_step = steps * split_index() / SPLITS;
    const int own_steps = steps * (split_index() + 1) / SPLITS - first_step;
    return {rows.batch,
            layer.first_matrix() + rows.weight_batch,
            rows.first_token,
            first_output,
            first_step,
            own_steps,
            rows.tokens,
            groups,
            own_first_token(row) - rows.first_token};
  }

  __device__ static int own_first_token(uint32_t row) {
    return (row * TOKEN_PEERS + token_peer()) * TILE_TOKENS;
  }

  __device__ RowTile counted_rows(uint32_t batch, uint32_t row) const {
    const int first_token = min(own_first_token(row), last_first_token);
    return {HAS_LAYER ? 0 : int(min(batch, weight_batches - 1)), int(batch), first_token};
  }

  // An entry of the list serves a cluster.
  __device__ RowTile listed_rows(uint32_t row) const {
    RowTile rows = groups.tile(row);
    const int peers_rows = min(token_peer() * TILE_TOKENS, rows.tokens);
    rows.first_token += peers_rows;
    rows.tokens = min(rows.tokens - peers_rows, TILE_TOKENS);
    return rows;
  }

  // Listed tiles differ in cost. Clusters that took them in turns would drift apart, and no longer
  // share a group's matrix in L2. So the first block's producer draws a number for all the rest.
  __device__ uint32_t deal_out(Slot<DEALS>& slot, uint32_t end, bool draws, uint32_t drawn) const {
    Pipeline<DEALS>& ring = shared().deal_ring;
    uint32_t& deal = shared().deals[slot.stage];
    if (draws) {
      Mbarrier& filled = ring.acquire(slot);
      deal = gridDim.x / CLUSTER + drawn;
      for (int peer = 1; peer < PEERS; ++peer) filled.deliver_to(peer, deal, deal);
      filled.arrive();
    }
    ring.wait_filled(slot);
    const uint32_t index = deal;
    if (peer_index() == 0) {
      ring.release(slot);
    } else if (index < end) {  // After the last tile, the first block may have ended.
      ring.release_to(slot, 0);
    }
    slot.advance();
    return index;
  }

  template <typename Visit>
  __device__ void for_each_tile(Visit visit, bool is_producer = false) const {
    const uint32_t rows = GROUPED ? load_word<int>(groups.num_tiles) : token_tiles;
    const uint32_t end = GROUPED ? rows * feature_tiles : count;
    Slot<DEALS> slot = {};
    for (uint32_t index = blockIdx.x / CLUSTER; index < end;) {
      const bool draws = GROUPED && is_producer && peer_index() == 0;
      const uint32_t drawn = draws ? atomicAdd(groups.num_drawn, 1) : 0;  // arrives meanwhile
      visit(tile(index, rows));
      index = GROUPED ? deal_out(slot, end, draws, drawn) : index + gridDim.x / CLUSTER;
    }
  }
};
