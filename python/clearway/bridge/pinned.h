// Pinned host memory. PyTorch rounds each block up to a power of two, so Clearway serves the large ones.
//
// PyTorch's own allocator keeps the rest: small blocks, those of graphs and host pools, and all of them if the program
// has a `pinned_*` setting. PyTorch 2.7 has no way to put another in its place.
#pragma once

#if CLEARWAY_TORCH_MINOR >= 8

#include <ATen/core/CachingHostAllocator.h>

#include <map>
#include <mutex>
#include <optional>

#include "config.h"
#include "gil.h"
#include "stats.h"
#include "streams.h"

namespace clearway {

class Pinned final : public at::HostAllocator {
 public:
  // Blocks

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes <= kMostRounded || routes_ > 0 || has_pinned_settings()) return theirs_.allocate(bytes);
    void* block = nullptr;
    const ClearwayStatus status = clearway_pinned_alloc(device(), bytes, &block);
    if (status == CLEARWAY_STATUS_OUT_OF_MEMORY)
      throw c10::AcceleratorError(
          {__func__, __FILE__, __LINE__}, /*out of memory*/ 2,
          "CUDA error: out of memory. The host cannot pin " + shown(bytes) + ": free pinned tensors, or ask for less");
    check(status);
    c10::DataPtr owner(block, block, release, c10::kCPU);
    {
      std::lock_guard lock(mutex_);
      blocks_.emplace(static_cast<char*>(block), bytes);
    }
#if CLEARWAY_TORCH_MINOR >= 14
    theirs_.record_external_register(block, bytes);
#endif
    return owner;
  }

  bool record_event(void* address, void* context, c10::Stream stream) override {
    void* const block = block_around(static_cast<char*>(address));
    if (!block) return theirs_.record_event(address, context, stream);
    check(clearway_pinned_record_stream(device_, block, the<Streams>().of(CUDAStream(stream)).get()));
    return true;
  }

  void empty_cache() override {
    theirs_.empty_cache();
    if (is_used()) check(without_the_gil([&] { return clearway_pinned_empty_cache(device_); }));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  // Statistics. A peak is the sum of the two allocators' peaks.

  at::HostStats get_stats() override {
    at::HostStats stats = theirs_.get_stats();
    if (!is_used()) return stats;
    ClearwayStats ours;
    check(clearway_pinned_stats(device_, &ours, sizeof ours));
#if CLEARWAY_TORCH_MINOR >= 10
    add(stats.active_requests, ours.active_blocks), add(stats.active_bytes, ours.active_bytes);
    add(stats.allocations, ours.pages), add(stats.allocated_bytes, ours.reserved_bytes);
#else
    add(stats.allocation, ours.active_blocks), add(stats.allocated_bytes, ours.active_bytes);
    add(stats.segment, ours.pages), add(stats.reserved_bytes, ours.reserved_bytes);
#endif
    stats.num_host_alloc += static_cast<int64_t>(ours.pages.all.added);
    stats.num_host_free += static_cast<int64_t>(ours.pages.all.removed);
    return stats;
  }

  void reset_accumulated_stats() override {
    theirs_.reset_accumulated_stats();
    if (is_used()) check(clearway_pinned_reset_stats(device_, /*totals=*/true));
  }

  void reset_peak_stats() override {
    theirs_.reset_peak_stats();
    if (is_used()) check(clearway_pinned_reset_stats(device_, /*totals=*/false));
  }

  // Pools

#if CLEARWAY_TORCH_MINOR >= 11
  void begin_allocate_to_pool(MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    theirs_.begin_allocate_to_pool(pool, std::move(filter));
    routes_++;
  }

  void end_allocate_to_pool(MempoolId_t pool) override { theirs_.end_allocate_to_pool(pool), routes_--; }
  void release_pool(MempoolId_t pool) override { theirs_.release_pool(pool); }
#endif

#if CLEARWAY_TORCH_MINOR >= 16
  void begin_allocate_current_thread_to_pool(MempoolId_t pool) override {
    theirs_.begin_allocate_current_thread_to_pool(pool);
    routes_++;
  }

  void end_allocate_current_thread_to_pool(MempoolId_t pool) override {
    theirs_.end_allocate_current_thread_to_pool(pool);
    routes_--;
  }

  void create_pool(MempoolId_t pool) override { theirs_.create_pool(pool); }
  int get_pool_use_count(MempoolId_t pool) override { return theirs_.get_pool_use_count(pool); }
  bool retain_pool(MempoolId_t pool) override { return theirs_.retain_pool(pool); }
  bool is_host_mem_pool(MempoolId_t pool) override { return theirs_.is_host_mem_pool(pool); }
#endif

  // History, in which each of Clearway's blocks is a segment.

#if CLEARWAY_TORCH_MINOR >= 14
  void record_history(bool on, CreateContextFn gather, size_t most, RecordContext level, bool clear) override {
    theirs_.record_history(on, gather, most, level, clear);
  }

  std::vector<at::HostSegmentInfo> get_segments() override {
    std::vector<at::HostSegmentInfo> segments = theirs_.get_segments();
    std::unique_lock lock(mutex_);
    std::map<char*, size_t> unlisted = blocks_;
    lock.unlock();
    for (const auto& segment : segments) unlisted.erase(reinterpret_cast<char*>(segment.address));
    for (const auto& [block, bytes] : unlisted) {
      at::HostSegmentInfo& segment = segments.emplace_back();
      segment.address = reinterpret_cast<size_t>(block), segment.size = bytes;
      segment.allocated = segment.active = true;
#if CLEARWAY_TORCH_MINOR >= 16
      segment.requested_size = bytes;
#endif
    }
    return segments;
  }

  bool is_history_enabled() const override { return theirs_.is_history_enabled(); }
  std::vector<TraceEntry> get_traces() override { return theirs_.get_traces(); }
  void record_external_register(void* start, size_t bytes) override { theirs_.record_external_register(start, bytes); }
  void record_external_unregister(void* start) override { theirs_.record_external_unregister(start); }
#endif

 private:
  // Up to here, a power of two wastes less than 2 MiB.
  static constexpr size_t kMostRounded = size_t{4} << 20;

  static void release(void* block) {
    if (slow_paths & kForked) return;
    Pinned& self = the<Pinned>();
#if CLEARWAY_TORCH_MINOR >= 14
    self.theirs_.record_external_unregister(block);
#endif
    {
      std::lock_guard lock(self.mutex_);
      self.blocks_.erase(static_cast<char*>(block));
    }
    check(clearway_pinned_free(self.device_, block));
  }

  static void add(c10::CachingAllocator::Stat& sum, const ClearwayBySize& figure) {
    const c10::CachingAllocator::Stat part = translate(figure)[0];
    sum.current += part.current, sum.peak += part.peak, sum.allocated += part.allocated, sum.freed += part.freed;
  }

  bool is_used() const { return device_ >= 0 && !(slow_paths & kForked); }

  // One cache serves the process. It is that of a device which has a context, if any has.
  DeviceIndex device() {
    start();
    if (DeviceIndex none = -1; device_ == none) {
      const DeviceIndex chosen = c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
      device_.compare_exchange_strong(none, chosen);
    }
    return device_;
  }

  void* block_around(char* address) {
    std::lock_guard lock(mutex_);
    const auto next = blocks_.upper_bound(address);
    if (next == blocks_.begin()) return nullptr;
    const auto& [block, bytes] = *std::prev(next);
    return address < block + bytes ? block : nullptr;
  }

  at::HostAllocator& theirs_ = *at::getHostAllocator(at::kCUDA);
  std::atomic<DeviceIndex> device_ = -1;
  // How many captures and host pools want allocations now.
  std::atomic<int> routes_ = 0;
  std::mutex mutex_;
  std::map<char*, size_t> blocks_;
};

inline void serve_pinned_memory() {
  at::setHostAllocator(at::kCUDA, &the<Pinned>(), /*priority=*/1);
}

} // namespace clearway

#else

namespace clearway {
inline void serve_pinned_memory() {}
} // namespace clearway

#endif
