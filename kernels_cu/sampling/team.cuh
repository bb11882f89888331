// The blocks that work on one row together. Each keeps the same state in its shared memory and
// takes the same decisions; they divide only the reading of the row.
#pragma once

// The team of one block. sampling/sm90/find_cut_sm90.cu has a team of several.
//
// All threads of a team call `add_up` and `broadcast` together, each for a place of its own in
// shared memory, and with one block they have nothing to do.
struct OneBlock {
  // Whether this block is the one that takes the job of this number.
  __device__ bool takes(int job) const { return true; }

  // Leaves in every block the sums of the counts of all.
  template <typename Counts>
  __device__ void add_up(Counts&) const {}

  // Leaves in every block the value of the one that is its source.
  __device__ void broadcast(float&, bool is_source) const {}
};
