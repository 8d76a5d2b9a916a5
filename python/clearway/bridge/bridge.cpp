// PyTorch's CUDAAllocator on Clearway's C ABI. It translates, and holds no policy.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <vector>

#include "streams.h"

namespace clearway {
namespace {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

[[noreturn]] void missing(const char* what) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, "Clearway does not support ", what, " yet. Run this program without Clearway to use it.");
}

void release(void* block) {
  check(clearway_free(block));
}

c10::CachingAllocator::StatArray translate(const ClearwayBySize& figure) {
  auto one = [](const ClearwayStat& from) {
    c10::CachingAllocator::Stat to;
    to.current = static_cast<int64_t>(from.current);
    to.peak = static_cast<int64_t>(from.peak);
    to.allocated = static_cast<int64_t>(from.added);
    to.freed = static_cast<int64_t>(from.removed);
    return to;
  };
  return {one(figure.all), one(figure.small), one(figure.large)};
}

class Allocator final : public CUDAAllocator {
 public:
  std::string name() override { return "clearway"; }
  bool initialized() override { return started_; }

  void init(int) override {
    check(clearway_start("cuda"));
    started_ = true;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* block = take(bytes, stream);
    return {block, block, release, stream.device()};
  }

  void* raw_alloc(size_t bytes) override { return take(bytes, c10::cuda::getCurrentCUDAStream()); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t handle) override {
    return take(bytes, c10::cuda::getStreamFromExternal(handle, c10::cuda::current_device()));
  }

