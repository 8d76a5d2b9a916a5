// PyTorch's memory history and snapshots: Clearway's events, with the stacks and notes that only PyTorch has.
//
// Gathering a stack runs Python, so it is done before each call into Clearway. The event then arrives on the
// same thread, under the device's lock, and picks the stack up.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "config.h"
#include "trackers.h"

namespace clearway {

class History {
 public:
  using Context = std::shared_ptr<c10::GatheredContext>;
  using AnnotationEntry = decltype(SnapshotInfo::external_annotations)::value_type;

  // What one thread has said about its allocations.
  struct Notes {
    std::vector<std::string> compile_contexts;
    std::string metadata;
  };

  // Around one call into Clearway. `level` is the least at which that call gets a stack.
  class Call {
   public:
    explicit Call(RecordContext level) {
      History& history = the<History>();
      const CreateContextFn gather = history.gather_;
      if (gather && history.level_ >= level) context_ = gather();
      notes_ = notes();
      outer_ = std::exchange(current_, this);
    }

    ~Call() {
      current_ = outer_;
      the<Trackers>().flush();
    }

   private:
    friend History;
    Context context_;
    const Notes* notes_;
    // Dropped with the call, so under no lock.
    std::vector<Context> dropped_;
    Call* outer_;
  };

  // Around `empty_cache`, whose releases are made by other threads and should still have its stack. So should those
  // that it leaves to the background, until their device allocates again.
  class Flush {
   public:
    Flush() {
      std::lock_guard lock(history_.mutex_);
      history_.flushes_++;
      for (Context& context : history_.flushed_) drop(std::exchange(context, call_.context_));
    }

    ~Flush() {
      std::lock_guard lock(history_.mutex_);
      history_.flushes_--;
    }

   private:
    History& history_ = the<History>();
    Call call_{RecordContext::ALL};
  };

  // Null while the thread ends.
  static Notes* notes() {
    thread_local bool is_gone = false;
    struct Owner {
      Notes notes;
      ~Owner() { is_gone = true; }
    };
    if (is_gone) return nullptr;
    thread_local Owner owner;
    return &owner.notes;
  }

  bool is_on() const { return is_on_; }

  void configure(
      bool on, CreateContextFn gather, size_t most, RecordContext level, bool clear,
      const std::vector<std::string>& skipped) {
    TORCH_CHECK(level == RecordContext::NEVER || gather, "recording stacks needs a function that gathers them");
    unsigned skips = 0;
#if CLEARWAY_TORCH_MINOR >= 11
    for (const std::string& action : skipped) skips |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
#endif
    start();
    Records dropped;
    {
      std::lock_guard lock(mutex_);
      is_on_ = on, most_ = std::max<size_t>(most, 1), skips_ = skips;
      gather_ = on ? gather : nullptr, level_ = on ? level : RecordContext::NEVER;
      if (!on || clear) dropped.traces.swap(records_.traces), annotations_.clear();
      if (!on) dropped.blocks.swap(records_.blocks), dropped.segments.swap(records_.segments);
    }
    follow();
  }

  // Has Clearway report its events for as long as anyone wants them.
  void follow() {
    std::lock_guard lock(follow_mutex_);
    const bool on = is_on_ || the<Trackers>().any();
    set_slow_path(kEvents, on);
    check(clearway_report_events(on));
  }

  void annotate(const std::vector<std::pair<std::string, std::string>>& pairs) {
    if (!is_on_) return;
    AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
    for (const auto& [name, value] : pairs) entry.recordUserMetadata(name, value);
    std::lock_guard lock(mutex_);
    annotations_.push_back(std::move(entry));
    while (annotations_.size() > most_) annotations_.pop_front();
  }

#if CLEARWAY_TORCH_MINOR >= 14
  void annotate(const void* block, const std::string& metadata) {
    start();
    uint32_t device = 0;
    uint64_t bytes = 0;
    check(clearway_block(block, &device, &bytes));
    const Call call(RecordContext::ALLOC);
    std::lock_guard lock(mutex_);
    const auto known = records_.blocks.find(reinterpret_cast<uint64_t>(block));
    const ClearwayEvent unknown{CLEARWAY_ACTION_ALLOC, device, reinterpret_cast<uint64_t>(block), bytes, 0, {}};
    TraceEntry entry = entry_of(known == records_.blocks.end() ? unknown : known->second.event, call.context_);
    entry.action_ = TraceEntry::ANNOTATE, entry.user_metadata_ = metadata;
    keep(std::move(entry));
  }
#endif

