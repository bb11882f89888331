// The state of a batch and the inputs of a step, as rtkernels/serving/state.py describes them.
// Users may write these arrays, so a count is clamped to its own slot's row as it is read, and an
// index that could reach another slot's rows or pages is dropped.
#pragma once

#include "common/limits.cuh"
#include "common/ptx/memory.cuh"

enum Status { EMPTY, RUNNING, STOPPED, AT_LIMIT, REFUSED };

constexpr int NONE = -1;  // for a token, a page, a row or a position

__device__ inline int within(int64_t value, int64_t least, int64_t most) {
  return int(max(min(value, most), least));
}

__device__ inline int get(const int* array, int64_t index) { return load_word<int>(array + index); }
__device__ inline void put(int* array, int64_t index, int value) {
  store_word(array + index, value);
}

// One slot's counts. Unless it runs, it has no drafts and may have none.
struct Request {
  bool runs;
  int length;
  int prompt_len;
  int max_len;
  int cached_len;  // below `length`, so that the last token always has a step to come
  int draft_limit;
  int num_drafts;
};

struct Batch {
  int* tokens;
  int* lengths;
  int* prompt_lens;
  int* max_lens;
  int* cached_lens;
  int* ids;
  int* status;
  int* num_published;
  int* drafts;
  int* num_drafts;
  int* draft_limits;
  int* block_table;
  int* num_held;
  int* free_pages;
  int* num_free;
  int num_slots;
  int max_len;
  int max_drafts;
  int table_width;
  int num_pages;
  int page_size;
  int longest;  // the most tokens that a request can have, in its slot and in the whole cache

  __device__ int* tokens_of(int64_t slot) const { return tokens + slot * max_len; }
  __device__ int* drafts_of(int64_t slot) const { return drafts + slot * max_drafts; }
  __device__ int* pages_of(int64_t slot) const { return block_table + slot * table_width; }
  __device__ int held_by(int slot) const { return within(get(num_held, slot), 0, table_width); }

  __device__ Request request(int slot) const {
    Request r;
    r.length = within(get(lengths, slot), 0, max_len);
    r.prompt_len = within(get(prompt_lens, slot), 0, r.length);
    r.max_len = within(get(max_lens, slot), r.length, longest);
    r.cached_len = within(get(cached_lens, slot), 0, r.length - 1);
    r.runs = get(status, slot) == RUNNING && 0 < r.length && r.length < r.max_len;
    // A step gives one token more than it has drafts.
    const int room = r.runs ? min(max_drafts, r.max_len - r.length - 1) : 0;
    r.draft_limit = within(get(draft_limits, slot), 0, room);
    r.num_drafts = within(get(num_drafts, slot), 0, r.draft_limit);
    return r;
  }

  // Where the cache keeps a position, or NONE if the request has no page for it.
  __device__ int kv_slot(int slot, int position) const {
    if (position < 0 || position / page_size >= table_width) return NONE;
    const int64_t page = get(pages_of(slot), position / page_size);
    const int64_t index = page * page_size + position % page_size;
    return page >= 0 && index <= MAX_INT32 ? int(index) : NONE;
  }
};

// The rows of a step that are one request's, and their positions in it.
struct Span {
  int first_row;
  int start;
  int end;

  __device__ int row_of(int position) const {
    return start <= position && position < end ? first_row + (position - start) : NONE;
  }
};

struct Step {
  int* tokens;
  int* requests;
  int* positions;
  int* kv_slots;
  int* cu_seqlens_q;
  int* seq_lens;
  int* output_rows;
  int num_rows;
  int num_outputs;  // of each request

  __device__ int* outputs_of(int64_t slot) const { return output_rows + slot * num_outputs; }

  __device__ Span span(int slot) const {
    const int first_row = get(cu_seqlens_q, slot), next_row = get(cu_seqlens_q, slot + 1);
    const bool has_rows = 0 <= first_row && first_row <= next_row && next_row <= num_rows;
    const int count = has_rows ? next_row - first_row : 0;
    const int end = max(get(seq_lens, slot), 0);
    return {first_row, max(end - count, 0), end};
  }

  // A position of NONE makes the row padding.
  __device__ void put_row(int row, const Batch& batch, int slot, int position, int token) const {
    put(tokens, row, position == NONE ? NONE : token);
    put(requests, row, position == NONE ? NONE : slot);
    put(positions, row, position);
    put(kv_slots, row, batch.kv_slot(slot, position));
  }

  // For a step in which row i is slot i's. Call it for every slot, and for at least one past them.
  __device__ void put_slot(int slot, const Batch& batch, int position, int token) const {
    if (slot <= batch.num_slots) put(cu_seqlens_q, slot, slot);
    if (slot >= batch.num_slots) return;
    put_row(slot, batch, slot, position, token);
    put(seq_lens, slot, position + 1);
    put(output_rows, slot, position == NONE ? NONE : slot);
  }
};
