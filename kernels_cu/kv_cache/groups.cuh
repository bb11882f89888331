// The scales of NVFP4 keys or values: element = code * its group's scale * global_scale.
#pragma once

#include "common/arrays.cuh"

constexpr int GROUP_CHANNELS = 16;

// A field of Params, which ops/common/cache_groups.py fills.
struct Groups {
  Rows<float8_e4m3fn> scales;  // [layer, page, slot, kv_head, group], or null
  Floats global_scale;
};
