// PyTorch's private pools: their reference counts, and which allocations go to which.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "hooks.h"
#include "sources.h"
#include "streams.h"

namespace clearway {

// Nothing is called, made or dropped under its lock, which therefore never waits for the driver or for Python.
class Pools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  void acquire(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> allocator) {
    start();
    std::shared_ptr<Pool> made;
    for (;;) {
      {
        std::lock_guard lock(mutex_);
        const auto pool = made ? pools_.try_emplace({device, id}, made).first : pools_.find({device, id});
        if (pool != pools_.end()) return void(pool->second->uses++);
      }
      made = make_pool(device, id, allocator);
    }
  }

  // For a pool whose allocator is known only at its first use.
  void set_source(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> allocator) {
    if (find(device, id)->has_source) return;
    std::shared_ptr<Pool> made = make_pool(device, id, allocator);
    std::lock_guard lock(mutex_);
    std::shared_ptr<Pool>& pool = pools_.at({device, id});
    made->uses = pool->uses;
    if (!pool->has_source) pool.swap(made);
  }

  void release(DeviceIndex device, MempoolId_t id) {
    const std::shared_ptr<Pool> pool = find(device, id);
    std::lock_guard lock(mutex_);
    if (--pool->uses == 0) pools_.erase({device, id});
  }

  int uses(DeviceIndex device, MempoolId_t id) {
    const std::shared_ptr<Pool> pool = find(device, id);
    std::lock_guard lock(mutex_);
    return pool->uses;
  }

  std::shared_ptr<ClearwayPool> handle(DeviceIndex device, MempoolId_t id) { return find(device, id)->handle; }

  void begin(DeviceIndex device, MempoolId_t id, Filter filter) {
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // PyTorch calls this just before a capture begins, when its filter accepts no stream yet. A filter that
    // accepts the current one is use_mem_pool's, under which memory can still be released.
    const bool is_announced = !filter(stream);
    Pause pause = join_capture(stream);
    if (!pause && is_announced) pause = announce_capture(device);
    acquire(device, id, nullptr);
    const std::shared_ptr<Pool> pool = find(device, id);
    if (is_announced) check(clearway_pool_dedicate_to_graphs(pool->handle.get()));
    const auto route = std::make_shared<Route>(device, id, pool, std::move(filter), std::move(pause));
    Pause between_routes;
    std::lock_guard lock(mutex_);
    between_routes = std::move(pool->pause);
    if (is_announced && !between_routes) pool->origin = stream;
    route->is_graphs = is_announced || between_routes;
    routes_.push_back(route);
    set_slow_path(kPools, true);
  }

  void end(DeviceIndex device, MempoolId_t id) {
    const std::shared_ptr<Route> ended = remove_route(device, id);
    // Around a conditional node, PyTorch ends one route and begins another while the capture goes on.
    if (!ended->is_graphs) return;
    std::unique_lock lock(mutex_);
    const CUDAStream origin = *ended->pool->origin;
    lock.unlock();
    Pause pause = join_capture(origin);
    std::lock_guard relock(mutex_);
    ended->pool->pause.swap(pause);
  }

  // On one device, or on any.
  bool is_capturing(std::optional<DeviceIndex> device = {}) {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(
        routes_, [&](const auto& route) { return route->pause && route->device == device.value_or(route->device); });
  }

  // The stream in the pool that is to serve it now, which may be the device's own.
  std::shared_ptr<ClearwayStream> route(CUDAStream stream) {
    const DeviceIndex device = stream.device_index();
    std::unique_lock lock(mutex_);
    const std::vector<std::shared_ptr<Route>> routes = routes_;
    lock.unlock();
    for (auto latest = routes.rbegin(); latest != routes.rend(); latest++) {
      Route& route = **latest;
      if (route.device != device || !route.filter(stream)) continue;
      cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
      if (stream.stream()) C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
      const bool is_captured = status != cudaStreamCaptureStatusNone;
      if (!route.is_graphs) follow_capture(route, stream, is_captured);
      return in_pool(*route.pool, stream, is_captured);
    }
    return slow_paths & kUncached ? in_pool(*uncached(device), stream, false) : the<Streams>().of(stream);
  }

 private:
  using Pause = std::shared_ptr<ClearwayCapture>;

  struct Pool {
    explicit Pool(std::shared_ptr<ClearwayPool> handle) : handle(std::move(handle)) {}
    const std::shared_ptr<ClearwayPool> handle;
    bool has_source = false;
    int uses = 0;
    std::map<std::pair<c10::StreamId, bool>, std::shared_ptr<ClearwayStream>> streams;
    std::optional<CUDAStream> origin; // of its latest capture
    Pause pause;                      // of that capture, while it is between two routes
  };

