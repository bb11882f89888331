// Stands in for the header that ops/attention/hooks.py writes when a call has users' hooks.
#pragma once

constexpr bool HAS_HOOKS = false;

struct HookArguments {
  bool unused;

  __device__ float apply(float score, int request, int head, int token, int query, int key) const {
    return score;
  }
};
