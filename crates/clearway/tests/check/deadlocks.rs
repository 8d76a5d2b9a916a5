use std::sync::Barrier;
use std::time::Duration;

use clearway::check::WarningKind;
use clearway::interop::CollectiveCall;
use clearway::{Device, Error, Result, Stream, StreamOptions};
use clearway_testkit::PATIENCE;

use crate::fabric::{GRACE, Group, checked, deadlock, devices, group, ranks};
use crate::rig::{Driver, GIB, MIB, MODES, Rig, blank, out_of_memory};

/// Long enough for a false alarm to be raised.
const LONG: Duration = GRACE.saturating_mul(6);

/// Rank 0 queues A, does `between`, and queues B. Rank 1 queues B, reads its result, and queues A.
pub(crate) fn cross_groups(
    devices: &[Device; 2],
    between: impl Fn(&Device) -> Result<()> + Sync,
) -> [Result<Vec<u32>>; 2] {
    let [a, b] = ["A", "B"].map(|name| group(name, devices.each_ref()));
    let results = ranks(|rank| {
        let [first, second] = [(); 2].map(|()| devices[rank].new_stream().unwrap());
        let (early, late) = if rank == 0 { (&a[0], &b[0]) } else { (&b[1], &a[1]) };
        let early = early.all_reduce(&first)?;
        if rank == 0 { between(&devices[0]) } else { first.download(&early).map(drop) }?;
        let late = late.all_reduce(&second)?;
        Ok([first.download(&early)?, second.download(&late)?].concat())
    });
    assert_eq!([&a, &b].map(|group| group[0].fabric.is_aborted()), [results[1].is_err(); 2]);
    results
}

pub(crate) fn sums(results: [Result<Vec<u32>>; 2]) -> [Vec<u32>; 2] {
    results.map(Result::unwrap)
}

fn timed_alone(stream: &Stream, timeout: Option<Duration>) -> Result<()> {
    stream.zeros::<u8>(64)?;
    timeout.map_or_else(|| stream.synchronize(), |timeout| stream.synchronize_timeout(timeout))
}

#[test]
fn a_device_wait_between_two_groups_is_returned_by_both_ranks_with_its_call_sites() {
    for builder in [checked(), checked().host_seed(1), checked().context_events(false)] {
        let (results, line) = (cross_groups(&devices(builder), |device| device.synchronize()), line!());
        let [ours, theirs] = results.map(deadlock);
        assert_eq!(ours, theirs);
        assert_eq!((&ours.ranks, &ours.groups), (&vec![0, 1], &vec!["A".to_owned(), "B".to_owned()]));
        assert!(ours.has_device_wait && !ours.has_shared_queue);
        assert!(ours.sites.len() == 4 && ours.sites.iter().all(|site| site.file() == file!()), "{ours}");
        let text = ours.to_string();
        for part in [
            &format!("thread \"rank 0\" waits in Device::synchronize ({}:{line}:", file!()),
            "thread \"rank 1\" waits in download",
            "all_reduce #1 of group \"A\" on rank 0",
            "needs rank 0, whose thread \"rank 0\" has not queued it",
        ] {
            assert!(text.contains(part), "{text}");
        }
    }
}

#[test]
fn a_deadlock_is_found_on_the_gpu_backends_too() {
    for driver in [Driver::cuda(GIB), Driver::hip(GIB)] {
        Rig::new(driver, MODES[1], |builder| builder.check(true).deadlock_grace(GRACE)).run(|rig| {
            let results = cross_groups(&[rig.device(0), rig.device(1)], |device| device.synchronize());
            assert_eq!(results.map(|result| deadlock(result).ranks), [[0, 1]; 2]);
        });
    }
}