  struct Route {
    Route(DeviceIndex device, MempoolId_t id, std::shared_ptr<Pool> pool, Filter filter, Pause pause)
        : device(device), id(id), pool(std::move(pool)), filter(std::move(filter)), pause(std::move(pause)) {}
    const DeviceIndex device;
    const MempoolId_t id;
    const std::shared_ptr<Pool> pool;
    const Filter filter;
    const std::thread::id thread = std::this_thread::get_id();
    Pause pause;
    bool is_graphs = false; // whether PyTorch itself captures
  };

  static std::shared_ptr<Pool> make_pool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> allocator) {
    const auto pool = std::make_shared<Pool>(own(clearway_pool_release, [&](ClearwayPool** out) {
      const ClearwaySource source = allocator ? Sources::wrap(device, allocator) : ClearwaySource{};
      return clearway_pool_new(device, to_label(id), allocator ? &source : nullptr, out);
    }));
    pool->has_source = allocator != nullptr;
    // Whoever supplies a pool's segments may have unmapped the idle ones, and expects none back while the pool lives.
    if (allocator || is_malloc_hooked()) check(clearway_pool_freeze(pool->handle.get()));
    return pool;
  }

  // Null unless the stream is capturing.
  static Pause join_capture(CUDAStream stream) {
    ClearwayCapture* capture = nullptr;
    if (stream.stream()) check(clearway_capture_join(the<Streams>().of(stream).get(), &capture));
    return capture ? Pause(capture, clearway_capture_end) : nullptr;
  }

  // The program may begin and end a capture by other means while it uses a pool.
  void follow_capture(Route& route, CUDAStream stream, bool is_captured) {
    if (std::unique_lock lock(mutex_); is_captured == (route.pause != nullptr)) return;
    Pause pause = is_captured ? join_capture(stream) : nullptr;
    std::lock_guard lock(mutex_);
    route.pause.swap(pause);
  }

  static Pause announce_capture(DeviceIndex device) {
    start();
    return own(clearway_capture_end, [&](ClearwayCapture** out) { return clearway_capture_begin(device, out); });
  }

  std::shared_ptr<Route> remove_route(DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    const auto is_it = [&](const auto& route) { return route->device == device && route->id == id; };
    // Threads may use one pool at once, and each ends its own use.
    const auto is_ours = [&](const auto& route) { return is_it(route) && route->thread == std::this_thread::get_id(); };
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), is_ours);
    if (route == routes_.rend()) route = std::find_if(routes_.rbegin(), routes_.rend(), is_it);
    TORCH_CHECK(route != routes_.rend(), "endAllocatePool: not currently recording to mempool_id");
    std::shared_ptr<Route> ended = std::move(*route);
    routes_.erase(std::next(route).base());
    set_slow_path(kPools, !routes_.empty());
    return ended;
  }

  std::shared_ptr<Pool> find(DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    const auto pool = pools_.find({device, id});
    TORCH_CHECK(
        pool != pools_.end(), "Could not find pool of id (", id.first, ", ", id.second, ") on device ", int{device});
    return pool->second;
  }

  // The entry of `key`. If there is none, `make` makes one with the lock released.
  template <class Map, class Make>
  Map::mapped_type remembered(Map& map, const Map::key_type& key, Make make) {
    {
      std::lock_guard lock(mutex_);
      if (const auto known = map.find(key); known != map.end()) return known->second;
    }
    const auto made = make();
    std::lock_guard lock(mutex_);
    return map.try_emplace(key, made).first->second;
  }

  std::shared_ptr<Pool> uncached(DeviceIndex device) {
    start();
    return remembered(uncached_, device, [&] {
      return std::make_shared<Pool>(
          own(clearway_pool_release, [&](ClearwayPool** out) { return clearway_pool_new_uncached(device, out); }));
    });
  }

  std::shared_ptr<ClearwayStream> in_pool(Pool& pool, CUDAStream stream, bool is_captured) {
    const auto make = [&] {
      const std::shared_ptr<ClearwayStream> base = the<Streams>().of(stream);
      if (is_captured) check(clearway_pool_dedicate_to_graphs(pool.handle.get()));
      return own(clearway_stream_release, [&](ClearwayStream** out) {
        return clearway_stream_in_pool(base.get(), pool.handle.get(), is_captured, out);
      });
    };
    // The per-thread stream is another one in each thread.
    if (stream.stream() == cudaStreamPerThread) return make();
    return remembered(pool.streams, {stream.id(), is_captured}, make);
  }

  std::mutex mutex_;
  std::map<std::pair<DeviceIndex, MempoolId_t>, std::shared_ptr<Pool>> pools_;
  std::map<DeviceIndex, std::shared_ptr<Pool>> uncached_;
  std::vector<std::shared_ptr<Route>> routes_;
};

} // namespace clearway
