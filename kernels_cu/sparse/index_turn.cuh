// What the indexers' kernels share: some consecutive tokens, one to each block along the
// grid's first axis, and scratch for their scores.
#pragma once

#include "attention/problem.cuh"

// The keys from 0 up to `count` of a request.
struct Candidates {
  Request request;
  int count;
};

struct Turn {
  Problem problem;     // a causal one, with one KV head
  Rows<float> scores;  // [token in the turn, key]
  int first_token;
  int top_k;

  __device__ int token() const { return first_token + blockIdx.x; }

  __device__ Candidates candidates() const {
    const Problem& p = problem;
    if (p.num_requests == 0) return {};
    const bool is_packed = bool(p.tokens);
    const int own = is_packed ? token() : 0;
    const Request request =
        p.request(is_packed ? segment_of(p.tokens, p.num_requests, own) : token());
    return {request, request.tokens.has(own) ? p.window(request, own, own).size() : 0};
  }

  // Where a block scores up to TOKENS of a request together: this block's, along q's token axis.
  // The first token's block takes them all, so the others' get none.
  template <int TOKENS>
  __device__ Span led_tokens(const Request& request) const {
    if (!problem.tokens) return request.tokens;
    const Span all = request.tokens & Span{first_token, first_token + int(gridDim.x)};
    if (!all.has(token()) || (token() - all.begin) % TOKENS != 0) return {};
    return Span{token(), token() + TOKENS} & all;
  }

  // The slot of a key that the request has room for, or -1.
  __device__ int slot(const Request& request, int key) const {
    const KeyPlace at = place(request, key);
    if (!at.exists()) return -1;
    return at.page * problem.page_size.value + at.slot;
  }

  __device__ KeyPlace place(const Request& request, int key) const {
    return problem.place(request, key, problem.table_entry(request, key));
  }
};
