// PyTorch's CUDAAllocator on Clearway's C ABI. It translates, and holds no policy.
#include <pthread.h>

#include "blocks.h"
#include "garbage.h"
#include "gil.h"
#include "interrupts.h"
#include "older.h"
#include "pinned.h"
#include "sharing.h"
#include "stats.h"

namespace clearway {
namespace {

std::atomic<bool> started = false;

// PyTorch frees the tensors that other processes have done with only when it is asked to.
bool reclaim(void*, bool is_full) noexcept {
  bool any = false;
  try {
    // PyTorch's cudaMalloc gives a new thread its context, and cuBLAS warns in a thread that has none.
    thread_local bool has_context = false;
    if (!std::exchange(has_context, true)) {
      const DeviceIndex device = c10::cuda::current_device();
      if (c10::cuda::hasPrimaryContext(device)) C10_CUDA_CHECK(cudaSetDevice(device));
    }
    auto* const callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const std::string& name : callbacks->Keys()) any |= callbacks->Create(name)->Execute();
    const DeviceIndex own = c10::cuda::current_device();
    any |= the<Sources>().free_returned(is_full && !the<Pools>().is_capturing(own) ? own : -1);
  } catch (const std::exception& error) {
    TORCH_WARN("Clearway could not take memory back: ", error.what());
  }
  return any;
}

struct Checkpoint final : AllocatorState {
  MempoolId_t pool;
  std::shared_ptr<ClearwayCheckpoint> handle;
};

std::vector<void*> blocks_of(const ClearwayPool* pool) {
  std::vector<void*> blocks;
  auto visit = [&](void* block) { blocks.push_back(block); };
  check(clearway_pool_blocks(pool, call<decltype(visit)>, &visit));
  return blocks;
}

class Allocator final : public Interface {
 public:
  using Interface::createOrIncrefPool, Interface::emptyCache, Interface::recordHistory, Interface::recordStream,
      Interface::setUseOnOOM, Interface::snapshot;

  std::string name() override { return borrowed_name.value_or("clearway"); }
  bool initialized() override { return started; }
  void init(int) override { start(); }

  // Blocks

  c10::DataPtr allocate(size_t bytes) override {
    const CUDAStream stream = current_stream();
    void* block = blocks_.take(bytes, stream);
    return {block, block, Blocks::release, stream.device()};
  }

#if CLEARWAY_TORCH_MINOR >= 13
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    const CUDAStream stream = current_stream();
    TORCH_CHECK(address || bytes == 0, "a block cannot be placed at address 0");
    void* block = bytes == 0 ? nullptr : blocks_.take_slowly(bytes, stream, address);
    return {block, block, Blocks::release, stream.device()};
  }
#endif

  void* raw_alloc(size_t bytes) override { return blocks_.take(bytes, current_stream()); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t handle) override {
    return blocks_.take(bytes, c10::cuda::getStreamFromExternal(handle, c10::cuda::current_device()));
  }

  void raw_delete(void* block) override { Blocks::release(block); }
  c10::DeleterFnPtr raw_deleter() const override { return Blocks::release; }

  void recordStream(const c10::DataPtr& block, CUDAStream stream) override {
    // Memory from elsewhere, such as from_blob or DLPack, is its owner's to keep alive.
    if (block.get() && block.get_deleter() == Blocks::release)
      check(clearway_record_stream(block.get_context(), the<Streams>().of(stream).get()));
  }

  void emptyCache(MempoolId_t pool) override {
    if (!started || slow_paths & kForked) return;
    const DeviceIndex own = Blocks::own_device();
    std::optional<History::Flush> flush;
    if (slow_paths & kEvents) flush.emplace();
    // A pool is emptied by its destructor, which waits for no busy device and cannot raise.
    const ClearwayStatus status = without_the_gil([&] {
      return pool == MempoolId_t{0, 0} ? clearway_empty_cache(own) : clearway_empty_pool(to_label(pool), -1);
    });
    if (const auto interrupt = std::exchange(thrown, nullptr); interrupt && status != CLEARWAY_STATUS_OK) {
      if (pool == MempoolId_t{0, 0}) std::rethrow_exception(interrupt);
      return PyErr_SetInterrupt();
    }
    check(status);
    the<Sources>().free_returned(-1);
  }

