// A MemPool's custom allocator as a source of Clearway's.
//
// Such an allocator may run Python, and Clearway's reaper must never wait for the GIL: the thread that holds
// it may be waiting for the reaper. So what the reaper gives back is queued, and freed by the next of the
// program's own threads that misses the cache, trims it or drops a pool, and finds that device idle.
#pragma once

#include <deque>
#include <mutex>

#include "common.h"

namespace clearway {

class Sources {
 public:
  static ClearwaySource wrap(DeviceIndex device, std::shared_ptr<CUDAAllocator> allocator) {
    return {new Source{device, std::move(allocator)}, allocate, give_back, release};
  }

  // A free may wait for its device, so it skips the busy ones, except `urgent`. Returns whether it freed any.
  bool free_returned(DeviceIndex urgent) {
    bool any = false;
    for (size_t left = count(); left > 0; left--) {
      std::unique_lock lock(mutex_);
      if (returned_.empty()) break;
      Returned next = std::move(returned_.front());
      returned_.pop_front();
      lock.unlock();
      const auto& [source, segment] = next;
      if (!segment) continue;
      bool may_free = source.device == urgent;
      // A device that has failed is not idle.
      if (!may_free) clearway_is_idle(source.device, &may_free);
      if (!may_free) {
        lock.lock();
        returned_.push_back(std::move(next));
        lock.unlock();
        continue;
      }
      const c10::cuda::CUDAGuard guard(source.device);
      const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      source.allocator->raw_delete(segment);
      any = true;
    }
    return any;
  }

 private:
  struct Source {
    DeviceIndex device;
    std::shared_ptr<CUDAAllocator> allocator;
  };
  // With no segment, it only holds the last reference to the allocator.
  using Returned = std::pair<Source, void*>;

  size_t count() {
    std::lock_guard lock(mutex_);
    return returned_.size();
  }

  static void* allocate(void* context, uint64_t bytes) noexcept {
    const Source& source = *static_cast<Source*>(context);
    try {
      const c10::cuda::CUDAGuard guard(source.device);
      const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      return thrown ? nullptr : source.allocator->raw_alloc(bytes);
    } catch (...) {
      thrown = std::current_exception();
      return nullptr;
    }
  }

  static void give_back(void* context, void* segment, uint64_t) noexcept {
    Sources& sources = the<Sources>();
    std::lock_guard lock(sources.mutex_);
    sources.returned_.emplace_back(*static_cast<Source*>(context), segment);
  }

  static void release(void* context) noexcept {
    const std::unique_ptr<Source> source(static_cast<Source*>(context));
    Sources& sources = the<Sources>();
    std::lock_guard lock(sources.mutex_);
    sources.returned_.emplace_back(std::move(*source), nullptr);
  }

  std::mutex mutex_;
  std::deque<Returned> returned_;
};

} // namespace clearway
