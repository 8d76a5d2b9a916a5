//! What a snapshot means: its devices, its starting state, its peaks, and when it contradicts itself.

mod support;

use clearway_trace::{Action, History, ReadError, Snapshot, Timeline};
use serde_json::{Value, json};
use support::{MIB, event, gzip, pickle, segment, snapshot, two_devices};

fn read(snapshot: &Value) -> Result<Snapshot, ReadError> {
    Snapshot::read(&pickle(snapshot)[..])
}

fn only_device(snapshot: &Value) -> Timeline {
    let snapshot = read(snapshot).unwrap();
    assert_eq!(snapshot.devices().len(), 1);
    snapshot.devices()[0].clone()
}

fn summary(timeline: &Timeline) -> (usize, History, u64, u64) {
    let peak_reserved_bytes = timeline.recorded_peak_reserved_bytes();
    (timeline.device(), timeline.history(), timeline.peak_requested_bytes(), peak_reserved_bytes)
}

fn start(timeline: &Timeline) -> Vec<(u64, u64, u64)> {
    timeline
        .live_at_start()
        .iter()
        .map(|block| (block.address, block.requested_bytes, block.stream))
        .collect()
}

#[track_caller]
fn assert_refused(snapshot: &Value, expected: &str) {
    let message = read(snapshot).unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[test]
fn used_devices_are_listed_in_order_and_a_block_counts_until_its_free_completes() {
    let devices: Vec<_> = read(&two_devices()).unwrap().devices().iter().map(summary).collect();
    assert_eq!(devices, [(0, History::Complete, 5 * MIB, 22 * MIB), (2, History::None, 3000, 2 * MIB)]);
}

#[test]
fn gzip_gives_the_same_snapshot_in_one_member_or_several() {
    let plain = pickle(&two_devices());
    for file in [gzip(&plain), [gzip(&plain[..1]), gzip(&plain[1..99]), gzip(&plain[99..])].concat()] {
        assert_eq!(Snapshot::read(&file[..]).unwrap(), read(&two_devices()).unwrap());
    }
}

#[test]
fn partial_history_starts_from_the_state_worked_out_backwards() {
    let trace = [
        event("free_completed", 0x9000, 700, 5),
        event("segment_free", 0x9000, 4096, 5),
        event("free_completed", 0x1200, 400, 3),
        event("alloc", 0x1200, 200, 3),
    ];
    let timeline = only_device(&snapshot(&[segment(0, 0x1000, 2048, 3, &[100, 200])], &[&trace]));
    assert_eq!(start(&timeline), [(0x1000, 100, 3), (0x1200, 400, 3), (0x9000, 700, 5)]);
    assert_eq!(summary(&timeline), (0, History::Partial, 1200, 6144));
}

#[test]
fn warm_cache_makes_a_history_partial_even_with_nothing_live() {
    let timeline = only_device(&snapshot(&[segment(0, 512, 2048, 0, &[9])], &[&[event("alloc", 512, 9, 0)]]));
    assert_eq!(summary(&timeline), (0, History::Partial, 9, 2048));
}

#[test]
fn expandable_segments_count_as_they_are_mapped_and_unmapped() {
    let trace = [event("segment_map", 0, 6 * MIB, 0), event("segment_unmap", 2 * MIB, 4 * MIB, 0)];
    let timeline = only_device(&snapshot(&[segment(0, 0, 2 * MIB, 0, &[])], &[&trace]));
    assert_eq!(summary(&timeline), (0, History::Complete, 0, 6 * MIB));
}

#[test]
fn bare_list_in_the_oldest_layout_gets_addresses_from_block_sizes() {
    let blocks = json!([
        {"size": 512, "state": "inactive"},
        {"size": 1024, "state": "active_allocated"},
        {"size": 512, "requested_size": 4, "state": "active_pending_free"},
    ]);
    let segments =
        json!([{"device": 1, "address": 4096, "total_size": 2048, "stream": -1, "blocks": blocks}]);
    let timeline = only_device(&segments);
    assert_eq!(start(&timeline), [(4608, 1024, u64::MAX), (5632, 4, u64::MAX)]);
    assert_eq!(summary(&timeline), (1, History::None, 1028, 2048));
}

#[test]
fn failed_requests_and_unknown_actions_move_no_memory() {
    let trace = [
        json!({"action": "oom", "size": 99, "stream": 0, "device_free": 1}),
        event("snapshot", 0, 99, 0),
        json!({"action": "not_invented_yet"}),
    ];
    let timeline = only_device(&snapshot(&[], &[&trace]));
    let events: Vec<_> = timeline.events().iter().map(|event| (event.action, event.size_bytes)).collect();
    assert_eq!(events, [(Action::OutOfMemory, 99), (Action::Other, 0), (Action::Other, 0)]);
    assert_eq!(summary(&timeline), (0, History::Complete, 0, 0));
}

#[test]
fn history_that_cannot_lead_to_the_final_state_is_refused_with_the_event() {
    let segments = [segment(1, 0x1000, 2048, 0, &[100])];
    for (event, cause) in [
        (event("alloc", 0x2000, 8, 0), "event 0 allocates 8 bytes at 0x2000 that are neither freed"),
        (event("alloc", 0x1000, 8, 0), "event 0 allocates 8 bytes at 0x1000 that later have another size"),
        (event("free_completed", 0x1000, 100, 0), "event 0 frees 100 bytes at 0x1000 that are still live"),
        (event("segment_alloc", 0, 4096, 0), "-2048 bytes would be reserved after 0 events"),
        (event("segment_free", 0, u64::MAX, 0), "18446744073709553663 bytes would be reserved"),
    ] {
        assert_refused(&snapshot(&segments, &[&[], &[event]]), &format!("device 1 is inconsistent: {cause}"));
    }
    assert_refused(&json!([segments[0], segments[0]]), "two live blocks have the address 0x1000");
}

#[test]
fn wrong_shape_is_refused_with_its_place() {
    assert_refused(&json!(7), "the top level is 7, where a dict belongs");
    assert_refused(&json!({"entries": []}), "snapshot: segments is missing");
    assert_refused(&json!(["a"]), "[0] is \"a\", where a dict belongs");
    for (place, value, cause) in [
        ("/segments/1/blocks/0/size", json!(-4), "segments[1].blocks[0].size is -4, where a whole number"),
        ("/segments/0/blocks", json!(null), "segments[0].blocks is None, where a list belongs"),
        ("/segments/0/device", json!(256), "segments[0] belongs to device 256"),
        ("/device_traces/0/4/addr", json!(1.5), "device_traces[0][4].addr is 1.5"),
        ("/device_traces/0/2", json!({}), "device_traces[0][2].action is missing"),
        ("/device_traces/1", json!({}), "device_traces[1] is a dict, where a list belongs"),
    ] {
        let mut snapshot = two_devices();
        *snapshot.pointer_mut(place).unwrap() = value;
        assert_refused(&snapshot, cause);
    }
}

#[test]
fn list_that_holds_itself_is_refused() {
    let error = Snapshot::read(&b"\x80\x04]\x94h\x00a."[..]).unwrap_err();
    assert!(error.to_string().contains("[0] is a list, where a dict belongs"), "{error}");
}

#[test]
fn small_file_cannot_multiply_its_work_through_shared_lists() {
    // 3,000 references to one segment, which has 3,000 references to one block.
    let repeated = |object: &[u8]| [b"](", object, &[b'2'; 2999], b"e"].concat();
    let block = b"}(\x8c\x04sizeK\x01\x8c\x05state\x8c\x08inactiveu";
    let fields = b"}(\x8c\x06deviceK\0\x8c\x07addressK\0\x8c\x0atotal_sizeK\0\x8c\x06streamK\0\x8c\x06blocks";
    let segment = [&fields[..], &repeated(block), b"u"].concat();
    let file = [b"\x80\x04", &repeated(&segment)[..], b"."].concat();
    assert!(matches!(Snapshot::read(&file[..]), Err(ReadError::PastLimit { .. })));
}
