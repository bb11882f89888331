// Rewrites a checkpoint's scales and zero points as [features, groups]. A thread takes one group.
//
// Constants: Scale (type of the result), and those of checkpoint.cuh.

#include "common/ptx/sync.cuh"
#include "linear/import/checkpoint.cuh"

struct Params {
  Checkpoint checkpoint;
  Rows<const int32_t>
      sources;  // null, or the checkpoint's group for each of the result's; -1 is NaN
  Rows<Scale> scales;
  Rows<int8_t> zeros;
  int groups;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    import_scales(const __grid_constant__ Params p) {
  const int64_t thread = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  const int feature = thread / p.groups, group = thread % p.groups;
  release_next_kernel();
  wait_for_prior_kernel();
  if (feature >= p.checkpoint.features) return;

  const int source = p.sources ? load_word<int32_t>(p.sources.row(blockIdx.y) + group) : group;
  const ZeroAndScale found =
      source < 0 ? ZeroAndScale{0, NAN} : p.checkpoint.group(feature, source);
  store_word(p.scales.row(blockIdx.y, feature) + group, from_float<Scale>(found.scale));
  if (HAS_ZEROS) {
    store_word(p.zeros.row(blockIdx.y, feature) + group, int8_t(found.zero - MIDDLE_CODE));
  }
}
