// A slot with nothing cached has accepted nothing.

#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> accept_num;
  const Ints<PER_SLOT> seq_lens_decoder;
  int slots;
};

extern "C" __global__ void clear_accepted(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    if (p.seq_lens_decoder[slot] == 0) p.accept_num[slot] = 0;
  }
}
