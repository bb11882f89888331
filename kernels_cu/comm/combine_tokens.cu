// The way back from dispatch_tokens.cu: out[t] = the sum of y[rank * max_tokens + t] over the ranks
// that got token t, in their order and in float32.
//
// A record starts with a word that tells whether a row follows.
//
// Constants: T (element type), VECTOR, ROW_OFFSET (bytes into a record), and those of
// token_mail.cuh.

#include "comm/token_mail.cuh"
#include "common/ptx/sync.cuh"

struct Params {
  Mail mail;
  Rows<const T> y;
  Rows<const Index> received_ids;
  Rows<T> out;
  int tokens;
  int top_k;
  int width;

  __device__ void send(int token, int rank, uint8_t* record, Team team) const {
    const int64_t row = int64_t(rank) * mail.max_tokens + token;
    const bool is_filled = chooses_any(received_ids.row(row), top_k);
    if (team.thread == 0) store_word(record, uint32_t(is_filled));
    if (!is_filled) return;
    copy_elements<VECTOR>(reinterpret_cast<T*>(record + ROW_OFFSET), y.row(row), width, team);
  }

  __device__ void receive(int token, Boxes records) const {
    if (token >= tokens) return;
    const auto is_filled = [&](int rank) { return load_word<uint32_t>(records.of<void>(rank)); };
    for (int i = threadIdx.x * VECTOR; i < width; i += THREADS * VECTOR) {
      const int offset = ROW_OFFSET + i * sizeof(T);
      store(out.row(token) + i, sum_of_boxes<VECTOR, T>(records, offset, is_filled));
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_tokens(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_prior_kernel();
  exchange_records(p);
}