  bool isEnabled() const override { return !(slow_paths & kUncached); }
  void enable(bool on) override { set_slow_path(kUncached, !on); }

  // Copies and peers

  void copy_data(void* to, const void* from, size_t bytes) const override {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
  }

  cudaError_t memcpyAsync(
      void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream,
      bool p2p) override {
    // Without peer access, only the peer form can copy mapped memory between devices.
    if (p2p || to_device == from_device) return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    start();
    check(clearway_enable_peer_access(device, owner));
  }

  // Statistics and limits

  DeviceStats getDeviceStats(DeviceIndex device) override {
    DeviceStats stats = read_stats(device);
#if CLEARWAY_TORCH_MINOR >= 12
    stats.num_oom_rejections = blocks_.rejections[device];
#endif
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    start();
    check(clearway_reset_total_stats(device));
    blocks_.rejections[device] = 0;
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
    start();
    double fraction = 1;
    check(clearway_memory_fraction(device, &fraction));
    return fraction;
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    start();
    check(clearway_set_memory_fraction(device, fraction));
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    if (std::exchange(Interrupts::expects_handler, false)) return the<Interrupts>().set_handler(std::move(observer));
    blocks_.on_out_of_memory.attach(std::move(observer));
  }

#if CLEARWAY_TORCH_MINOR >= 12
  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    blocks_.on_rejection.attach(std::move(observer));
  }
#endif

  // History

  SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return the<History>().snapshot(pool, with_traces);
  }
  bool isHistoryEnabled() override { return slow_paths & kEvents && the<History>().is_on(); }

  void recordHistory(
      bool on, CreateContextFn gather, size_t most, RecordContext level, bool clear,
      const std::vector<std::string>& skipped) override {
    the<History>().configure(on, gather, most, level, clear, skipped);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& pairs) override {
    if (isHistoryEnabled() && !(slow_paths & kForked)) the<History>().annotate(pairs);
  }

  void pushCompileContext(std::string& context) override {
    if (isHistoryEnabled()) History::notes()->compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    std::vector<std::string>& contexts = History::notes()->compile_contexts;
    if (!contexts.empty()) contexts.pop_back();
  }

  void setUserMetadata(const std::string& metadata) override { History::notes()->metadata = metadata; }
  std::string getUserMetadata() override { return History::notes()->metadata; }

#if CLEARWAY_TORCH_MINOR >= 12
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* block) override {
    return the<History>().context_of(block);
  }
#endif

#if CLEARWAY_TORCH_MINOR >= 14
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* block, const std::string& metadata) override {
    the<History>().annotate(block, metadata);
  }
#endif

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    start();
    the<Trackers>().attach(std::move(tracker));
    the<History>().follow();
  }

  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    start();
    std::map<std::pair<uint64_t, bool>, size_t> heaps;
    auto visit = [&](const ClearwaySegment* segment, const ClearwayBlock* block) {
      if (segment->is_mapped && segment->stream) heaps[{segment->stream, !segment->is_large}] += block->bytes;
    };
    check(clearway_snapshot(device, call<decltype(visit)>, &visit));
    std::vector<StreamSegmentSize> sizes;
    for (const auto& [heap, bytes] : heaps)
      sizes.emplace_back(reinterpret_cast<cudaStream_t>(heap.first), heap.second, bytes);
    return sizes;
  }

  // Pools and graphs

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) override {
    pools_.acquire(device, pool, std::move(source));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    if (!(slow_paths & kForked)) pools_.release(device, pool);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override { return pools_.uses(device, pool); }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Pools::Filter filter) override {
#if CLEARWAY_TORCH_MINOR < 8
    learn_source(device, pool);
#endif
    pools_.begin(device, pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override { pools_.end(device, pool); }

#if CLEARWAY_TORCH_MINOR >= 16
  bool isCaptureContext(DeviceIndex device) override {
    return slow_paths & kPools && CUDAAllocator::isCaptureContext(device);
  }
#endif

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
    if (!(slow_paths & kForked)) check(clearway_pool_set_lending(pools_.handle(device, pool).get(), lends));
  }

  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    check(clearway_pool_forbid_splitting(pools_.handle(device, pool).get()));
  }

  bool checkPoolLiveAllocations(
      DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& expected) override {
    const std::vector<void*> live = blocks_of(pools_.handle(device, pool).get());
    return std::unordered_set<void*>(live.begin(), live.end()) == expected;
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
    const auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->pool = pool;
    checkpoint->handle = own(clearway_checkpoint_release, [&](ClearwayCheckpoint** out) {
      return clearway_checkpoint_new(pools_.handle(device, pool).get(), out);
    });
    return checkpoint;
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
    const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "this state is not one of Clearway's checkpoints");
    const std::shared_ptr<ClearwayPool> pool = pools_.handle(device, checkpoint->pool);
    CheckpointDelta delta{blocks_of(pool.get()), {}};
    std::optional<History::Call> call;
    if (slow_paths & kEvents) call.emplace(RecordContext::STATE);
    check(clearway_checkpoint_restore(pool.get(), checkpoint->handle.get()));
    for (void* block : blocks_of(pool.get()))
      delta.dataptrs_allocd.emplace_back(block, block, Blocks::release, c10::Device(c10::kCUDA, device));
    return delta;
  }

  // Other processes

  void* getBaseAllocation(void* block, size_t* size) override {
    start();
    void* base = nullptr;
    uint64_t bytes = 0;
    check(clearway_base(block, &base, &bytes));
    if (size) *size = bytes;
    return base;
  }

  ShareableHandle shareIpcHandle(void* block) override { return Sharing::share(block); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return the<Sharing>().receive(std::move(handle)); }

 private:
  Blocks blocks_;
  Pools& pools_ = the<Pools>();
};

} // namespace

