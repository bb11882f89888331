// TMA. A load lands when no thread can run, and a store when it is waited for.

namespace simulator {

constexpr int CHUNK_BYTES = 16, BOX_ALIGNMENT = 128;

Box checked_box(Corner corner, SharedAddress shared, Site site) {
  if (!request->has_tma) fail("this GPU has no TMA", site);
  if (corner.axes != corner.map.axes) fail("the tensor map has another number of axes", site);
  Box box = {corner.map, {}, shared};
  for (int axis = 0; axis < corner.axes; ++axis) box.at[axis] = corner.at[corner.axes - 1 - axis];
  if (box.at[0] * box.map.stride_bytes[0] % CHUNK_BYTES) fail("misaligned box", site);
  return box;
}

int row_bytes(const Box& box) { return box.map.box[0] * box.map.stride_bytes[0]; }

int box_bytes(const Box& box) {
  int bytes = row_bytes(box);
  for (int axis = 1; axis < box.map.axes; ++axis) bytes *= box.map.box[axis];
  return bytes;
}

char* checked_shared(const Box& box, Site site) {
  return checked_shared(box.shared, box_bytes(box), BOX_ALIGNMENT, site);
}

// Null if the row lies outside the array.
char* array_row(const Box& box, int row) {
  char* start = box.map.data;
  for (int axis = 1; axis < box.map.axes; row /= box.map.box[axis++]) {
    const int64_t index = int64_t(box.at[axis]) + row % box.map.box[axis];
    if (index < 0 || index >= box.map.shape[axis]) return nullptr;
    start += index * box.map.stride_bytes[axis];
  }
  return start;
}

// Calls `visit(in shared memory, in the array, how many of its bytes the array has)` per chunk.
template <typename Visit>
void for_each_chunk(const Box& box, Site site, Visit visit) {
  char* shared = checked_shared(box, site);
  const int width = row_bytes(box), rows = box_bytes(box) / width;
  const int64_t itemsize = box.map.stride_bytes[0], row_end = box.map.shape[0] * itemsize;
  for (int row = 0; row < rows; ++row) {
    char* start = array_row(box, row);
    for (int byte = 0; byte < width; byte += CHUNK_BYTES) {
      const int64_t column = box.at[0] * itemsize + byte, left = row_end - column;
      const int bytes = !start || column < 0 || left < 0 ? 0 : std::min<int64_t>(left, CHUNK_BYTES);
      if (bytes) check_access(start + column, bytes, CHUNK_BYTES, site);
      const SharedAddress chunk = swizzled(box.shared + row * width + byte, box.map.swizzle_bytes);
      visit(shared + (chunk - box.shared), start + column, bytes);
    }
  }
}

void load_box(SharedAddress to, Corner from, SharedAddress barrier, Site site) {
  const Box box = checked_box(from, to, site);
  std::memset(checked_shared(box, site), POISON, box_bytes(box));
  initialized_mbarrier(barrier, site);
  defer([=] {
    for_each_chunk(box, site, [](char* chunk, const char* source, int bytes) {
      if (bytes == CHUNK_BYTES) return void(std::memcpy(chunk, source, CHUNK_BYTES));
      std::memset(chunk, 0, CHUNK_BYTES);
      std::memcpy(chunk, source, bytes);
    });
    update_mbarrier(barrier, 0, -box_bytes(box), site);
  });
}

void load_bulk(SharedAddress to, const void* from, int bytes, SharedAddress barrier, Site site) {
  if (bytes % CHUNK_BYTES) fail("not whole chunks of 16 bytes", site);
  check_access(from, bytes, CHUNK_BYTES, site);
  std::memset(checked_shared(to, bytes, CHUNK_BYTES, site), POISON, bytes);
  initialized_mbarrier(barrier, site);
  defer([=] {
    std::memcpy(checked_shared(to, bytes, CHUNK_BYTES, site), from, bytes);
    update_mbarrier(barrier, 0, -bytes, site);
  });
}

void store_box(Corner to, SharedAddress from, AddPair add, Site site) {
  const Box box = checked_box(to, from, site);
  for (const int index : box.at) {
    if (index < 0) fail("a stored box starts before the array", site);
  }
  current->stores.add() = {box, add, site};
}

void finish_stores(const BoxStore* first, const BoxStore* last) {
  for (const BoxStore* store = first; store < last; ++store) {
    for_each_chunk(store->box, store->site, [&](const char* chunk, char* target, int bytes) {
      unsigned words[CHUNK_BYTES / 4], held[CHUNK_BYTES / 4] = {};
      std::memcpy(words, chunk, CHUNK_BYTES);
      if (store->add) {
        std::memcpy(held, target, bytes);
        for (int i = 0; i < CHUNK_BYTES / 4; ++i) words[i] = store->add(held[i], words[i]);
      }
      std::memcpy(target, words, bytes);
    });
  }
}

void commit_stores() { current->stores.commit(); }

void wait_for_stores(int groups_left_pending) {
  current->stores.wait(groups_left_pending, finish_stores);
}

}  // namespace simulator
