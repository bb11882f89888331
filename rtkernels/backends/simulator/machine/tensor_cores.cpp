// mma and wgmma: where their operands lie, and when a wgmma runs.
//
// A wgmma runs when it is waited for. It may read shared memory at any time from its start to then,
// so what differs between those two moments counts as NaN.

namespace simulator {

Sums sums;

// A lane's four registers of A.
void put_a_fragment(uint32_t (&a)[DEPTH_WORDS][ROWS], const unsigned* registers, int lane) {
  for (int i = 0; i < 4; ++i) a[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = registers[i];
}

struct Mma {
  static constexpr int COLUMNS = 8;

  Element element;
  void* fragment;
  const unsigned* a;
  unsigned b_low, b_high;

  static void run(Mma* const* lanes) {
    uint32_t a[DEPTH_WORDS][ROWS], b[COLUMNS][DEPTH_WORDS];
    void* fragments[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      put_a_fragment(a, lanes[lane]->a, lane);
      b[lane / 4][lane % 4] = lanes[lane]->b_low;
      b[lane / 4][lane % 4 + 4] = lanes[lane]->b_high;
      fragments[lane] = lanes[lane]->fragment;
    }
    sums.read(fragments, COLUMNS);
    multiply(sums, {lanes[0]->element, lanes[0]->element, COLUMNS, false, true}, *a, *b);
    sums.write(fragments, COLUMNS);
  }
};

void mma(Element element, void* fragment, const unsigned* a, unsigned b_low, unsigned b_high,
         Site site) {
  Mma operand{element, fragment, a, b_low, b_high};
  whole_warp_collective(operand, site);
}

// Reads rows of the operand that a matrix descriptor points at, packed.
void read_operand(uint32_t* to, uint64_t descriptor, int first_row, int rows, int row_bytes,
                  Site site) {
  const auto field = [&](int shift) -> unsigned { return (descriptor >> shift & 0x3FFF) * 16; };
  const unsigned mode = descriptor >> 62;
  if (mode == 0) fail("operands without a swizzle are not simulated", site);
  const unsigned swizzle_bytes = 256 >> mode, panel_stride = field(16), group_stride = field(32);
  const auto row_address = [&](unsigned row) {
    return field(0) + row / 8 * group_stride + row % 8 * swizzle_bytes;
  };
  const unsigned panels = (row_bytes + swizzle_bytes - 1) / swizzle_bytes;
  const unsigned start = field(0) & -swizzle_bytes;
  const unsigned last_row = row_address(first_row + rows - 1) + (panels - 1) * panel_stride;
  const char* shared = checked_shared(address_in_block(start, cluster_rank(), site),
                                      (last_row & -swizzle_bytes) + swizzle_bytes - start, 1, site);
  for (int row = first_row; row < first_row + rows; ++row) {
    for (unsigned panel = row_address(row), left = row_bytes; left > 0; panel += panel_stride) {
      for (int byte = 0; byte < swizzle_bytes && left > 0; byte += CHUNK_BYTES) {
        std::memcpy(to, shared + (swizzled(panel + byte, swizzle_bytes) - start), CHUNK_BYTES);
        to += CHUNK_BYTES / 4;
        left -= CHUNK_BYTES;
      }
    }
  }
}

void read_a(uint32_t (&a)[DEPTH_WORDS][ROWS], const Product& product) {
  uint32_t rows[ROWS][DEPTH_WORDS];
  const int first_row = current->index / LANES % 4 * ROWS;
  read_operand(*rows, product.wgmma.a_descriptor, first_row, ROWS, sizeof *rows, product.site);
  for (int row = 0; row < ROWS; ++row) {
    for (int word = 0; word < DEPTH_WORDS; ++word) a[word][row] = rows[row][word];
  }
}

void read_b(uint32_t* b, const Product& product) {
  const Wgmma& wgmma = product.wgmma;
  const int rows = wgmma.is_b_transposed ? 2 * DEPTH_WORDS : wgmma.columns;
  read_operand(b, wgmma.b_descriptor, 0, rows, 4 * DEPTH_WORDS * wgmma.columns / rows,
               product.site);
}

void poison_changes(uint32_t* then, const uint32_t* now, int words) {
  if (std::memcmp(then, now, 4 * words) == 0) return;
  for (int i = 0; i < words; ++i) {
    if (then[i] != now[i]) std::memset(then + i, POISON, 4);
  }
}

void start_wgmma(const Wgmma& wgmma, void* fragment, const unsigned* a_registers, Site site) {
  Groups<Product>& products = current->warp->products;
  if (current->products_started == products.started()) {
    if (!request->has_wgmma) fail("this GPU has no wgmma", site);
    Product& product = products.add();
    product.wgmma = wgmma;
    product.site = site;
    product.is_a_in_registers = a_registers;
    if (!a_registers) read_a(product.a, product);
    read_b(product.b, product);
  }
  Product& product = products[current->products_started++];
  if (product.wgmma.b_descriptor != wgmma.b_descriptor ||
      product.wgmma.a_descriptor != wgmma.a_descriptor ||
      product.wgmma.accumulates != wgmma.accumulates) {
    fail("lanes of a warp start different wgmmas", site);
  }
  product.sums[current->lane()] = fragment;
  if (a_registers) put_a_fragment(product.a, a_registers, current->lane());
}

// Those in a row that add to the same sums read and write the lanes' registers once.
void finish_wgmmas(Product* first, Product* last) {
  const auto share_sums = [](const Product* a, const Product* b) {
    return a->sums[0] == b->sums[0] && a->wgmma.columns == b->wgmma.columns;
  };
  static Product now;
  for (Product* product = first; product < last; ++product) {
    const int columns = product->wgmma.columns;
    if (!product->is_a_in_registers) {
      read_a(now.a, *product);
      poison_changes(*product->a, *now.a, DEPTH_WORDS * ROWS);
    }
    read_b(now.b, *product);
    poison_changes(product->b, now.b, DEPTH_WORDS * columns);
    const bool has_sums = product > first && share_sums(product - 1, product);
    if (product->wgmma.accumulates && !has_sums) sums.read(product->sums, columns);
    multiply(sums, product->wgmma, *product->a, product->b);
    if (product + 1 == last || !share_sums(product, product + 1))
      sums.write(product->sums, columns);
  }
}

struct CommitWgmmas {
  static void run(CommitWgmmas* const*) {
    Warp& warp = *current->warp;
    for (const Thread* lane : warp.lanes) {
      if (lane->products_started != warp.products.started()) {
        fail("lanes of a warp start different wgmmas", current->waiting_at);
      }
    }
    warp.products.commit();
  }
};

void commit_wgmmas(Site site) {
  CommitWgmmas operand;
  whole_warp_collective(operand, site);
}

struct WaitForWgmmas {
  int groups_left_pending;

  static void run(WaitForWgmmas* const* lanes) {
    current->warp->products.wait(lanes[0]->groups_left_pending, finish_wgmmas);
  }
};

void wait_for_wgmmas(int groups_left_pending, Site site) {
  WaitForWgmmas operand{groups_left_pending};
  whole_warp_collective(operand, site);
}

}  // namespace simulator
