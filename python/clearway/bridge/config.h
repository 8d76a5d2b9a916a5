// PYTORCH_ALLOC_CONF and its older names, as PyTorch has parsed them.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <mutex>
#include <optional>
#include <string>

#include "common.h"

namespace clearway {

#if CLEARWAY_TORCH_MINOR >= 10
using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
#else
using Config = CUDAAllocatorConfig;
#endif

// Calls `visit` with each key and its value. A value may be a list in brackets.
template <class Visit>
void for_each_setting(std::string settings, Visit visit) {
  std::erase_if(settings, [](unsigned char letter) { return std::isspace(letter); });
  for (size_t at = 0, colon = 0; (colon = settings.find(':', at)) != std::string::npos;) {
    const size_t last = settings[colon + 1] == '[' ? settings.find(']', colon) : colon;
    const size_t end = std::min(settings.find(',', last), settings.size());
    visit(settings.substr(at, colon - at), settings.substr(colon + 1, end - colon - 1));
    at = end + 1;
  }
}

// What the allocator is called on this thread. PyTorch asserts, as it parses the key `backend`, that the allocator
// in use has that name, so for that moment it has.
inline thread_local std::optional<std::string> borrowed_name;

template <class Parse>
void under_the_name_in(const std::string& settings, Parse parse) {
  const auto give_back = c10::make_scope_exit([] { borrowed_name.reset(); });
  for_each_setting(settings, [](const std::string& key, const std::string& value) {
    if (key == "backend") borrowed_name = value;
  });
  parse();
}

// PyTorch parses the variable at the first use of its settings, and raises its own error for a bad value.
// Returns its text.
inline std::string let_pytorch_parse_the_variable() {
  std::optional<std::string> settings = c10::utils::get_env("PYTORCH_CUDA_ALLOC_CONF");
#ifdef USE_ROCM
  if (!settings) settings = c10::utils::get_env("PYTORCH_HIP_ALLOC_CONF");
#endif
#if CLEARWAY_TORCH_MINOR >= 10
  if (!settings) settings = c10::utils::get_env("PYTORCH_ALLOC_CONF");
#endif
  under_the_name_in(settings.value_or(""), [] { CUDAAllocatorConfig::instance(); });
  return settings.value_or("");
}

// With this hook NCCL registers every segment, and it mishandles mapped ranges.
inline bool does_nccl_register_segments() {
  const auto is_on = [](const char* hook) { return c10::utils::get_env(hook).value_or("").find_first_of("1yYtT") == 0; };
  return is_on("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") || is_on("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
}

// PyTorch's setting of that name, which Clearway hears of at its start and at each change.
class ExpandableSegments {
 public:
  // Reads settings that follow the `variable`. One that leaves the key out leaves its value as it is.
  void read(const std::string& variable, const std::string& settings) {
    std::lock_guard lock(mutex_);
    const auto visit = [&](const std::string& key, const std::string& value) {
      if (key != "expandable_segments") return;
      is_on_ = value == "True";
      if (is_heard_) check(clearway_set_expandable_segments(*is_on_));
    };
    if (!std::exchange(has_read_variable_, true)) for_each_setting(variable, visit);
    for_each_setting(settings, visit);
  }

  bool is_heard() const { return is_heard_; }

  void default_to_off() {
    std::lock_guard lock(mutex_);
    is_on_ = is_on_.value_or(false);
  }

  // At the start, a memory mode that the user has named counts for more.
  void pass_on() {
    std::lock_guard lock(mutex_);
    is_heard_ = true;
    if (is_on_ && (*is_on_ || !c10::utils::get_env("CLEARWAY_MEMORY_MODE")))
      check(clearway_set_expandable_segments(*is_on_));
  }

  // Whether the next tensor would be in mapped pages. Until a device is in use, that is what the settings imply.
  bool is_in_force() {
    const std::string mode = c10::utils::get_env("CLEARWAY_MEMORY_MODE").value_or("auto");
    const bool may_map = kBackend == std::string_view("cuda") && !does_nccl_register_segments();
    std::lock_guard lock(mutex_);
    bool is_on = mode == "mapped" || (mode != "segment" && may_map && is_on_.value_or(true));
    if (is_heard_ && !(slow_paths & kForked)) check(clearway_expandable_segments(&is_on));
    return is_on;
  }

 private:
  std::mutex mutex_;
  std::optional<bool> is_on_;
  bool has_read_variable_ = false;
  std::atomic<bool> is_heard_ = false;
};

// Has PyTorch `parse` settings that a program changes with `_set_allocator_settings`, and follows them.
template <class Parse>
void change_settings(const std::string& settings, Parse parse) {
  const std::string variable = let_pytorch_parse_the_variable();
  under_the_name_in(settings, [&] { parse(settings); });
  if (!(slow_paths & kForked)) the<ExpandableSegments>().read(variable, settings);
}

// Before 2.11 the parser has no hook that can be wrapped, and the package passes each change on.
inline void wrap_pytorchs_parser() {
#if CLEARWAY_TORCH_MINOR >= 11
  if (auto& hook = Config::getConfigParserHook())
    hook = [parse = hook](const std::string& settings) { change_settings(settings, parse); };
#endif
}

// The program's latest settings.
inline std::string read_settings() {
  const std::string variable = let_pytorch_parse_the_variable(), settings = Config::last_allocator_settings();
  if (!the<ExpandableSegments>().is_heard()) the<ExpandableSegments>().read(variable, settings);
  return settings;
}

// The same, changed where they would mislead about mapped memory. Programs read them before they export a tensor.
inline std::string settings_in_force() {
  const std::string settings = read_settings();
  const bool is_mapped = the<ExpandableSegments>().is_in_force();
  std::string others;
  bool says_mapped = false;
  for_each_setting(settings, [&](const std::string& key, const std::string& value) {
    if (key == "expandable_segments") says_mapped = value == "True";
    else others += key + ":" + value + ",";
  });
  return says_mapped == is_mapped ? settings : others + "expandable_segments:" + (is_mapped ? "True" : "False");
}

inline bool has_pinned_settings() {
  return (let_pytorch_parse_the_variable() + Config::last_allocator_settings()).find("pinned_") != std::string::npos;
}

// Reads the program's settings, and warns of the keys that mean nothing here. Returns the memory mode that they leave
// no choice about, or null.
inline const char* read_config() {
  const std::string settings = read_settings();
  std::string ignored;
  for_each_setting(settings, [&](const std::string& key, const std::string& value) {
    // PyTorch's own allocator then serves pinned memory, and Clearway never calls the driver under a lock.
    const bool holds = key.starts_with("pinned_") || key.starts_with("release_lock_on_") ||
                       key.starts_with("throw_on_") || key == "per_process_memory_fraction" ||
                       key == "expandable_segments" || (key == "backend" && value == "native");
    if (!holds) ignored += (ignored.empty() ? "" : ", ") + key;
  });
  if (!ignored.empty())
    TORCH_WARN("Clearway has no use for these keys of PYTORCH_ALLOC_CONF, and ignores them: ", ignored);
  return does_nccl_register_segments() ? "segment" : nullptr;
}

inline AllocatorConfigInfo describe_config() {
  AllocatorConfigInfo config{};
  config.last_allocator_settings = settings_in_force();
  config.garbage_collection_threshold = Config::garbage_collection_threshold();
  config.max_split_size = Config::max_split_size();
  config.expandable_segments = the<ExpandableSegments>().is_in_force();
  config.roundup_power2_divisions = Config::roundup_power2_divisions();
  config.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
  config.release_lock_on_malloc = CUDAAllocatorConfig::release_lock_on_cudamalloc();
  config.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
#if CLEARWAY_TORCH_MINOR >= 9
  config.graph_capture_record_stream_reuse = CUDAAllocatorConfig::graph_capture_record_stream_reuse();
#endif
#if CLEARWAY_TORCH_MINOR >= 13
  config.max_round_threshold = Config::pinned_max_round_threshold();
  config.max_cached_size = Config::pinned_max_cached_size();
#endif
  return config;
}

} // namespace clearway
