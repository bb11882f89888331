// CUDA's keywords and built-in functions, for the host compiler.

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time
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

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// Fibers are never interrupted, so a plain update is atomic.
#define SIMULATOR_ATOMIC(name, updated)                                           \
  template <typename V, typename U>                                               \
  V name(V* address, U operand, simulator::Site site = simulator::Site::here()) { \
    simulator::check_access(address, sizeof(V), sizeof(V), site);                 \
    const V old = *address, value = operand;                                      \
    *address = updated;                                                           \
    return old;                                                                   \
  }
SIMULATOR_ATOMIC(atomicAdd, old + value)
SIMULATOR_ATOMIC(atomicMax, max(old, value))
SIMULATOR_ATOMIC(atomicMin, min(old, value))
SIMULATOR_ATOMIC(atomicOr, old | value)
SIMULATOR_ATOMIC(atomicExch, value)

inline void __syncthreads(simulator::Site site = simulator::Site::here()) {
  simulator::barrier(0, 0, site);
}

namespace simulator {

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

inline int lane() { return thread_index.x % LANES; }

// Each lane brings an Operand, and Operand::run(lanes) is called once with all of them.
template <typename Operand>
void collective(unsigned mask, Operand& operand, Site site) {
  const WarpFunction run = [](void* const* operands) {
    Operand::run(reinterpret_cast<Operand* const*>(operands));
  };
  warp_collective(mask, run, &operand, site);
}

template <typename V>
struct Shuffle {
  V value;
  int source;
  V result;

  static void run(Shuffle* const* lanes) {
    for (int lane = 0; lane < LANES; ++lane) {
      if (!lanes[lane]) continue;
      const Shuffle* source = lanes[lanes[lane]->source];
      if (!source) fail("shuffle from a lane that does not take part", Site::here());
      lanes[lane]->result = source->value;
    }
  }
};

// A lane whose source lies outside its group of `width` keeps its own value.
template <typename V>
V shuffle(unsigned mask, V value, int source, int width, Site site) {
  const bool in_group = source >= 0 && source / width == lane() / width;
  Shuffle<V> operand{value, in_group ? source : lane()};
  collective(mask, operand, site);
  return operand.result;
}

struct Ballot {
  bool vote;
  unsigned result;

  static void run(Ballot* const* lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < LANES; ++lane)
      votes |= unsigned(lanes[lane] && lanes[lane]->vote) << lane;
    for (int lane = 0; lane < LANES; ++lane) {
      if (lanes[lane]) lanes[lane]->result = votes;
    }
  }
};

// Calls `combine` for each lane with, in turn, every lane's value and number.
template <typename Combine>
struct Fold {
  Combine combine;
  unsigned value;
  unsigned result;

  static void run(Fold* const* lanes) {
    for (int lane = 0; lane < LANES; ++lane) {
      for (int other = 0; lanes[lane] && other < LANES; ++other) {
        if (lanes[other]) lanes[lane]->combine(*lanes[lane], lanes[other]->value, other);
      }
    }
  }
};

template <typename Combine>
unsigned fold(unsigned mask, unsigned value, Site site, Combine combine) {
  Fold<Combine> operand{combine, value};
  collective(mask, operand, site);
  return operand.result;
}

}  // namespace simulator

#define SIMULATOR_SHUFFLE(name, source)                                     \
  template <typename V>                                                     \
  V name(unsigned mask, V value, int operand, int width = simulator::LANES, \
         simulator::Site site = simulator::Site::here()) {                  \
    const int lane = simulator::lane();                                     \
    return simulator::shuffle(mask, value, source, width, site);            \
  }
SIMULATOR_SHUFFLE(__shfl_sync, lane - lane % width + (operand & (width - 1)))
SIMULATOR_SHUFFLE(__shfl_xor_sync, lane ^ operand)
SIMULATOR_SHUFFLE(__shfl_up_sync, lane - operand)
SIMULATOR_SHUFFLE(__shfl_down_sync, lane + operand)

inline unsigned __ballot_sync(unsigned mask, bool vote,
                              simulator::Site site = simulator::Site::here()) {
  simulator::Ballot operand{vote};
  simulator::collective(mask, operand, site);
  return operand.result;
}

inline bool __any_sync(unsigned mask, bool vote, simulator::Site site = simulator::Site::here()) {
  return __ballot_sync(mask, vote, site) != 0;
}

inline bool __all_sync(unsigned mask, bool vote, simulator::Site site = simulator::Site::here()) {
  return __ballot_sync(mask, !vote, site) == 0;
}

inline unsigned __match_any_sync(unsigned mask, unsigned value,
                                 simulator::Site site = simulator::Site::here()) {
  return simulator::fold(mask, value, site, [](auto& own, unsigned other, int lane) {
    own.result |= unsigned(other == own.value) << lane;
  });
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value,
                                  simulator::Site site = simulator::Site::here()) {
  return simulator::fold(mask, value, site, [](auto& own, unsigned other, int) {
    own.result = max(own.result, other);
  });
}

inline unsigned __reduce_add_sync(unsigned mask, unsigned value,
                                  simulator::Site site = simulator::Site::here()) {
  return simulator::fold(mask, value, site,
                         [](auto& own, unsigned other, int) { own.result += other; });
}

inline void __syncwarp(unsigned mask = simulator::ALL_LANES,
                       simulator::Site site = simulator::Site::here()) {
  __ballot_sync(mask, false, site);
}
