// What the lanes of a warp do together. The last to arrive does it for them all.

namespace simulator {

void run_if_complete(Warp& warp, int lane) {
  const unsigned members = warp.masks[lane] & warp.running;
  if ((warp.arrived & members) != members) return;
  void* operands[LANES];
  for (int step = 0; step < LANES; ++step) {
    const int other = cluster.reversed ? step : LANES - 1 - step;
    const bool is_member = members >> other & 1;
    operands[other] = is_member ? warp.operands[other] : nullptr;
    if (!is_member) continue;
    if (warp.functions[other] != warp.functions[lane]) {
      fail("lanes of a warp are in different collectives", warp.lanes[lane]->waiting_at);
    }
    ready.push_back(warp.lanes[other]);
  }
  warp.arrived &= ~members;
  warp.functions[lane](operands);
}

void leave_warp(Thread& thread) {
  Warp& warp = *thread.warp;
  warp.running &= ~(1u << thread.lane());
  for (int lane = 0; lane < LANES && warp.arrived; ++lane) {
    if (warp.arrived >> lane & 1) run_if_complete(warp, lane);
  }
}

void join_collective(unsigned mask, WarpFunction function, void* operand, Site site) {
  Warp& warp = *current->warp;
  const int lane = current->lane();
  current->waiting_at = site;
  warp.masks[lane] = mask;
  warp.functions[lane] = function;
  warp.operands[lane] = operand;
  warp.arrived |= 1u << lane;
  run_if_complete(warp, lane);
  suspend(site);
}

// Each lane brings an Operand, and Operand::run(lanes) is called once with all of them.
template <typename Operand>
void collective(unsigned mask, Operand& operand, Site site) {
  const WarpFunction run = [](void* const* operands) {
    Operand::run(reinterpret_cast<Operand* const*>(operands));
  };
  join_collective(mask, run, &operand, site);
}

// For the instructions of the tensor cores, which need every lane.
template <typename Operand>
void whole_warp_collective(Operand& operand, Site site) {
  const WarpFunction run = [](void* const* operands) {
    if (current->warp->running != ALL_LANES) fail("a lane has ended", current->waiting_at);
    Operand::run(reinterpret_cast<Operand* const*>(operands));
  };
  join_collective(ALL_LANES, run, &operand, site);
}

void sync_warp(unsigned mask, Site site) {
  join_collective(mask, [](void* const*) {}, nullptr, site);
}

struct Shuffle {
  uint64_t value;
  int source;
  Site site;
  uint64_t result;

  static void run(Shuffle* const* lanes) {
    for (int lane = 0; lane < LANES; ++lane) {
      if (!lanes[lane]) continue;
      const Shuffle* source = lanes[lanes[lane]->source];
      if (!source) fail("shuffle from a lane that does not take part", lanes[lane]->site);
      lanes[lane]->result = source->value;
    }
  }
};

unsigned long long shuffle(unsigned mask, unsigned long long value, int source, int width,
                           Site site) {
  const bool is_in_group = (source & -width) == (current->lane() & -width);
  Shuffle operand{value, is_in_group ? source : current->lane(), site};
  collective(mask, operand, site);
  return operand.result;
}

struct Folding {
  Fold how;
  unsigned value;
  unsigned result;

  void add(unsigned other, int lane) {
    if (how == Fold::ballot) result |= unsigned(other != 0) << lane;
    if (how == Fold::match) result |= unsigned(other == value) << lane;
    if (how == Fold::add) result += other;
    if (how == Fold::min ? other < result : how == Fold::max && other > result) result = other;
  }

  static void run(Folding* const* lanes) {
    const Folding* done = nullptr;
    for (int lane = 0; lane < LANES; ++lane) {
      Folding* own = lanes[lane];
      if (!own) continue;
      if (done && own->how != Fold::match) {
        own->result = done->result;
        continue;
      }
      for (int other = 0; other < LANES; ++other) {
        if (lanes[other]) own->add(lanes[other]->value, other);
      }
      done = own;
    }
  }
};

unsigned fold(Fold how, unsigned mask, unsigned value, Site site) {
  Folding operand{how, value, how == Fold::min ? value : 0};
  collective(mask, operand, site);
  return operand.result;
}

// Moves 8 x 8 matrices of 16-bit elements between rows in shared memory and the lanes' fragments.
template <bool STORES>
struct MoveMatrices {
  uint16_t* row;
  uint16_t* fragments;
  int count;
  bool transposed;

  static void run(MoveMatrices* const* lanes) {
    const bool transposed = lanes[0]->transposed;
    for (int matrix = 0; matrix < lanes[0]->count; ++matrix) {
      MoveMatrices* const* rows = lanes + 8 * matrix;
      for (int lane = 0; lane < LANES; ++lane) {
        const int group = lane / 4, pair = lane % 4 * 2;
        uint16_t* held = lanes[lane]->fragments + 2 * matrix;
        move(transposed ? rows[pair]->row[group] : rows[group]->row[pair], held[0]);
        move(transposed ? rows[pair + 1]->row[group] : rows[group]->row[pair + 1], held[1]);
      }
    }
  }

  static void move(uint16_t& shared, uint16_t& held) { STORES ? shared = held : held = shared; }
};

template <bool STORES>
void move_matrices(const void* row, const unsigned* fragments, int count, bool transposed,
                   Site site) {
  if (current->lane() < 8 * count) checked_shared(address_of(row, site), 16, 16, site);
  MoveMatrices<STORES> operand{(uint16_t*)row, (uint16_t*)fragments, count, transposed};
  whole_warp_collective(operand, site);
}

void load_matrices(unsigned* fragments, const void* row, int count, bool transposed, Site site) {
  move_matrices<false>(row, fragments, count, transposed, site);
}

void store_matrices(void* row, const unsigned* fragments, int count, bool transposed, Site site) {
  if (!request->has_tma) fail("this GPU has no stmatrix", site);
  move_matrices<true>(row, fragments, count, transposed, site);
}

}  // namespace simulator
