// One attention call as every attention kernel sees it: where a request's queries and keys lie,
// and which keys a query may see. ops/attention/problem.py fills it and gives its constants.
//
// Keys count from a request's first. A query's position is the key that it is aligned with: the
// last query's is the last key. No index leads to another request's data: bad offsets or a bad
// layer leave a request empty, its keys are cut to its storage, and a bad page leaves holes
// (holes.cuh).
//
// In a compressed cache, a key stands for KEY_TOKENS tokens, and is seen from the last of them on.
// Lengths and positions then count tokens.
//
// Constants: Query and Cached (element types of q, and of k and v), HEAD_DIM, IS_PAGED, PageNumber,
// MaskElement, Frequency, HAS_LATENT (scores are q . k + latent_q . v), HAS_RUNS (see
// `find_in_runs`), HAS_HEAD_TABLES (each KV head has a row of the table), HAS_DEVICE_WINDOW,
// HAS_CAUSAL_FLAGS, CausalFlag and KEY_TOKENS.
#pragma once

#include "attention/hooks.cuh"
#include "attention/rows.cuh"
#include "common/offsets.cuh"
#include "common/segments.cuh"
#include "kv_cache/zero_points.cuh"

constexpr int MAX_LENGTH = 1 << 29;  // so that a position plus an unbounded window fits an int
constexpr bool IS_NVFP4 = is_same<Cached, float4_e2m1>;

// For an index that is clamped anyway, the low word of an int64 is enough.
__device__ inline int low_word(const Integers& integers, uint32_t index) {
  if (integers.data == nullptr) return integers.value;
  const int32_t* words = static_cast<const int32_t*>(integers.data);
  return load_word<int32_t>(words + (index << integers.wide) * integers.stride);
}

// A span for each request.
struct Spans {
  Integers begins;
  Integers ends;

  __device__ Span of(int request) const {
    return {low_word(begins, request), low_word(ends, request)};
  }
};

__device__ inline Span clamped(Span span, int limit) {
  const int begin = min(max(span.begin, 0), limit);
  return {begin, min(max(span.end, begin), limit)};
}

struct Request {
  int index;
  Span tokens;      // along q's token axis; empty if another launch serves the request
  int first_entry;  // where its storage starts: in its row of the table, or else of k and v
  int first_key;    // how many keys of its storage are left padding
  int num_keys;

  __device__ int position(int token) const { return num_keys - (tokens.end - token); }
};

// Where a key lies in k, v and their scales. Without pages, a request's whole storage is one.
struct KeyPlace {
  static constexpr uint32_t NO_PAGE = 0xFFFFFFFF;

  uint32_t page;
  uint32_t slot;

  __device__ bool exists() const { return !IS_PAGED || page != NO_PAGE; }
};

// What channels.cuh needs of k or v, besides its scales.
struct Channels {
  ZeroPoints zeros;
  int step;  // from a channel's scale or zero point to the next one's: 0 or 1
};

struct Problem {
  Rows<const Query> q;         // [request, token, head, HEAD_DIM]
  Rows<const Cached> k;        // [layer, page, slot, kv_head, HEAD_DIM]
  Rows<const Cached> v;        // [layer, page, slot, kv_head, VALUE_DIM]
  Rows<const Query> latent_q;  // [request, token, head, VALUE_DIM], or null
  Rows<const float> q_scales;  // each indexed like its array, or null
  Rows<const float> k_scales;
  Rows<const float> v_scales;
  Output output;

  Offsets tokens;   // along q's token axis
  Offsets storage;  // along a row of the table, or else of k and v
  Spans keys;       // within the storage
  int num_requests;
  int num_kv_heads;
  int max_request_entries;  // that hold no more than MAX_LENGTH keys
  Span served;              // requests with another number of queries are left to another launch
  bool writes_padding;      // see padding.cuh
  bool keeps_padding;       // of `out`, which is the caller's

  Rows<const PageNumber> table;    // [request, entry], or [request, kv_head, entry]
  Rows<const int32_t> run_starts;  // [request, run], or null
  int num_runs;
  int num_pages;
  IndexDivisor page_size;  // 1 without pages
  Integers layer_index;
  int num_layers;

  float scale;
  int window_left;                // an unbounded side is 2 * MAX_LENGTH
  int window_right;               // 0 if all requests are causal
  Rows<const CausalFlag> causal;  // [request, 1]
  float softcap;
  Floats sinks;                  // [head], or no array
  Floats alibi_slopes;           // [head]
  Rows<const MaskElement> mask;  // [request, token, head, column]
  int mask_columns;
  bool masks_new_keys;  // column 0 is the first query's key
  HookArguments hook_arguments;
  const Frequency* rope_inv_freq;  // [HEAD_DIM / 2], or null
  Channels k_channels;
  Channels v_channels;
  Integers device_left;  // narrow the window, unless they are negative
  Integers device_right;

