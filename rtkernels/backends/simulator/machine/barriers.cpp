// A block's named barriers, the cluster's barrier, and the wait for registers.

namespace simulator {

void release_if_complete(NamedBarrier& barrier) {
  const size_t expected = barrier.expected ? barrier.expected : current->block->running;
  if (barrier.waiting.size() + barrier.passed < expected) return;
  wake(barrier.waiting);
  barrier.passed = 0;
}

void barrier(int id, int count, Site site) {
  NamedBarrier& barrier = current->block->barriers[id];
  if (count == 0 && !barrier.waiting.empty() && barrier.waiting[0]->waiting_at.line != site.line) {
    fail("threads of a block are at different barriers", site);
  }
  barrier.expected = count;
  barrier.waiting.push_back(current);
  release_if_complete(barrier);
  suspend(site);
}

void arrive(int id, int count) {
  NamedBarrier& barrier = current->block->barriers[id];
  barrier.expected = count;
  ++barrier.passed;
  release_if_complete(barrier);
}

unsigned cluster_rank() { return current->block->rank; }

void release_cluster_if_complete() {
  if (cluster.arrived == 0 || cluster.arrived < cluster.running) return;
  cluster.arrived = 0;
  ++cluster.phase;
  wake(cluster.waiting);
}

void arrive_in_cluster(Site site) {
  if (!request->has_clusters) fail("this GPU has no clusters", site);
  if (current->cluster_phase >= 0) fail("a second arrival without a cluster_wait", site);
  current->cluster_phase = cluster.phase;
  ++cluster.arrived;
  release_cluster_if_complete();
}

void wait_for_cluster(Site site) {
  if (current->cluster_phase < 0) fail("a cluster_wait without an arrival", site);
  if (current->cluster_phase == cluster.phase) wait_among(cluster.waiting, site);
  current->cluster_phase = -1;
}

void leave_barriers(Thread& thread) {
  release_if_complete(thread.block->barriers[0]);
  if (thread.cluster_phase == cluster.phase) --cluster.arrived;
  release_cluster_if_complete();
}

void set_registers(int count, Site site) {
  if (!request->has_wgmma) fail("this GPU has no setmaxnreg", site);
  if (count % 8 || count < 24 || count > 256) fail("not a multiple of 8 from 24 to 256", site);
  Block& block = *current->block;
  const int more = count - current->registers;
  while (block.spare_registers < more) wait_among(block.waiting_for_registers, site);
  block.spare_registers -= more;
  current->registers = count;
  if (more < 0) wake(block.waiting_for_registers);
}

}  // namespace simulator
