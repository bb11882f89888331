// Passes each sampled token on, and stops the slots that drew an end token. A slot that had stopped
// gives the first end token once, and -1 when it no longer runs.

#include "tensors.cuh"

struct Params {
  Ints<PER_SLOT> topk_ids;
  Ints<PER_SLOT> stop_flags;
  Ints<PER_SLOT> next_tokens;
  const Ints<PER_SLOT> seq_lens;
  const Ints<> end_ids;
  bool beam_search;
  bool stops_all;
  int slots;
};

extern "C" __global__ void stop_at_ends(const __grid_constant__ Params p) {
  for (int64_t slot : in_grid(p.slots)) {
    const bool had_stopped = p.stop_flags[slot], is_idle = p.seq_lens[slot] == 0;
    int64_t token = p.topk_ids[slot];
    if (had_stopped && !p.stops_all) token = p.end_ids[0];
    if ((had_stopped || p.stops_all) && is_idle) token = -1;
    p.topk_ids[slot] = token;
    if (p.stops_all || !(had_stopped && is_idle)) p.next_tokens[slot] = token;
    if (p.stops_all || (!p.beam_search && p.end_ids.has(token))) p.stop_flags[slot] = true;
  }
}
