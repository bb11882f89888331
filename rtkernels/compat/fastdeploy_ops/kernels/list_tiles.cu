// The slot of each tile, and its number there, a block to a slot.

#include "totals.cuh"

struct Params {
  const Ints<PER_SLOT> tiles;
  Ints<> batch_ids;
  Ints<> tile_ids;
  int slots;
};

extern "C" __global__ void list_tiles(const __grid_constant__ Params p) {
  const int64_t slot = blockIdx.x,
                start = total(slot, [&](int64_t other) { return p.tiles[other]; });
  for (int64_t i : in_block(lesser(p.tiles[slot], p.tile_ids.all.rows))) {
    p.batch_ids[start + i] = slot;
    p.tile_ids[start + i] = i;
  }
}
