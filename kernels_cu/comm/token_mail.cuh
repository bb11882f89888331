// Takes one record per token from every rank to every rank. A block has one token at a time.
//
// Between peers the records go straight into the lane's boxes. Otherwise one launch packs them into
// scratch memory, an all-to-all moves that, and another launch unpacks them.
//
// Constants: STAGE, Index (the type of an expert id), and those of lane.cuh.
#pragma once

#include "comm/lane.cuh"
#include "common/arrays.cuh"

struct Mail {
  Peers peers;
  uint8_t* scratch;  // [RANKS, max_tokens, record_bytes]
  int max_tokens;
  int record_bytes;
};

// For each token, calls `p.send(token, rank, record, team)` for each rank, and then
// `p.receive(token, records)`.
template <typename Problem>
__device__ void exchange_records(const Problem& p) {
  const Mail& mail = p.mail;
  const auto send_all = [&](int token, auto record_for) {
    for_each_rank([&](int rank, Team team) { p.send(token, rank, record_for(rank), team); });
  };
  if constexpr (STAGE == Stage::direct) {
    Lane lane(mail.peers);
    for (int token = blockIdx.x; token < mail.max_tokens; token += gridDim.x) {
      send_all(token, [&](int rank) { return lane.outbox<uint8_t>(rank); });
      p.receive(token, lane.exchange());
    }
  } else {
    const int64_t bytes = mail.record_bytes;
    const Boxes records = {mail.scratch + blockIdx.x * bytes, mail.max_tokens * bytes};
    if constexpr (STAGE == Stage::pack) {
      send_all(blockIdx.x, [&](int rank) { return records.of<uint8_t>(rank); });
    } else {
      p.receive(blockIdx.x, records);
    }
  }
}

// Whether any of a token's choices is an expert that `wanted` accepts. The whole warp must call it.
template <typename Wanted>
__device__ bool chooses_any(const Index* ids, int top_k, Wanted wanted) {
  bool found = false;
  for (int j = threadIdx.x % WARP_SIZE; j < top_k; j += WARP_SIZE) {
    found |= wanted(load_word<Index>(ids + j));
  }
  return __any_sync(FULL_WARP, found);
}

__device__ inline bool chooses_any(const Index* ids, int top_k) {
  return chooses_any(ids, top_k, [](Index id) { return id >= 0; });
}
