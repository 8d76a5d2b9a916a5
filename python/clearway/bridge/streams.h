// From PyTorch's streams to Clearway's.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "common.h"

namespace clearway {

// Streams are adopted once and never released: PyTorch keeps its own for good, and does not say when
// an external one is destroyed.
class Streams {
 public:
  ClearwayStream* of(c10::cuda::CUDAStream stream) {
    const Key key{stream.device_index(), stream.id()};
    for (size_t probe = 0; probe < kProbes; probe++) {
      const Entry* entry = table_[(slot(key) + probe) % kSlots].load(std::memory_order_acquire);
      if (!entry) break;
      if (entry->first == key) [[likely]] return entry->second;
    }
    return adopt(key, stream.stream());
  }

 private:
  using Key = std::pair<c10::DeviceIndex, c10::StreamId>;
  using Entry = std::pair<const Key, ClearwayStream*>;
  static constexpr size_t kSlots = 4096, kProbes = 8;

  static size_t slot(Key key) {
    return (static_cast<uint64_t>(key.second) * 131 + key.first) * 0x9E3779B97F4A7C15u >> 52;
  }

  [[gnu::noinline]] ClearwayStream* adopt(Key key, cudaStream_t handle) {
    if (handle == cudaStreamPerThread) return of_this_thread(key.first);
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
      if (table_[(slot(key) + probe) % kSlots].compare_exchange_strong(empty, &*entry)) break;
    }
    return entry->second;
  }

  // One handle names another stream in each thread.
  static ClearwayStream* of_this_thread(c10::DeviceIndex device) {
    thread_local std::map<c10::DeviceIndex, std::shared_ptr<ClearwayStream>> own;
    std::shared_ptr<ClearwayStream>& kept = own[device];
    if (!kept) {
      start();
      ClearwayStream* stream = nullptr;
      check(clearway_stream_adopt(device, cudaStreamPerThread, &stream));
      kept.reset(stream, clearway_stream_release);
    }
    return kept.get();
  }

  // Read without a lock. Entries are only added, and point into `all_`.
  std::array<std::atomic<const Entry*>, kSlots> table_{};
  std::mutex mutex_;
  std::map<Key, ClearwayStream*> all_;
};

} // namespace clearway