#[test]
fn the_same_job_finishes_if_it_waits_for_its_own_stream_and_its_order_is_only_a_warning() {
    let devices = devices(checked());
    let results = cross_groups(&devices, |device| {
        // A rank that is slow, and not blocked, is in no cycle.
        std::thread::sleep(LONG);
        timed_alone(&device.new_stream()?, None)
    });
    assert_eq!(sums(results), [[3, 3]; 2]);
    let warnings = devices[0].checker().warnings();
    assert_eq!(warnings.iter().map(|warning| warning.kind).collect::<Vec<_>>(), [WarningKind::OppositeOrder]);
    assert!(warnings[0].message.contains(file!()) && warnings[0].message.contains("\"A\""), "{warnings:?}");
}

#[test]
fn a_wait_with_a_deadline_gives_up_and_fails_nobody() {
    let results = cross_groups(&devices(checked()), |device| {
        let error = device.synchronize_timeout(LONG).unwrap_err();
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        assert!(error.to_string().contains("behind all_reduce #1 of group \"A\""), "{error}");
        Ok(())
    });
    assert_eq!(sums(results), [[3, 3]; 2]);
}

/// A new stream in the hardware queue of the device's first, when there are four.
fn sharing_the_first_queue(device: &Device) -> Stream {
    [(); 3].map(|()| device.new_stream().unwrap())[2].clone()
}

#[test]
fn a_stream_wait_behind_a_shared_queue_gives_up_at_its_deadline_and_names_the_sharing() {
    let devices = devices(checked().host_queues(4));
    let results = cross_groups(&devices, |device| {
        let error = timed_alone(&sharing_the_first_queue(device), Some(LONG)).unwrap_err();
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        assert!(
            error.to_string().contains("shares a hardware queue with all_reduce #1 of group \"A\""),
            "{error}"
        );
        Ok(())
    });
    assert_eq!(sums(results), [[3, 3]; 2]);
    assert!(devices[0].checker().warnings().iter().any(|warning| warning.kind == WarningKind::SharedQueue));
}

#[test]
fn without_a_deadline_that_wait_is_a_deadlock_through_the_queue() {
    let between = |device: &Device| timed_alone(&sharing_the_first_queue(device), None);
    for found in cross_groups(&devices(checked().host_queues(4)), between).map(deadlock) {
        assert!(found.has_shared_queue && found.to_string().contains("shared hardware queue"), "{found}");
    }
}

#[test]
fn where_the_vendor_hides_its_queues_a_timeout_says_that_they_may_be_shared() {
    let driver = Driver::StandIn(clearway_testkit::StandIn::hip());
    let rig = Rig::new(driver, MODES[1], |builder| builder.check(true).deadlock_grace(GRACE));
    let results = cross_groups(&[rig.device(0), rig.device(1)], |device| {
        let error = timed_alone(&sharing_the_first_queue(device), Some(LONG)).unwrap_err();
        assert!(error.to_string().contains("may share a hardware queue with all_reduce #1"), "{error}");
        Ok(())
    });
    assert_eq!(sums(results), [[3, 3]; 2]);
}

#[test]
fn a_cycle_among_queued_collectives_needs_no_grace_whatever_ties_their_streams() {
    type Tie = fn(&Device) -> [Stream; 2];
    let ties: [(Tie, bool); 3] = [
        (|device| [device.new_stream().unwrap()].map(|stream| [stream.clone(), stream])[0].clone(), false),
        (|device| [(); 2].map(|()| device.new_stream().unwrap()), true),
        (
            |device| {
                [
                    device.new_stream_with(StreamOptions::new().blocking(true)).unwrap(),
                    device.default_stream(),
                ]
            },
            false,
        ),
    ];
    for (tie, by_event) in ties {
        let devices = devices::<2>(checked().deadlock_grace(Duration::MAX));
        let [a, b] = ["A", "B"].map(|name| group(name, devices.each_ref()));
        let ends =
            [(&a[0], &b[0]), (&b[1], &a[1])].into_iter().zip(&devices).map(|((early, late), device)| {
                let [first, second] = tie(device);
                early.all_reduce(&first).unwrap();
                if by_event {
                    second.wait_for(&first.record().unwrap()).unwrap();
                }
                late.all_reduce(&second).unwrap();
                second.record().unwrap()
            });
        let ends: Vec<_> = ends.collect();
        let polled = std::iter::repeat_with(|| ends[0].is_done()).find(|done| !matches!(done, Ok(false)));
        let found = deadlock(polled.unwrap());
        assert_eq!(found.steps.iter().filter(|step| step.contains("is queued behind")).count(), 2, "{found}");
        assert_eq!(deadlock(ends[1].wait()), found);
    }
}