  void raw_delete(void* block) override { release(block); }
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) override {
    // Memory from elsewhere, such as from_blob or DLPack, is its owner's to keep alive.
    if (block.get() && block.get_deleter() == release)
      check(clearway_record_stream(block.get_context(), streams_.of(stream)));
  }

  void emptyCache(MempoolId_t pool) override {
    if (pool != MempoolId_t{0, 0}) missing("memory pools");
    if (started_) check(clearway_empty_cache(c10::cuda::current_device()));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
  }

  cudaError_t memcpyAsync(
      void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream, bool p2p)
      override {
    // Without peer access, only the peer form can copy mapped memory between devices.
    if (p2p || to_device == from_device) return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    start();
    check(clearway_enable_peer_access(device, owner));
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    start();
    ClearwayStats from;
    check(clearway_stats(device, &from, sizeof from));
    DeviceStats to;
    to.allocation = translate(from.allocations);
    to.segment = translate(from.pages);
    to.active = translate(from.active_blocks);
    to.inactive_split = translate(from.inactive_split_blocks);
    to.allocated_bytes = translate(from.allocated_bytes);
    to.reserved_bytes = translate(from.reserved_bytes);
    to.active_bytes = translate(from.active_bytes);
    to.inactive_split_bytes = translate(from.inactive_split_bytes);
    to.requested_bytes = translate(from.requested_bytes);
    to.num_alloc_retries = static_cast<int64_t>(from.waits);
    to.num_ooms = static_cast<int64_t>(from.out_of_memory_errors);
    to.num_device_alloc = static_cast<int64_t>(from.pages.all.added);
    to.num_device_free = static_cast<int64_t>(from.pages.all.removed);
    to.max_split_size = -1; // PyTorch's value for "any block may be split"
    return to;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    start();
    check(clearway_reset_total_stats(device));
  }

  void resetPeakStats(DeviceIndex device) override {
    start();
    check(clearway_reset_peak_stats(device));
  }

  // cuDNN's search sizes its workspace by this.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    *largest = std::max<size_t>(*largest, budget(c10::cuda::getCurrentCUDAStream(device)).allocatable_bytes);
  }

  double getMemoryFraction(DeviceIndex device) override {
    const auto [limit, total] = limit_and_total(device);
    return static_cast<double>(limit) / static_cast<double>(total);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "the memory fraction is ", fraction, ", but must be from 0 to 1");
    const auto bytes = static_cast<uint64_t>(fraction * static_cast<double>(limit_and_total(device).second));
    check(clearway_set_memory_limit(device, fraction < 1 ? bytes : UINT64_MAX));
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  bool isEnabled() const override { return true; }
  void enable(bool on) override {
    if (!on) missing("turning caching off");
  }

  bool isHistoryEnabled() override { return false; }
  void recordHistory(bool on, CreateContextFn, size_t, RecordContext, bool, const std::vector<std::string>&)
      override {
    if (on) missing("memory history");
  }

  void attachOomRejectionObserver(OomRejectionObserver) override { missing("observers of rejected requests"); }
  SnapshotInfo snapshot(MempoolId_t, bool) override { missing("memory snapshots"); }
  void attachAllocatorTraceTracker(AllocatorTraceTracker) override { missing("allocator trace trackers"); }
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { missing("segment sizes"); }

  void beginAllocateToPool(DeviceIndex, MempoolId_t, std::function<bool(cudaStream_t)>) override {
    missing("CUDA graphs and memory pools");
  }
  void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) override {
    missing("CUDA graphs and memory pools");
  }
  // Destructors call these after one of the above has raised. No pool exists, so none is left to end.
  void endAllocateToPool(DeviceIndex, MempoolId_t) override {}
  void releasePool(DeviceIndex, MempoolId_t) override {}

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) override {
    missing("pool checkpoints");
  }
  CheckpointDelta setCheckpointPoolState(DeviceIndex, std::shared_ptr<AllocatorState>) override {
    missing("pool checkpoints");
  }

  void* getBaseAllocation(void*, size_t*) override { missing("sharing tensors between processes"); }
  ShareableHandle shareIpcHandle(void*) override { missing("sharing tensors between processes"); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { missing("sharing tensors between processes"); }

 private:
  // C++ callers can reach the allocator before PyTorch has initialized it.
  void start() {
    if (!started_) [[unlikely]] init(0);
  }

  void* take(size_t bytes, c10::cuda::CUDAStream stream) {
    void* block = nullptr;
    if (bytes == 0) return block;
    start();
    const ClearwayStatus status = clearway_alloc(streams_.of(stream), bytes, &block);
    if (status != CLEARWAY_STATUS_OK) [[unlikely]] fail(status, bytes, stream);
    return block;
  }

  [[noreturn, gnu::cold, gnu::noinline]] void fail(
      ClearwayStatus status, size_t bytes, c10::cuda::CUDAStream stream) {
    try {
      raise(status);
    } catch (const c10::OutOfMemoryError&) {
      // Observers run Python, so they get a copy of the list and no lock.
      std::unique_lock lock(mutex_);
      const std::vector<OutOfMemoryObserver> observers = observers_;
      lock.unlock();
      for (const OutOfMemoryObserver& observer : observers) {
        const DeviceIndex device = stream.device_index();
        observer(device, bytes, limit_and_total(device).first, budget(stream).driver_free_bytes);
      }
      throw;
    }
  }

  ClearwayBudget budget(c10::cuda::CUDAStream stream) {
    start();
    ClearwayBudget budget;
    check(clearway_budget(streams_.of(stream), &budget, sizeof budget));
    return budget;
  }

  std::pair<uint64_t, uint64_t> limit_and_total(DeviceIndex device) {
    start();
    std::pair<uint64_t, uint64_t> bytes;
    check(clearway_memory_limit(device, &bytes.first, &bytes.second));
    return bytes;
  }

  std::atomic<bool> started_ = false;
  Streams streams_;
  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

} // namespace
} // namespace clearway

// Returns 0 once Clearway is the allocator, and 1 if another has started. It loads no driver and starts
// no thread, so the process may still fork.
extern "C" [[gnu::visibility("default")]] int clearway_bridge_install() {
  namespace torch = c10::cuda::CUDACachingAllocator;
  static auto* const ours = new clearway::Allocator; // never destroyed: tensors outlive static destructors
  if (torch::get() != ours && torch::get()->initialized()) return 1;
  torch::allocator.store(ours);
  c10::SetAllocator(c10::kCUDA, ours, /*priority=*/2); // what torch.accelerator asks; the native one has 1
  return 0;
}