void start() {
  static std::mutex starting;
  if (started) return;
  std::lock_guard lock(starting);
  if (started) return;
  check(clearway_start(kBackend, read_config()));
  the<ExpandableSegments>().pass_on();
  if (is_malloc_hooked()) allocate_through_the_hook();
#if CLEARWAY_TORCH_MINOR >= 10
  const double fraction = CUDAAllocatorConfig::per_process_memory_fraction();
  for (DeviceIndex device = 0; fraction < 1 && device < c10::cuda::device_count(); device++)
    check(clearway_set_memory_fraction(device, fraction));
#endif
  const ClearwayObserver observer{
      nullptr, History::on_event, History::on_range, reclaim, Interrupts::on_wait, Garbage::on_last_chance};
  check(clearway_observe(&observer, sizeof observer));
  pthread_atfork(nullptr, nullptr, [] { set_slow_path(kForked, true); });
  started = true;
}

} // namespace clearway

// Returns 0 once Clearway is the allocator, and 1 if another has started. It loads no driver and starts
// no thread, so the process may still fork. `prefers_segments` counts unless a setting names the memory mode.
extern "C" [[gnu::visibility("default")]] int clearway_bridge_install(bool prefers_segments) {
  namespace torch = c10::cuda::CUDACachingAllocator;
  auto* const ours = &clearway::the<clearway::Allocator>();
  if (torch::get() != ours) {
    if (torch::get()->initialized()) return 1;
    clearway::wrap_pytorchs_parser();
    clearway::serve_pinned_memory();
    if (prefers_segments || clearway::is_malloc_hooked()) clearway::the<clearway::ExpandableSegments>().default_to_off();
  }
  torch::allocator.store(ours);
  c10::SetAllocator(c10::kCUDA, ours, /*priority=*/2); // what torch.accelerator asks; the native one has 1
  return 0;
}

extern "C" [[gnu::visibility("default")]] void clearway_bridge_expect_interrupt_handler() {
  clearway::Interrupts::expects_handler = true;
}

// The text is valid until this thread's next call. It is null if PyTorch refuses its settings.
extern "C" [[gnu::visibility("default")]] const char* clearway_bridge_settings_in_force() {
  thread_local std::string settings;
  try {
    return (settings = clearway::settings_in_force()).c_str();
  } catch (const std::exception&) {
    return nullptr;
  }
}

#if CLEARWAY_TORCH_MINOR < 11
// Returns null, or else why PyTorch refuses them. That text is valid until this thread's next call.
extern "C" [[gnu::visibility("default")]] const char* clearway_bridge_change_settings(const char* settings) {
  thread_local std::string refusal;
  try {
    clearway::change_settings(settings, clearway::setAllocatorSettings);
    return nullptr;
  } catch (const c10::Error& error) {
    return (refusal = error.what_without_backtrace()).c_str();
  } catch (const std::exception& error) {
    return (refusal = error.what()).c_str();
  }
}
#endif