#[test]
fn sends_that_both_come_first_deadlock_unless_they_are_batched_with_the_receives() {
    for is_batched in [true, false] {
        let devices = devices::<2>(checked());
        let (pair, queued) = (group("pipeline", devices.each_ref()), Barrier::new(2));
        let results: [_; 2] = ranks(|rank| {
            let (stream, messages) = (devices[rank].new_stream()?, [(rank, 1 - rank), (1 - rank, rank)]);
            let _busy = crate::rig::hold(&stream);
            messages
                .chunks(1 + usize::from(is_batched))
                .try_for_each(|batch| pair[rank].exchange(&stream, batch))?;
            queued.wait();
            // The gate gives the checker time to look.
            let early = stream.synchronize_timeout(LONG);
            drop(_busy);
            if matches!(early, Err(Error::Timeout { .. })) { stream.synchronize() } else { early }
        });
        for result in results {
            assert_eq!(matches!(result, Err(Error::Deadlock(_))), !is_batched, "{result:?}");
        }
    }
}

#[test]
fn one_thread_that_waits_before_it_has_queued_for_its_other_rank_is_in_a_cycle() {
    let devices = devices::<2>(checked());
    let (pair, streams) =
        (group("pair", devices.each_ref()), devices.each_ref().map(|d| d.new_stream().unwrap()));
    let sums = [0, 1].map(|rank| pair[rank].all_reduce(&streams[rank]).unwrap());
    assert_eq!(streams[0].download(&sums[0]).unwrap(), [3]);
    let sum = pair[0].all_reduce(&streams[0]).unwrap();
    assert!(deadlock(streams[0].download(&sum)).to_string().contains("all_reduce #2"));
    assert!(streams.iter().all(|stream| stream.download(&stream.upload(&[7]).unwrap()).unwrap() == [7]));
}

#[test]
fn a_send_that_has_ended_before_its_receive_hides_no_cycle() {
    let devices = devices::<2>(checked());
    let (pair, streams) =
        (group("pair", devices.each_ref()), devices.each_ref().map(|d| d.new_stream().unwrap()));
    _ = [0, 1].map(|rank| pair[rank].all_reduce(&streams[rank]).unwrap());
    streams[0].synchronize().unwrap();
    let send = [CollectiveCall::new("send", 1).send_to(1)];
    // SAFETY: it queues nothing, and so ends at once, as a send does that its library buffers.
    unsafe { pair[0].member.launch(&streams[0], &send, (), |_, ()| Ok(())) }.unwrap();
    let sum = pair[0].all_reduce(&streams[0]).unwrap();
    assert!(deadlock(streams[0].download(&sum)).to_string().contains("all_reduce #2"));
}

#[test]
fn a_rank_with_a_second_thread_that_is_not_blocked_is_in_no_cycle() {
    let devices = devices::<2>(checked());
    let [a, b] = ["A", "B"].map(|name| group(name, devices.each_ref()));
    let warm = Barrier::new(4);
    let sums: [_; 4] = ranks(|thread| {
        let (group, is_late) = [(&a[0], false), (&b[1], false), (&b[0], true), (&a[1], true)][thread];
        let stream = devices[[0, 1, 0, 1][thread]].new_stream().unwrap();
        stream.download(&group.all_reduce(&stream).unwrap()).unwrap();
        warm.wait();
        std::thread::sleep(LONG * u32::from(is_late));
        stream.download(&group.all_reduce(&stream).unwrap()).unwrap()
    });
    assert_eq!(sums, [[3]; 4]);
}

