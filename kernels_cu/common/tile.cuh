// A tile in shared memory. The chunks of each row are permuted (swizzled), against bank conflicts.
#pragma once

constexpr int CHUNK_BYTES = 16;
constexpr int LINE_BYTES = 128;  // a line spans all banks
constexpr int LINE_CHUNKS = LINE_BYTES / CHUNK_BYTES;

enum class Swizzle {
  // As TMA and wgmma know it: panels of columns, 128, 64 or 32 bytes wide, whichever divides a row.
  panels,
  // Panels of 128 bytes, of which the last may be padded.
  line_panels,
  // For ldmatrix alone: that pattern in one panel, whose rows are padded to whole lines.
  rows,
  // Unpadded rows, keyed by their numbers with the three bits reversed. Then none of these meet in
  // a bank: one chunk from each of eight rows, two from each of four, or four from each of two.
  // Rows of three times a power of two make three panels.
  reversed_rows,
};

template <typename Type, int ROWS, int COLUMNS, Swizzle SWIZZLE = Swizzle::panels>
struct SharedTile {
  using Element = Type;
  static constexpr int ROW_BYTES = COLUMNS * sizeof(Element);
  static constexpr int WIDTH =  // of a panel, in bytes
      SWIZZLE == Swizzle::rows            ? ceil_div(ROW_BYTES, LINE_BYTES) * LINE_BYTES
      : SWIZZLE == Swizzle::reversed_rows ? ROW_BYTES & -ROW_BYTES
      : SWIZZLE == Swizzle::line_panels || ROW_BYTES % LINE_BYTES == 0 ? LINE_BYTES
                                                                       : ROW_BYTES & -ROW_BYTES;
  static constexpr int PANELS = ceil_div(ROW_BYTES, WIDTH), PANEL_BYTES = ROWS * WIDTH;
  static constexpr int CHUNK = CHUNK_BYTES / sizeof(Element);

  using Chunks = Element[ROWS][WIDTH / CHUNK_BYTES][CHUNK];
  alignas(SWIZZLE < Swizzle::rows ? 8 * WIDTH : LINE_BYTES)
      TypeIf<SWIZZLE == Swizzle::rows, Chunks, uint8_t[PANELS * PANEL_BYTES]> data;

  // Within a panel. Adding a multiple of 8 to `row` adds that many rows, and `^` moves along one.
  __device__ static constexpr uint32_t swizzled(uint32_t row, uint32_t byte) {
    static_assert(SWIZZLE != Swizzle::rows);
    if constexpr (SWIZZLE == Swizzle::reversed_rows) {
      constexpr int LINE_ROWS = ceil_div(LINE_BYTES, WIDTH);
      const uint32_t line = row % 8 / LINE_ROWS;
      const uint32_t key = ((line & 1) << 2 | (line & 2) | line >> 2) / LINE_ROWS;
      return row * WIDTH + (byte ^ key * CHUNK_BYTES);
    } else {
      return row * WIDTH + (byte ^ row * WIDTH / LINE_BYTES % (WIDTH / CHUNK_BYTES) * CHUNK_BYTES);
    }
  }

  // From the start of a row to this byte of it, before the swizzle.
  __device__ static constexpr int along_row(int byte) {
    return byte / WIDTH * PANEL_BYTES + byte % WIDTH;
  }

  __device__ Element* at(int row, uint32_t column) {
    if constexpr (SWIZZLE == Swizzle::rows) {
      return data[row][column / CHUNK ^ row % LINE_CHUNKS] + column % CHUNK;
    } else {
      const uint32_t byte = column * sizeof(Element);
      return reinterpret_cast<Element*>(data + byte / WIDTH * PANEL_BYTES +
                                        swizzled(row, byte % WIDTH));
    }
  }
};
