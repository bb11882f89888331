// CUDA's keywords and built-in functions, for the host compiler.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local  // see machine/memory.cpp
#define __align__(bytes) alignas(bytes)

#define threadIdx simulator::thread_index
#define blockIdx simulator::block_index
#define blockDim simulator::block_size
#define gridDim simulator::grid_size

// clang-format off
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

extern "C" {
int printf(const char*, ...);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sinf(float), cosf(float), tanhf(float), erff(float), erfcf(float), sqrtf(float), fabsf(float);
float floorf(float), ceilf(float), truncf(float), rintf(float), ldexpf(float, int);
float powf(float, float), fmaxf(float, float), fminf(float, float), copysignf(float, float);
float fmaf(float, float, float);
void sincosf(float, float*, float*);
double rint(double), floor(double), sqrt(double), fma(double, double, double);
}

inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __saturatef(float x) { return x > 0.0f ? fminf(x, 1.0f) : 0.0f; }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float2int_rn(float x) { return x != x ? 0 : int(fmaxf(fminf(rintf(x), 0x1.fffffep30f), -0x1p31f)); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

template <typename A, typename B> constexpr auto min(A a, B b) { return b < a || a != a ? b : a; }
template <typename A, typename B> constexpr auto max(A a, B b) { return b > a || a != a ? b : a; }
template <typename V> constexpr V abs(V x) { return x < 0 ? -x : x; }
// clang-format on

// Rounds down. The sum in double is exact but for a sliver, which `lost` recovers.
inline float __fmaf_rd(float a, float b, float c) {
  const double product = double(a) * b, sum = product + c, part = sum - product;
  const double lost = (product - (sum - part)) + (c - part);
  const float nearest = sum;
  const bool is_above = nearest > sum || (nearest == sum && lost < 0);
  return is_above ? __builtin_nextafterf(nearest, -__builtin_inff()) : nearest;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// Fibers are never interrupted, so a plain update is atomic.
#define SIMULATOR_ATOMIC(name, updated)                           \
  template <typename V, typename U>                               \
  V name(V* address, U operand, CALL_SITE) {                      \
    simulator::check_access(address, sizeof(V), sizeof(V), site); \
    const V old = *address, value = operand;                      \
    *address = updated;                                           \
    return old;                                                   \
  }
SIMULATOR_ATOMIC(atomicAdd, old + value)
SIMULATOR_ATOMIC(atomicMax, max(old, value))
SIMULATOR_ATOMIC(atomicMin, min(old, value))
SIMULATOR_ATOMIC(atomicOr, old | value)
SIMULATOR_ATOMIC(atomicExch, value)

inline void __syncthreads(CALL_SITE) { simulator::barrier(0, 0, site); }

inline void __syncwarp(unsigned mask = simulator::ALL_LANES, CALL_SITE) {
  simulator::sync_warp(mask, site);
}

#define SIMULATOR_SHUFFLE(name, source)                                                  \
  template <typename V>                                                                  \
  V name(unsigned mask, V value, int operand, int width = simulator::LANES, CALL_SITE) { \
    const int lane = threadIdx.x % simulator::LANES;                                     \
    unsigned long long bits = 0;                                                         \
    static_assert(sizeof value <= sizeof bits);                                          \
    __builtin_memcpy(&bits, &value, sizeof value);                                       \
    bits = simulator::shuffle(mask, bits, source, width, site);                          \
    __builtin_memcpy(&value, &bits, sizeof value);                                       \
    return value;                                                                        \
  }
SIMULATOR_SHUFFLE(__shfl_sync, (lane & -width) + (operand & (width - 1)))
SIMULATOR_SHUFFLE(__shfl_xor_sync, lane ^ operand)
SIMULATOR_SHUFFLE(__shfl_up_sync, lane - operand)
SIMULATOR_SHUFFLE(__shfl_down_sync, lane + operand)

#define SIMULATOR_FOLD(name, Value, how)                             \
  inline unsigned name(unsigned mask, Value value, CALL_SITE) {      \
    return simulator::fold(simulator::Fold::how, mask, value, site); \
  }
SIMULATOR_FOLD(__ballot_sync, bool, ballot)
SIMULATOR_FOLD(__match_any_sync, unsigned, match)
SIMULATOR_FOLD(__reduce_add_sync, unsigned, add)
SIMULATOR_FOLD(__reduce_min_sync, unsigned, min)
SIMULATOR_FOLD(__reduce_max_sync, unsigned, max)

inline bool __any_sync(unsigned mask, bool vote, CALL_SITE) {
  return __ballot_sync(mask, vote, site) != 0;
}

inline bool __all_sync(unsigned mask, bool vote, CALL_SITE) {
  return __ballot_sync(mask, !vote, site) == 0;
}
