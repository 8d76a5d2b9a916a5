// From PyTorch's streams to Clearway's.
#pragma once

#include <array>
#include <atomic>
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

// Streams are adopted once and never released: PyTorch keeps its own for good, and does not say when
// an external one is destroyed.
class Streams {
 public:
  [[gnu::always_inline]] ClearwayStream* of(CUDAStream stream) {
    const DeviceIndex device = stream.device_index();
    const c10::StreamId id = stream.id();
    for (size_t probe = 0; probe < kProbes; probe++) {
      const Entry* entry = table_[(slot(device, id) + probe) % kSlots].load(std::memory_order_acquire);
      if (!entry) break;
      if (entry->first.second == id && entry->first.first == device) [[likely]]
        return entry->second;
    }
    return adopt(stream);
  }

 private:
  using Key = std::pair<c10::DeviceIndex, c10::StreamId>;
  using Entry = std::pair<const Key, ClearwayStream*>;
  static constexpr size_t kSlots = 4096, kProbes = 8;

  static size_t slot(DeviceIndex device, c10::StreamId id) {
    return (static_cast<uint64_t>(id) * 131 + device) * 0x9E3779B97F4A7C15u >> 52;
  }

  [[gnu::noinline]] ClearwayStream* adopt(CUDAStream adopted) {
    const Key key{adopted.device_index(), adopted.id()};
    const cudaStream_t handle = adopted.stream();
    if (handle == cudaStreamPerThread) return of_this_thread(key.first);
    {
      std::lock_guard lock(mutex_);
      if (auto known = all_.find(key); known != all_.end()) return known->second;
    }
    start();
    // Adopting calls the driver, so the lock is not held. Of two references to one stream, one is kept.
    ClearwayStream* stream = nullptr;
    // PyTorch names an external stream by its handle, and its own by a number.
    const bool is_external = handle && key.second == reinterpret_cast<c10::StreamId>(handle);
    check((is_external ? clearway_stream_adopt_transient : clearway_stream_adopt)(key.first, handle, &stream));
    std::lock_guard lock(mutex_);
    auto [entry, is_new] = all_.emplace(key, stream);
    if (!is_new) clearway_stream_release(stream);
    for (size_t probe = 0; is_new && probe < kProbes; probe++) {
      const Entry* empty = nullptr;
      if (table_[(slot(key.first, key.second) + probe) % kSlots].compare_exchange_strong(empty, &*entry)) break;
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
