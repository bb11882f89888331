// cp.async, which lands when its group is waited for, and st.async.

namespace simulator {

void start_copy(void* destination, const void* source, int bytes, int source_bytes, Site site) {
  checked_shared(address_of(destination, site), bytes, bytes, site);
  if (source_bytes) check_access(source, source_bytes, bytes, site);
  std::memset(destination, POISON, bytes);  // on a GPU the old content may go at any moment
  current->copies.add() = {destination, source, bytes, source_bytes};
}

void land_copies(const Copy* first, const Copy* last) {
  for (const Copy* copy = first; copy < last; ++copy) {
    if (copy->source_bytes < copy->bytes) std::memset(copy->destination, 0, copy->bytes);
    std::memcpy(copy->destination, copy->source, copy->source_bytes);
  }
}

void commit_copies() { current->copies.commit(); }

void wait_for_copies(int groups_left_pending) {
  current->copies.wait(groups_left_pending, land_copies);
}

void arrive_after_copies(SharedAddress barrier, bool is_expected, Site site) {
  if (!is_expected) update_mbarrier(barrier, 1, 0, site);
  defer([=, count = current->copies.started()] {
    if (!current->block->running) return;
    current->copies.finish_first(count, land_copies);
    update_mbarrier(barrier, -1, 0, site);
  });
}

void store_async(SharedAddress to, const void* word, int bytes, SharedAddress barrier, Site site) {
  struct {
    char bytes[16];
  } value;
  std::memcpy(&value, word, bytes);
  std::memset(checked_shared(to, bytes, bytes, site), POISON, bytes);
  initialized_mbarrier(barrier, site);
  defer([=] {
    std::memcpy(checked_shared(to, bytes, bytes, site), &value, bytes);
    update_mbarrier(barrier, 0, -bytes, site);
  });
}

}  // namespace simulator
