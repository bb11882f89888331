// Writes each row's codes, header and escapes (format.cuh). A warp takes a row, and a thread a
// unit.

#include "common/ptx/sync.cuh"
#include "common/row_grid.cuh"
#include "common/scan.cuh"
#include "quant/lossless/window.cuh"

using namespace lossless;

struct Params {
  Rows<const bfloat16> x;
  Rows<const int> surveys;  // [row, Survey]
  Rows<uint8_t> values;
  Rows<int> headers;
  int* list;
  int list_size;
  RowGrid rows;
  int width;
};

struct Shared {
  ItemScan<THREADS> scan;
};

__device__ RunCodes encode_run(const bfloat16* run, int member, int shift) {
  uint32_t low[2] = {}, high[2] = {};
#pragma unroll
  for (int i = 0; i < MEMBER_BYTES; ++i) {
    const uint32_t code = Weight::at(run, i / 2 * 8 + 2 * member + i % 2).code(shift);
    low[i / 4] |= (code & 0xFF) << i % 4 * 8;
    high[i / 4] |= code >> 8 << i % 4 * 8;
  }
  return {{low[0], low[1]}, high[0] | high[1] >> 4 | high[1] << 28};
}

__device__ void write_unit(uint8_t* bytes, const bfloat16* unit, int shift) {
  for (int member = 0; member < MEMBERS; ++member, bytes += MEMBER_BYTES) {
    const RunCodes first = encode_run(unit, member, shift);
    const RunCodes second = encode_run(unit + RUN, member, shift);
    store_word(bytes, first.low);
    store_word(bytes + PART_BYTES, second.low);
    store_word(bytes + 2 * PART_BYTES, uint2{first.high, second.high});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_rows(const __grid_constant__ Params p) {
  const RowIndex index = p.rows.locate(blockIdx.x);
  const bfloat16* row = index.in(p.x);
  int* header = index.in(p.headers);
  wait_for_prior_kernel();
  const int shift = load_word<int>(p.surveys.row(blockIdx.x) + SHIFT);
  const uint32_t list_start = load_word<int>(p.surveys.row(blockIdx.x) + LIST_START);

  const auto put_escape = [&](int rank, uint32_t escape) {
    const uint32_t entry = list_start + rank - 2;
    if (rank < 2) store_word(header + 1 + rank, escape);
    if (rank >= 2 && entry < uint32_t(p.list_size)) store_word(p.list + entry, escape);
  };
  const auto count_escapes = [&](int unit) {
    int count = 0;
    for (int i = 0; i < UNIT; ++i) count += Weight::at(row, unit * UNIT + i).escapes(shift);
    return count;
  };
  const auto write = [&](int unit, int rank, int escapes) {
    write_unit(index.in(p.values) + unit * UNIT_BYTES, row + unit * UNIT, shift);
    for (int column = unit * UNIT; escapes > 0 && column < (unit + 1) * UNIT; ++column) {
      const Weight weight = Weight::at(row, column);
      if (weight.escapes(shift)) put_escape(rank++, escape_at(column, weight.bits));
    }
  };
  const int escapes =
      scan_items(shared_memory<Shared>().scan, p.width / UNIT, count_escapes, write);

  if (threadIdx.x > 0) return;
  store_word(header, codes::powers_of_two<bfloat16>(shift));
  for (int rank = escapes; rank <= max(escapes, 1); ++rank) put_escape(rank, NO_ESCAPE);
  store_word(header + 3, list_start);
}
