//! The suite that every backend must pass: what the `clearway-driver` traits promise, as cases over
//! `&dyn Backend`.
//!
//! A case panics if its promise is broken. It gets a backend of its own, and asks nothing that is
//! undefined on real hardware. A driver may run host functions on a single thread, so no case needs
//! one to run while another is blocked.

pub mod cases;
mod rig;

use clearway_driver::Backend;
pub use rig::{Event, Graph, Rig, Span, Stream};

/// What a case needs beyond one device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A second device.
    TwoDevices,
    /// Two devices that can use each other's memory.
    PeerAccess,
    /// Pages and mappings.
    Mapping,
    /// Events over a whole device.
    DeviceEvents,
    /// CUDA's rules for what invalidates a capture and how launches are ordered, some of which HIP does not keep.
    CudaGraphRules,
    /// Host functions in a capture, which ROCm 7.0 can refuse.
    CapturedHostFunctions,
    /// No other process on the device. That is for whoever runs the case to see to.
    IdleDevice,
}

impl Need {
    /// Whether a backend has it. Asking may open device 0.
    pub fn is_met_by(self, backend: &dyn Backend) -> bool {
        let first = || backend.open(0).expect("opening device 0");
        match self {
            Self::TwoDevices => backend.device_count() >= 2,
            Self::PeerAccess => backend.device_count() >= 2 && first().can_access_peer(1) == Ok(true),
            Self::Mapping => first().info().page_granularity.is_some(),
            Self::DeviceEvents => first().info().has_device_events,
            Self::CudaGraphRules => backend.name() != "hip",
            Self::CapturedHostFunctions => {
                backend.name() != "hip"
                    || !backend.library().is_some_and(|hip| hip.version.starts_with("7.0."))
            }
            Self::IdleDevice => true,
        }
    }
}

/// One promise.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    /// The promise, as an identifier.
    pub name: &'static str,
    /// What the backend must have for the case to apply.
    pub needs: &'static [Need],
    /// Checks the promise.
    pub run: fn(&dyn Backend),
}