  __device__ Request request(int index) const {
    const PendingInteger layer = layer_index.fetch(0, IS_PAGED && layer_index.data != nullptr);
    const Span wanted = keys.of(index);
    Span queries = tokens.span(index);
    const Span entries = storage.span(index);
    const int slots = min(entries.size(), max_request_entries) * page_size.value;
    const int capacity = slots * KEY_TOKENS + (KEY_TOKENS - 1);
    const Span used = clamped(wanted, uint64_t(layer.get()) < uint64_t(num_layers) ? capacity : 0);
    if (!served.has(queries.size())) queries.end = queries.begin;
    return {index, queries, entries.begin, used.begin, used.size()};
  }

  __device__ uint32_t layer() const {
    return min(uint32_t(low_word(layer_index, 0)), uint32_t(num_layers - 1));
  }

  template <int TILE_ROWS>
  __device__ int num_query_tiles(const Request& request) const {
    return ceil_div(request.tokens.size() * output.group.value, TILE_ROWS);
  }

  template <int TILE_ROWS>
  __device__ QueryTile query_tile(const Request& request, int tile) const {
    const int first_row = request.tokens.begin * output.group.value + tile * TILE_ROWS;
    const int rows_left = request.tokens.end * output.group.value - first_row;
    return {request.index, first_row, min(rows_left, TILE_ROWS)};
  }

  __device__ Span tokens_of(const QueryTile& tile) const {
    const int last_row = tile.first_row + tile.num_rows - 1;
    return {output.group.quotient(tile.first_row), output.group.quotient(last_row) + 1};
  }

  // The keys inside the window of at least one of these tokens. No others may be read.
  __device__ Span keys_of_any(const Request& request, Span some_tokens) const {
    return window(request, some_tokens.begin, some_tokens.end - 1);
  }

  // The keys inside the window of each of these tokens.
  __device__ Span keys_of_all(const Request& request, Span some_tokens) const {
    return window(request, some_tokens.end - 1, some_tokens.begin);
  }

  __device__ static int side(int number, const Integers& on_device) {
    return HAS_DEVICE_WINDOW ? min(uint64_t(on_device[0]), uint64_t(number)) : number;
  }

  // From the left edge of one token's window to the right edge of another's.
  __device__ Span window(const Request& request, int left_token, int right_token) const {
    const bool is_causal = HAS_CAUSAL_FLAGS && load_word<CausalFlag>(causal.row(request.index));
    const int right = is_causal ? 0 : side(window_right, device_right);
    return {max(request.position(left_token) - side(window_left, device_left), 0) / KEY_TOKENS,
            min(request.position(right_token) + right + 1, request.num_keys) / KEY_TOKENS};
  }

  // Brings what `request` and `table_entry` will read into L2, which is safe while the prior kernel
  // runs. Each thread of the block takes a line of the table.
  __device__ void prefetch_indices(uint32_t index) const {
    constexpr uint32_t LINE_ENTRIES = 128 / sizeof(PageNumber);
    if (!IS_PAGED || HAS_RUNS) return;
    const int32_t* lengths = static_cast<const int32_t*>(keys.ends.data);
    if (threadIdx.x == 0) prefetch_l2(lengths + (index << keys.ends.wide) * keys.ends.stride);
    const uint32_t entry = threadIdx.x * LINE_ENTRIES;
    if (entry < storage.length) prefetch_l2(table.row(index) + entry);
  }

  // The one read from memory in finding a key, apart so that it can be made ahead of `place`.
  __device__ PageNumber table_entry(const Request& request, int key, uint32_t kv_head = 0) const {
    if (!IS_PAGED) return request.index;
    if (HAS_RUNS) return find_in_runs(request.index, key);
    return load_word<PageNumber>(table_address(request, key, kv_head));
  }

  __device__ const PageNumber* table_address(const Request& request, int key,
                                             uint32_t kv_head = 0) const {
    const uint32_t entry = request.first_entry + page_size.quotient(key);
    return table.row(uint32_t(request.index), HAS_HEAD_TABLES ? kv_head : 0) + entry;
  }

  // Pages hold one key each, and a request's lie in runs of consecutive ones. The table has an
  // entry for each run: by how much its pages' numbers exceed its keys'.
  __device__ int find_in_runs(uint32_t index, int key) const {
    const int run = segment_of(run_starts.row(index), num_runs, key);
    return key + load_word<int32_t>(table.row(index) + run);
  }

  __device__ KeyPlace place(const Request& request, int key, PageNumber entry) const {
    if (!IS_PAGED)
      return {uint32_t(entry), uint32_t(request.first_entry + request.first_key + key)};
    using Unsigned = TypeIf<sizeof(PageNumber) == 4, uint32_t, uint64_t>;
    const uint32_t page = Unsigned(entry) < uint32_t(num_pages) ? entry : KeyPlace::NO_PAGE;
    return {page, uint32_t(page_size.remainder(key))};
  }
};
