// The arithmetic of the tensor cores: 16 rows at a time, as one vector.
//
// An instruction's products are exact, and are added up in order before they join the sums. So
// mma and wgmma give the same bits, as they do on a GPU, and every host gives the same.

#ifdef __x86_64__
#define WITH_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WITH_WIDEST_VECTORS
#endif
#define VECTOR_HELPER __attribute__((always_inline)) inline

namespace simulator {

constexpr int ROWS = Product::ROWS, DEPTH_WORDS = Product::DEPTH_WORDS;
constexpr int FP8_SUM_BITS = 14;  // all that Hopper keeps

using Floats = float __attribute__((vector_size(4 * ROWS), aligned(4)));
using Words = int32_t __attribute__((vector_size(4 * ROWS), aligned(4)));

// Floats or integers, by column.
struct Sums {
  alignas(64) Words columns[Product::MAX_COLUMNS];

  // Calls `visit(this one's, the lane's)` for each sum.
  template <typename Visit>
  void pair_with(void* const* fragments, int count, Visit visit) {
    for (int lane = 0; lane < LANES; ++lane) {
      int32_t* held = static_cast<int32_t*>(fragments[lane]);
      int32_t* own = reinterpret_cast<int32_t*>(columns + lane % 4 * 2) + lane / 4;
      for (int column = 0; column < count; column += 8, held += 4, own += 8 * ROWS) {
        visit(own[0], held[0]);
        visit(own[ROWS], held[1]);
        visit(own[8], held[2]);
        visit(own[ROWS + 8], held[3]);
      }
    }
  }

  void read(void* const* fragments, int count) {
    pair_with(fragments, count, [](int32_t& own, int32_t held) { own = held; });
  }

  void write(void* const* fragments, int count) {
    pair_with(fragments, count, [](int32_t own, int32_t& held) { held = own; });
  }
};

constexpr int element_bits(Element element) { return element <= Element::bfloat16 ? 16 : 8; }

// From the top bits of each word. Comparisons are shifts, which every width of vector has.
VECTOR_HELPER void widen_floats(Floats& to, const Words& codes, int exponent_bits,
                                int fraction_bits, int first_special) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const Words magnitude = (codes & INT32_MAX) >> (31 - exponent_bits - fraction_bits);
  const Words normal = (magnitude << (23 - fraction_bits)) + ((127 - bias) << 23);
  const Floats subnormal =
      __builtin_convertvector(magnitude, Floats) * (1.0f / (1 << (bias - 1 + fraction_bits)));
  const Words is_subnormal = (magnitude - (1 << fraction_bits)) >> 31;
  const Words is_special = (first_special - 1 - magnitude) >> 31;
  to = Floats((codes & INT32_MIN) | (is_subnormal & Words(subnormal)) | (~is_subnormal & normal) |
              (is_special & 0x7F800000));
}

// Element number `part` of each word. Sums of 8-bit integers are exact in floats too.
VECTOR_HELPER void widen(Floats& to, const Words& words, Element element, int part) {
  const int bits = element_bits(element);
  const Words codes = words >> (bits * part) << (32 - bits);
  switch (element) {
    case Element::bfloat16:
      to = Floats(codes);
      return;
    case Element::float16:
      return widen_floats(to, codes, 5, 10, 0x7C00);
    case Element::e4m3:
      return widen_floats(to, codes, 4, 3, 0x7F);
    case Element::e5m2:
      return widen_floats(to, codes, 5, 2, 0x7C);
    case Element::int8:
    case Element::uint8:
      to = __builtin_convertvector(codes >> 24 & (element == Element::int8 ? -1 : 0xFF), Floats);
  }
}

// `a` is [word of a row][row]. `b` is [column][word], or if transposed [k][pair of columns].
WITH_WIDEST_VECTORS void multiply(Sums& sums, const Wgmma& form, const uint32_t* a,
                                  const uint32_t* b) {
  constexpr int MAX_PARTS = 4, MAX_WORDS = Product::MAX_COLUMNS * DEPTH_WORDS, TOGETHER = 4;
  const int parts = 32 / element_bits(form.a_element), depth = parts * DEPTH_WORDS;
  const int b_words = form.columns * DEPTH_WORDS;
  alignas(64) Floats left[MAX_PARTS * DEPTH_WORDS];
  alignas(64) static float right[MAX_PARTS * MAX_WORDS];  // [part][word]
  int k_offsets[MAX_PARTS * DEPTH_WORDS];
  for (int k = 0; k < depth; ++k) {
    const int word = parts == 2 ? k / 2 : k / 4, part = k & (parts - 1);
    widen(left[k], reinterpret_cast<const Words*>(a)[word], form.a_element, part);
    k_offsets[k] = form.is_b_transposed ? k * form.columns / 2 : part * b_words + word;
  }
  for (int part = 0; part < parts; ++part) {
    for (int word = 0; word < b_words; word += ROWS) {
      widen(*reinterpret_cast<Floats*>(right + part * b_words + word),
            *reinterpret_cast<const Words*>(b + word), form.b_element, part);
    }
  }

  for (int first = 0; first < form.columns; first += TOGETHER) {
    const float* columns[TOGETHER];
    Floats products[TOGETHER] = {};
#pragma GCC unroll 4
    for (int i = 0, n = first; i < TOGETHER; ++i, ++n) {
      columns[i] = right + (form.is_b_transposed ? n % 2 * b_words + n / 2 : n * DEPTH_WORDS);
    }
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 4
      for (int i = 0; i < TOGETHER; ++i) products[i] += left[k] * columns[i][k_offsets[k]];
    }
#pragma GCC unroll 4
    for (int i = 0; i < TOGETHER; ++i) {
      Words& column = sums.columns[first + i];
      if (!form.accumulates) column = Words{};
      if (form.a_element >= Element::int8) {
        column += __builtin_convertvector(products[i], Words);
      } else {
        column =
            Words(Floats(column) + products[i]) & (parts == 2 ? -1 : -1 << (24 - FP8_SUM_BITS));
      }
    }
  }
}

}  // namespace simulator