/// Calls a macro with every case, as `module::name [needs];`. Those in the group `independent` hold
/// only where a blocked stream does not hold up the others, so not where streams share a queue.
/// Those in `not_on_hip` have a need that HIP never meets.
#[macro_export]
macro_rules! with_cases {
    ($callback:ident) => {
        $callback! {
            always {
                devices::opening_twice_gives_the_same_device [];
                devices::an_ordinal_out_of_range_is_an_error [];
                devices::the_description_agrees_with_the_memory_report [IdleDevice];
                devices::synchronize_waits_for_every_stream [];
                devices::any_thread_may_call [];
                devices::a_busy_device_does_not_hold_up_another [TwoDevices];
                streams::work_on_a_stream_runs_in_order [];
                streams::a_stream_is_busy_until_its_work_ends [];
                streams::the_default_stream_waits_for_blocking_streams [];
                streams::blocking_streams_wait_for_the_default_stream [];
                streams::the_legacy_handle_names_the_default_stream [];
                streams::the_per_thread_stream_orders_with_the_default_stream [];
                streams::priorities_are_kept_and_clamped [];
                streams::a_stream_adopted_from_its_raw_handle_is_the_same_stream [];
                streams::a_stream_of_another_device_cannot_be_adopted [TwoDevices];
                streams::a_destroyed_stream_still_runs_its_work [];
                events::an_unrecorded_event_has_ended [];
                events::polling_alone_sees_an_event_end [];
                events::a_wait_with_a_deadline_gives_up [];
                events::a_stream_wait_orders_two_streams [];
                events::a_stream_wait_outlives_its_event [];
                events::an_event_outlives_its_stream [];
                events::a_stream_wait_crosses_devices [TwoDevices];
                events::elapsed_time_is_known_once_both_events_end [];
                events::elapsed_time_needs_recorded_timing_events [];
                copies::bytes_survive_a_round_trip_through_pageable_memory [];
                copies::a_pinned_copy_runs_in_stream_order_without_blocking [];
                copies::a_copy_within_the_device_touches_only_its_range [];
                copies::a_fill_touches_only_its_range [];
                copies::an_empty_copy_or_fill_does_nothing [];
                copies::a_peer_copy_needs_no_peer_access [TwoDevices];
                copies::peer_access_may_be_enabled_twice [PeerAccess];
                host_functions::a_host_function_sees_earlier_work_and_precedes_later_work [];
                host_functions::calls_inside_a_host_function_are_refused [];
                host_functions::captures_are_dropped_before_the_stream_moves_on [];
                memory::allocations_are_aligned_and_disjoint [];
                memory::the_memory_report_follows_allocations [IdleDevice];
                memory::pinned_memory_is_page_aligned [];
                memory::a_page_mapped_twice_shows_the_same_bytes [Mapping];
                memory::adjacent_mappings_form_one_range [Mapping];
                memory::a_page_keeps_its_bytes_when_it_moves [Mapping];
                memory::a_released_page_lives_until_it_is_unmapped [Mapping IdleDevice];
                memory::a_peer_can_use_a_mapping_it_was_granted [Mapping PeerAccess];
                graphs::captured_work_runs_in_order_on_each_launch_and_not_before [CapturedHostFunctions];
                graphs::a_captured_peer_copy_runs_on_each_launch_and_not_before [TwoDevices];
                graphs::a_capture_has_an_id_of_its_own_until_it_ends [];
                graphs::another_thread_may_end_a_capture [];
                graphs::a_launch_follows_earlier_work_without_blocking [];
                graphs::waiting_for_a_captured_event_pulls_a_stream_into_the_capture [];
                graphs::a_fork_that_is_never_joined_fails_the_capture_and_drops_its_functions [CapturedHostFunctions];
                graphs::a_graph_keeps_its_host_functions_until_it_is_destroyed [CapturedHostFunctions];
                graphs::a_repeating_function_outside_a_capture_runs_once [];
                graphs::a_one_shot_function_is_refused_and_leaves_the_capture_valid [];
                graphs::a_panic_in_a_graph_fails_the_device [CapturedHostFunctions];
                capture_rules::built_in_streams_cannot_be_captured [];
                capture_rules::a_capture_begins_once_and_ends_once_before_its_stream_goes [];
                capture_rules::taking_memory_or_running_out_of_it_leaves_a_capture_valid [Mapping IdleDevice];
                capture_rules::other_streams_and_their_events_work_during_a_capture [];
                capture_rules::synchronizing_from_any_thread_invalidates_a_capture [];
                capture_rules::asking_after_captured_work_invalidates_its_capture [];
                ipc::each_plain_allocation_exports_a_handle_of_its_own [];
                ipc::a_mapped_range_cannot_be_exported [Mapping];
                ipc::a_handle_that_nobody_exported_is_an_error [];
                ipc::a_page_can_be_exported_many_times_and_keeps_its_bytes [Mapping];
                ipc::a_descriptor_that_nobody_exported_is_an_error [Mapping];
                errors::running_out_of_memory_leaves_the_device_usable [IdleDevice];
                errors::an_empty_allocation_is_an_error [];
                errors::a_bad_mapping_call_leaves_the_device_usable [Mapping];
                errors::an_unknown_peer_is_an_error [];
                errors::a_panicking_host_function_fails_the_device_for_good [];
                errors::a_failed_device_runs_no_more_host_functions [];
                errors::a_failure_stays_on_its_device [TwoDevices];
            }
            not_on_hip {
                events::a_device_event_covers_every_stream [DeviceEvents];
                graphs::launches_of_one_graph_follow_each_other_across_streams [CudaGraphRules];
                capture_rules::a_device_event_invalidates_a_capture [DeviceEvents];
                capture_rules::waiting_for_work_outside_a_capture_invalidates_it [CudaGraphRules];
                capture_rules::the_default_stream_invalidates_the_capture_of_a_blocking_stream [CudaGraphRules];
            }
            independent {
                streams::a_non_blocking_stream_does_not_wait_for_the_default_stream [];
                streams::the_default_stream_does_not_wait_for_non_blocking_streams [];
                streams::blocking_streams_do_not_wait_for_each_other [];
                streams::each_thread_has_its_own_per_thread_stream [];
                events::recording_again_replaces_what_an_event_holds [];
                events::a_stream_wait_ignores_later_records [];
            }
        }
    };
}

macro_rules! list {
    ($($_group:ident { $($module:ident::$name:ident [$($need:ident)*];)* })*) => {
        &[$($(Case { name: stringify!($name), needs: &[$(Need::$need),*], run: cases::$module::$name },)*)*]
    };
}

/// Every case.
pub const CASES: &[Case] = with_cases!(list);
