// Allocating and freeing, and telling PyTorch's profiler, sanitizer and observers.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <bit>
#include <optional>

#include "history.h"
#include "pools.h"

namespace clearway {

// A device's limit, or else all of its memory; and all of its memory.
inline std::pair<uint64_t, uint64_t> limit_and_total(DeviceIndex device) {
  start();
  std::pair<uint64_t, uint64_t> bytes;
  check(clearway_memory_limit(device, &bytes.first, &bytes.second));
  return bytes;
}

inline ClearwayBudget budget(CUDAStream stream) {
  ClearwayBudget budget;
  check(clearway_budget(the<Streams>().of(stream).get(), &budget, sizeof budget));
  return budget;
}

// Observers run Python, so they are called on a copy of the list, with no lock held.
template <class Observer>
class Observers {
 public:
  void attach(Observer observer) {
    std::lock_guard lock(mutex_);
    all_.push_back(std::move(observer));
  }

  std::vector<Observer> all() {
    std::lock_guard lock(mutex_);
    return all_;
  }

 private:
  std::mutex mutex_;
  std::vector<Observer> all_;
};

class Blocks {
 public:
  [[gnu::always_inline]] void* take(size_t bytes, CUDAStream stream) {
    void* block = nullptr;
    if (bytes == 0) return block;
    used_ |= Devices{1} << stream.device_index() % 64;
    ClearwayStream* const from = streams_.find(stream);
    if (!from || is_followed()) [[unlikely]]
      return take_slowly(bytes, stream, nullptr);
    const ClearwayStatus status = clearway_alloc(from, bytes, &block);
    if (status != CLEARWAY_STATUS_OK) [[unlikely]]
      fail(status, bytes, stream);
    return block;
  }

  // At `block`, unless that is null.
  [[gnu::noinline]] void* take_slowly(size_t bytes, CUDAStream stream, void* block) {
    if (slow_paths & kForked) check(clearway_alloc(nullptr, 0, nullptr));
    const std::shared_ptr<ClearwayStream> held =
        slow_paths & (kPools | kUncached) ? the<Pools>().route(stream) : streams_.of(stream);
    ClearwayStream* const from = held.get();
    std::optional<History::Call> call;
    if (slow_paths & kEvents) call.emplace(RecordContext::STATE);
    const ClearwayStatus status = block ? clearway_alloc_at(from, bytes, block) : clearway_alloc(from, bytes, &block);
    if (status != CLEARWAY_STATUS_OK) fail(status, bytes, stream);
    thrown = nullptr;
    if (c10::memoryProfilingEnabled()) report(block, Size(block), 1);
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace())
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    return block;
  }

  static void release(void* block) {
    if (is_followed()) [[unlikely]]
      return release_slowly(block);
    check(clearway_free(block));
  }

  // The device whose work this thread may be made to wait for: its current one, or else the only one that it has
  // allocated on. One that it has never used is current only by default, and is another thread's.
  static DeviceIndex own_device() {
    const DeviceIndex current = c10::cuda::current_device();
    if (used_ >> current % 64 & 1) return current;
    return static_cast<DeviceIndex>(std::has_single_bit(used_) ? std::countr_zero(used_) : -1);
  }

  Observers<OutOfMemoryObserver> on_out_of_memory, on_rejection;
  // Per device, the requests that the memory fraction alone refused, under throw_on_cudamalloc_oom.
  std::array<std::atomic<int64_t>, C10_COMPILE_TIME_MAX_GPUS> rejections{};

 private:
  struct Size {
    explicit Size(void* block) { check(clearway_block(block, &device, &bytes)); }
    uint32_t device = 0;
    uint64_t bytes = 0;
  };

  [[gnu::always_inline]] static bool is_followed() {
    return slow_paths.load(std::memory_order_relaxed) || c10::impl::GPUTrace::haveState || c10::memoryProfilingEnabled();
  }

  static void report(void* block, Size size, int64_t sign) {
    uint64_t allocated = 0, reserved = 0;
    check(clearway_totals(size.device, &allocated, &reserved));
    const c10::Device device(c10::kCUDA, static_cast<DeviceIndex>(size.device));
    c10::reportMemoryUsageToProfiler(block, sign * static_cast<int64_t>(size.bytes), allocated, reserved, device);
  }

  [[gnu::noinline]] static void release_slowly(void* block) {
    if (!block || slow_paths & kForked) return;
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace())
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    std::optional<Size> size;
    if (c10::memoryProfilingEnabled()) size.emplace(block);
    std::optional<History::Call> call;
    if (slow_paths & kEvents) call.emplace(RecordContext::ALL);
    check(clearway_free(block));
    if (size) report(block, *size, -1);
  }

  [[noreturn, gnu::cold, gnu::noinline]] void fail(ClearwayStatus status, size_t bytes, CUDAStream stream) {
    if (thrown) std::rethrow_exception(std::exchange(thrown, nullptr));
    try {
      raise(status, bytes);
    } catch (const c10::OutOfMemoryError&) {
      const DeviceIndex device = stream.device_index();
      const auto [limit, total] = limit_and_total(device);
      uint64_t allocated = 0, reserved = 0;
      check(clearway_totals(device, &allocated, &reserved));
      c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), allocated, reserved, stream.device());
#if CLEARWAY_TORCH_MINOR >= 12
      if (CUDAAllocatorConfig::throw_on_cudamalloc_oom() && limit < total &&
          bytes > limit - std::min(allocated, limit)) {
        rejections[device]++;
        for (const auto& observer : on_rejection.all()) observer(device, bytes, allocated, total);
      }
#endif
      for (const auto& observer : on_out_of_memory.all())
        observer(device, bytes, limit, budget(stream).driver_free_bytes);
      throw;
    }
  }

  using Devices = uint64_t;
  static inline thread_local Devices used_ = 0;
  Streams& streams_ = the<Streams>();
};

} // namespace clearway
