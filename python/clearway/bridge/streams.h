// From PyTorch's streams to Clearway's.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "common.h"

namespace clearway {

// The same as getCurrentCUDAStream(), whose own way to the device costs a tenth of an allocation.
[[gnu::always_inline]] inline CUDAStream current_stream() {
  DeviceIndex device = 0;
  if (const cudaError_t status = c10::cuda::GetDevice(&device); status != cudaSuccess) [[unlikely]]
    C10_CUDA_CHECK(status);
  return c10::cuda::getCurrentCUDAStream(device);
}

// PyTorch keeps its own streams for good, and so does this.
class Streams {
 public:
  // Null unless it is one of those, and has been adopted.
  [[gnu::always_inline]] ClearwayStream* find(CUDAStream stream) {
    const DeviceIndex device = stream.device_index();
    const c10::StreamId id = stream.id();
    for (size_t probe = 0; probe < kProbes; probe++) {
      const Entry* entry = table_[(slot(device, id) + probe) % kSlots].load(std::memory_order_acquire);
      if (!entry) break;
      if (entry->first.second == id && entry->first.first == device) [[likely]]
        return entry->second;
    }
    return nullptr;
  }

  std::shared_ptr<ClearwayStream> of(CUDAStream stream) {
    ClearwayStream* known = find(stream);
    if (!known) {
      const Key key{stream.device_index(), stream.id()};
      const cudaStream_t handle = stream.stream();
      if (handle == cudaStreamPerThread) return of_this_thread(key.first);
      // PyTorch names an external stream by its handle, and its own by a number.
      if (handle && key.second == reinterpret_cast<c10::StreamId>(handle)) return external(key, handle);
      known = adopt(key, handle);
    }
    return {std::shared_ptr<void>(), known};
  }

 private:
  using Key = std::pair<c10::DeviceIndex, c10::StreamId>;
  using Entry = std::pair<const Key, ClearwayStream*>;
  static constexpr size_t kSlots = 4096, kProbes = 8, kMostExternal = 256;

  static size_t slot(DeviceIndex device, c10::StreamId id) {
    return (static_cast<uint64_t>(id) * 131 + device) * 0x9E3779B97F4A7C15u >> 52;
  }

  ClearwayStream* adopt(Key key, cudaStream_t handle) {
    {
      std::lock_guard lock(mutex_);
      if (auto known = all_.find(key); known != all_.end()) return known->second;
    }
    start();
    // Adopting calls the driver, so the lock is not held. Of two references to one stream, one is kept.
    ClearwayStream* stream = nullptr;
    check(clearway_stream_adopt(key.first, handle, &stream));
    std::lock_guard lock(mutex_);
    auto [entry, is_new] = all_.emplace(key, stream);
    if (!is_new) clearway_stream_release(stream);
    for (size_t probe = 0; is_new && probe < kProbes; probe++) {
      const Entry* empty = nullptr;
      if (table_[(slot(key.first, key.second) + probe) % kSlots].compare_exchange_strong(empty, &*entry)) break;
    }
    return entry->second;
  }

  std::shared_ptr<ClearwayStream> external(Key key, cudaStream_t handle) {
    {
      std::lock_guard lock(mutex_);
      if (const auto known = external_.find(key); known != external_.end()) return known->second;
    }
    start();
    // Two for each new one, so that their number falls again.
    for (int looks = 0; looks < 2; looks++) look_at_oldest_external();
    const auto made = own(clearway_stream_release, [&](ClearwayStream** out) {
      return clearway_stream_adopt_transient(key.first, handle, out);
    });
    std::lock_guard lock(mutex_);
    const auto [entry, is_new] = external_.try_emplace(key, made);
    if (is_new) turns_.push_back(key);
    return entry->second;
  }

  // PyTorch does not say when one is destroyed. So of many, those that hold no memory are let go, and new streams
  // take over their heaps.
  void look_at_oldest_external() {
    std::unique_lock lock(mutex_);
    if (turns_.size() < kMostExternal) return;
    const Key key = turns_.front();
    turns_.pop_front();
    const std::shared_ptr<ClearwayStream> stream = external_.at(key);
    lock.unlock();
    bool holds_nothing = false;
    clearway_stream_holds_nothing(stream.get(), &holds_nothing);
    lock.lock();
    holds_nothing ? void(external_.erase(key)) : turns_.push_back(key);
    lock.unlock();
  }

  // One handle names another stream in each thread.
  static std::shared_ptr<ClearwayStream> of_this_thread(DeviceIndex device) {
    thread_local std::map<DeviceIndex, std::shared_ptr<ClearwayStream>> all;
    std::shared_ptr<ClearwayStream>& kept = all[device];
    if (!kept) {
      start();
      kept = own(clearway_stream_release, [&](ClearwayStream** out) {
        return clearway_stream_adopt(device, cudaStreamPerThread, out);
      });
    }
    return kept;
  }

  // Read without a lock. Entries are only added, and point into `all_`.
  std::array<std::atomic<const Entry*>, kSlots> table_{};
  std::mutex mutex_;
  std::map<Key, ClearwayStream*> all_;
  std::map<Key, std::shared_ptr<ClearwayStream>> external_;
  std::deque<Key> turns_;
};

} // namespace clearway
