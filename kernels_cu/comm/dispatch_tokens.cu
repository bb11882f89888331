// Sends each token once to each rank that holds any of its experts. Token t of rank r arrives in
// row r * max_tokens + t, with -1 for the ids of experts that are elsewhere. Rows that get no
// token hold zeros.
//
// A record starts with the ids, which tell whether the fields after them have been filled.
//
// Constants: T, Scale, Weight (element types), VECTOR (of T), and those of token_mail.cuh.

#include "comm/token_mail.cuh"
#include "common/ptx/sync.cuh"

// An array with a row per token. One that is absent has no width.
template <typename Element, int N>
struct Field {
  Rows<const Element> own;
  Element* received;
  int width;
  int offset;  // bytes into a record

  __device__ void send(int token, uint8_t* record, Team team) const {
    copy_elements<N>(reinterpret_cast<Element*>(record + offset), own.row(token), width, team);
  }

  __device__ void receive(int64_t row, const uint8_t* record, bool is_filled, Team team) const {
    const auto* from = reinterpret_cast<const Element*>(record + offset);
    if (is_filled) {
      copy_elements<N>(received + row * width, from, width, team);
    } else {
      clear_elements<N>(received + row * width, width, team);
    }
  }
};

struct Params {
  Mail mail;
  Field<T, VECTOR> values;
  Field<Scale, 1> scales;
  Field<Weight, 1> weights;
  Rows<const Index> expert_ids;
  Index* received_ids;
  int tokens;
  int top_k;
  int rank_experts;

  __device__ void send(int token, int rank, uint8_t* record, Team team) const {
    const auto is_there = [&](Index id) {
      return uint64_t(id) - rank * rank_experts < rank_experts;
    };
    const Index* ids = expert_ids.row(token);
    for (int j = team.thread; j < top_k; j += team.threads) {
      const Index id = token < tokens ? load_word<Index>(ids + j) : -1;
      store_word(reinterpret_cast<Index*>(record) + j, is_there(id) ? id : Index(-1));
    }
    if (token >= tokens || !chooses_any(ids, top_k, is_there)) return;
    values.send(token, record, team);
    scales.send(token, record, team);
    weights.send(token, record, team);
  }

  __device__ void receive(int token, Boxes records) const {
    for_each_rank([&](int rank, Team team) {
      const int64_t row = int64_t(rank) * mail.max_tokens + token;
      const auto* record = records.of<const uint8_t>(rank);
      const auto* ids = records.of<const Index>(rank);
      const bool is_filled = chooses_any(ids, top_k);
      values.receive(row, record, is_filled, team);
      scales.receive(row, record, is_filled, team);
      weights.receive(row, record, is_filled, team);
      copy_elements<1>(received_ids + row * top_k, ids, top_k, team);
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_tokens(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  exchange_records(p);
}