  Context context_of(const void* block) {
    std::lock_guard lock(mutex_);
    const auto known = records_.blocks.find(reinterpret_cast<uint64_t>(block));
    return known == records_.blocks.end() ? nullptr : known->second.context;
  }

  static void on_event(void*, const ClearwayEvent* event) noexcept { the<History>().note(*event); }

  static void on_range(void*, const ClearwayEvent* event) noexcept {
    if (the<Trackers>().any()) the<Trackers>().announce(entry_of(*event, nullptr));
  }

  SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) {
    start();
    SnapshotInfo info{};
    const auto to_nanoseconds = clock_.makeConverter();
    const auto in_microseconds = [&](auto& entry) { entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000; };
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); device++) {
      Taken taken{.with_traces = with_traces};
      size_t active_bytes = 0;
      auto visit = [&](const ClearwaySegment* segment, const ClearwayBlock* block) {
        if (pool != MempoolId_t{0, 0} && pool != to_pool(segment->pool)) return;
        if (block->address == segment->address) info.segments.push_back(describe(device, *segment, taken));
        add(info.segments.back(), *block, taken);
        active_bytes += block->is_active ? block->bytes : 0;
      };
      taking_ = &taken;
      const ClearwayStatus status = clearway_snapshot(device, call<decltype(visit)>, &visit);
      taking_ = nullptr;
      check(status);
      std::ranges::for_each(taken.trace, in_microseconds);
      if (with_traces) info.device_traces.push_back(std::move(taken.trace));
      const Call call(RecordContext::ALL);
      std::lock_guard lock(mutex_);
      keep(entry_of(
          {CLEARWAY_ACTION_SNAPSHOT, static_cast<uint32_t>(device), 0, active_bytes, 0, to_label(pool)}, nullptr));
    }
    info.config_metadata = describe_config();
    std::lock_guard lock(mutex_);
    if (with_traces) info.external_annotations.assign(annotations_.begin(), annotations_.end());
    std::ranges::for_each(info.external_annotations, in_microseconds);
    return info;
  }

 private:
  struct Origin {
    ClearwayEvent event;
    Context context;
  };
  using Origins = std::unordered_map<uint64_t, Origin>;

  struct Records {
    std::map<DeviceIndex, std::deque<TraceEntry>> traces;
    // By address.
    Origins blocks, segments;
  };

  // The records at the instant of one device's snapshot.
  struct Taken {
    bool with_traces;
    std::vector<TraceEntry> trace{};
    Origins blocks{}, segments{};
  };

  static Context find(const Origins& origins, uint64_t address) {
    const auto origin = origins.find(address);
    return origin == origins.end() ? nullptr : origin->second.context;
  }

  static SegmentInfo describe(DeviceIndex device, const ClearwaySegment& from, const Taken& taken) {
    SegmentInfo to;
    to.device = device, to.address = from.address, to.total_size = from.bytes;
    to.stream = reinterpret_cast<cudaStream_t>(from.stream), to.owner_private_pool_id = to_pool(from.pool);
    to.is_large = from.is_large, to.is_expandable = from.is_mapped;
#if CLEARWAY_TORCH_MINOR >= 11
    to.registration_counter = static_cast<int32_t>(from.serial % INT32_MAX);
#endif
    to.context_when_allocated = find(taken.segments, from.address);
    return to;
  }

  static void add(SegmentInfo& segment, const ClearwayBlock& from, const Taken& taken) {
    BlockInfo& to = segment.blocks.emplace_back();
    to.size = from.bytes, to.requested_size = from.requested_bytes;
    to.allocated = from.is_allocated, to.active = from.is_active;
    to.context_when_allocated = find(taken.blocks, from.address);
    segment.allocated_size += from.is_allocated ? from.bytes : 0;
    segment.active_size += from.is_active ? from.bytes : 0;
    segment.requested_size += from.requested_bytes;
  }

  static TraceEntry entry_of(const ClearwayEvent& event, Context context) {
    static constexpr TraceEntry::Action kActions[] = {
        TraceEntry::ALLOC,         TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED,
        TraceEntry::SEGMENT_ALLOC, TraceEntry::SEGMENT_FREE,   TraceEntry::SEGMENT_MAP,
        TraceEntry::SEGMENT_UNMAP, TraceEntry::SNAPSHOT,       TraceEntry::OOM};
    const auto device = static_cast<DeviceIndex>(event.device);
    const auto stream = reinterpret_cast<cudaStream_t>(event.stream);
    const c10::approx_time_t now = c10::getApproximateTime();
    [[maybe_unused]] const Notes* notes = current_ ? current_->notes_ : nullptr;
#if CLEARWAY_TORCH_MINOR >= 8
    TraceEntry entry(kActions[event.action], device, event.address, event.bytes, stream, to_pool(event.pool), now);
    entry.compile_context_ = notes && !notes->compile_contexts.empty() ? notes->compile_contexts.back() : "N/A";
#else
    TraceEntry entry(kActions[event.action], device, event.address, event.bytes, stream, now);
#endif
#if CLEARWAY_TORCH_MINOR >= 10
    if (notes) entry.user_metadata_ = notes->metadata;
#endif
    entry.context_ = std::move(context);
    return entry;
  }

  // Has this thread's call drop a stack later. Any other thread drops it here, as PyTorch's allocator does.
  static void drop(Context context) {
    if (context && current_) current_->dropped_.push_back(std::move(context));
  }

  void keep(TraceEntry entry) {
    if (!is_on_ || skips_ >> entry.action_ & 1) return;
    std::deque<TraceEntry>& trace = records_.traces[entry.device_];
    trace.push_back(std::move(entry));
    for (; trace.size() > most_; trace.pop_front()) drop(std::move(trace.front().context_));
  }

  void note(const ClearwayEvent& event) {
    std::lock_guard lock(mutex_);
    if (event.action == CLEARWAY_ACTION_SNAPSHOT) {
      if (!taking_) return;
      const std::deque<TraceEntry>& trace = records_.traces[static_cast<DeviceIndex>(event.device)];
      if (taking_->with_traces) taking_->trace.assign(trace.begin(), trace.end());
      taking_->blocks = records_.blocks, taking_->segments = records_.segments;
      return;
    }
    Context context = current_ ? current_->context_ : nullptr;
    const bool is_range =
        event.action >= CLEARWAY_ACTION_SEGMENT_ALLOC && event.action <= CLEARWAY_ACTION_SEGMENT_UNMAP;
    Origins& origins = is_range ? records_.segments : records_.blocks;
    Context& flush = flushed_[event.device];
    if (!current_ && is_range) context = flush;
    if (event.action == CLEARWAY_ACTION_ALLOC && flushes_ == 0) drop(std::move(flush));
    switch (event.action) {
      case CLEARWAY_ACTION_ALLOC:
      case CLEARWAY_ACTION_SEGMENT_ALLOC:
      case CLEARWAY_ACTION_SEGMENT_MAP:
        // At the lowest level only live blocks have stacks.
        if (is_range && level_ < RecordContext::ALLOC) context = nullptr;
        if (is_on_) origins.insert_or_assign(event.address, Origin{event, context});
        break;
      case CLEARWAY_ACTION_OUT_OF_MEMORY:
        break;
      default:
        if (!context) context = find(origins, event.address);
        if (event.action == CLEARWAY_ACTION_FREE_REQUESTED) break;
        if (auto origin = origins.extract(event.address)) drop(std::move(origin.mapped().context));
    }
    TraceEntry entry = entry_of(event, level_ >= RecordContext::ALLOC ? std::move(context) : nullptr);
    // Trackers hear of ranges from `on_range`, where they may call the driver.
    if (!is_range && the<Trackers>().any()) the<Trackers>().queue(entry);
    keep(std::move(entry));
  }

  static inline thread_local Call* current_ = nullptr;
  static inline thread_local Taken* taking_ = nullptr;

  c10::ApproximateClockToUnixTimeConverter clock_;
  std::atomic<bool> is_on_ = false;
  std::atomic<CreateContextFn> gather_ = nullptr;
  std::atomic<RecordContext> level_ = RecordContext::NEVER;
  // Taken before a device's lock.
  std::mutex follow_mutex_;
  // Taken under a device's lock.
  std::mutex mutex_;
  size_t most_ = 1;
  unsigned skips_ = 0;
  Records records_;
  // The flushes in progress, and by device the stack of the latest.
  int flushes_ = 0;
  std::array<Context, C10_COMPILE_TIME_MAX_GPUS> flushed_;
  std::deque<AnnotationEntry> annotations_;
};

} // namespace clearway