#[test]
fn a_librarys_own_device_wait_is_found_in_a_cycle() {
    let rig =
        Rig::new(Driver::host(GIB, None), MODES[0], |builder| builder.check(true).deadlock_grace(GRACE / 4));
    let between =
        |device: &Device| device.interop().may_wait("legacy_free", || rig.raw(0).synchronize().unwrap());
    for found in cross_groups(&[rig.device(0), rig.device(1)], between).map(deadlock) {
        assert!(found.has_device_wait && found.to_string().contains("waits in legacy_free"), "{found}");
    }
}

#[test]
fn a_mesh_that_keeps_one_order_raises_no_alarm_and_no_warning() {
    for seed in 0..6 {
        let builder = checked().deadlock_grace(Duration::ZERO).host_queues(3);
        let devices = devices::<4>(if seed == 0 { builder.host_seed(seed) } else { builder });
        let [d0, d1, d2, d3] = devices.each_ref();
        let rows = [group("row", [d0, d1]), group("row", [d2, d3])];
        let columns = [group("column", [d0, d2]), group("column", [d1, d3])];
        ranks::<4, _>(|rank| {
            let (mut shared, mut own) =
                (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(99 * seed + rank as u64));
            let streams = [(); 3].map(|()| devices[rank].new_stream().unwrap());
            let groups: [(&Group, usize); 2] = [
                (&rows[rank / 2][rank % 2], 3 + 4 * (rank / 2)),
                (&columns[rank % 2][rank / 2], 4 + 2 * (rank % 2)),
            ];
            let mut results = Vec::new();
            for _ in 0..if seed == 0 { 8 } else { 40 } {
                let ((group, sum), stream) = (groups[shared.usize(..2)], &streams[own.usize(..3)]);
                results.push((group.all_reduce(stream).unwrap(), sum as u32));
                match own.u8(..8) {
                    0 => devices[rank].synchronize().unwrap(),
                    1 | 2 => stream.synchronize().unwrap(),
                    3 => std::thread::sleep(Duration::from_millis(own.u64(..25))),
                    _ => {}
                }
            }
            results.iter().for_each(|(buffer, sum)| assert_eq!(streams[0].download(buffer).unwrap(), [*sum]));
        });
        assert_eq!((d0.checker().warnings(), d0.checker().races()), (vec![], vec![]));
    }
}

#[test]
fn a_rank_that_drops_pinned_memory_trims_and_runs_out_of_memory_still_arrives() {
    for mode in MODES {
        let set_up = |builder: clearway::Builder| builder.check(true).deadlock_grace(GRACE).oom_wait(LONG);
        Rig::new(Driver::host(64 * MIB, None), mode, set_up).run(|rig| {
            let results = cross_groups(&[rig.device(0), rig.device(1)], |device| {
                let stream = device.new_stream()?;
                drop((device.pinned_zeros::<u8>(8 << 20)?, blank(&stream, 40 * MIB)));
                assert!(device.trim()?.pending_bytes >= 40 * MIB);
                out_of_memory(stream.alloc_raw(63 * MIB));
                // The request fits only after a release, which must wait for the collective.
                _ = device
                    .new_pool(Default::default())
                    .and_then(|pool| stream.in_pool(&pool)?.alloc_raw(50 * MIB));
                assert!(device.has_pending_collective());
                assert_eq!((rig.seen(0).returned, rig.seen(0).pinned_frees), (0, 0));
                Ok(())
            });
            assert_eq!(sums(results), [[3, 3]; 2]);
            assert_eq!(rig.device(0).trim_timeout(PATIENCE).unwrap().pending_bytes, 0);
            assert!(rig.seen(0).pinned_frees > 0);
        });
    }
}
