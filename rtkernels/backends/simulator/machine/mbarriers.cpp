// Barriers in shared memory that count arrivals and bytes.

namespace simulator {

// Shared memory's poison reads as a negative `arrivals`.
struct MbarrierState {
  static constexpr int LIMIT = 1 << 20;

  int64_t arrivals : 21, pending_arrivals : 21, pending_bytes : 21;
  uint64_t parity : 1;
};

MbarrierState& mbarrier_at(SharedAddress barrier, Site site) {
  return *reinterpret_cast<MbarrierState*>(checked_shared(barrier, 8, 8, site));
}

MbarrierState& initialized_mbarrier(SharedAddress barrier, Site site) {
  MbarrierState& state = mbarrier_at(barrier, site);
  if (state.arrivals <= 0) fail("an mbarrier is used before its init", site);
  return state;
}

void init_mbarrier(SharedAddress barrier, int arrivals, Site site) {
  if (!request->has_tma) fail("this GPU's mbarriers count no bytes", site);
  if (arrivals < 1 || arrivals >= MbarrierState::LIMIT) fail("arrivals out of range", site);
  mbarrier_at(barrier, site) = {arrivals, arrivals, 0, 0};
}

void wake_waiters(SharedAddress barrier) {
  Threads& waiting = block_of(barrier).waiting_for_mbarriers;
  for (size_t i = waiting.size(); i-- > 0;) {
    if (waiting[i]->awaited_mbarrier == barrier) ready.push_back(waiting[i]);
  }
  size_t kept = 0;
  for (Thread* thread : waiting) {
    if (thread->awaited_mbarrier != barrier) waiting[kept++] = thread;
  }
  waiting.erase(waiting.begin() + kept, waiting.end());
}

// Adds to what the phase waits for, and ends it if that is nothing.
void update_mbarrier(SharedAddress barrier, int arrivals, int bytes, Site site) {
  MbarrierState& state = initialized_mbarrier(barrier, site);
  if (state.pending_arrivals + arrivals < 0) fail("too many arrivals in one phase", site);
  if (__builtin_abs(state.pending_bytes + bytes) >= MbarrierState::LIMIT) {
    fail("too many bytes in one phase", site);
  }
  state.pending_arrivals += arrivals;
  state.pending_bytes += bytes;
  if (state.pending_arrivals || state.pending_bytes) return;
  state.pending_arrivals = state.arrivals;
  state.parity ^= 1;
  wake_waiters(barrier);
}

// Those whom it wakes run first, so a buffer that is released too soon is overwritten in time.
void arrive_at_mbarrier(SharedAddress barrier, int expected_bytes, Site site) {
  const size_t others = ready.size();
  update_mbarrier(barrier, -1, expected_bytes, site);
  if (ready.size() == others) return;
  ready.insert(ready.begin() + others, current);
  suspend(site);
}

void wait_for_mbarrier(SharedAddress barrier, int parity, Site site) {
  current->awaited_mbarrier = barrier;
  while (initialized_mbarrier(barrier, site).parity == (parity & 1)) {
    wait_among(current->block->waiting_for_mbarriers, site);
  }
}

}  // namespace simulator
