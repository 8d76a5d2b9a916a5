//! Pinned host memory: cached, tight, and never reused or freed under anyone.

use clearway::{Error, MemoryMode};
use clearway_testkit::{PATIENCE, eventually};

use crate::rig::{A_WHILE, Driver, GIB, MIB, Rig, blank, everywhere, everywhere_with, hold};

#[test]
fn a_huge_request_takes_at_most_two_mib_more_and_is_not_reused_under_a_pending_copy() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let reserved = || device.pinned_stats().reserved_bytes.all.current;
        let len = (20 * GIB + 2 * GIB / 5) as usize;
        // SAFETY: neither is ever read.
        let allocate = || unsafe { device.pinned_uninit::<u8>(len) }.unwrap();
        let address = allocate().address();
        assert_eq!(allocate().address(), address);
        assert!((len as u64..=len as u64 + 2 * MIB).contains(&reserved()));

        let (source, mut target) = (device.pinned_from(&[1u8; 4096]).unwrap(), stream.zeros(4096).unwrap());
        let (address, gate) = (source.address(), hold(&stream));
        stream.copy_to_device(&source, &mut target).unwrap();
        drop(source);
        assert_ne!(device.pinned_from(&[2u8; 4096]).unwrap().address(), address);
        drop(gate);
        assert_eq!(stream.download(&target).unwrap(), [1; 4096]);
    });
}

#[test]
fn the_host_waits_for_the_copies_that_conflict_with_it_and_can_give_up() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let (mut pinned, mut buffer) = (device.pinned_from(&[1u8]).unwrap(), stream.zeros(1).unwrap());
        let gate = hold(&stream);
        stream.copy_to_device(&pinned, &mut buffer).unwrap();
        assert_eq!(pinned.read(|contents| contents[0]).unwrap(), 1);
        assert!(pinned.write_timeout(A_WHILE, |contents| contents[0] = 2).is_err());
        stream.fill_bytes(&mut buffer, 3).unwrap();
        stream.copy_to_host(&buffer, &mut pinned).unwrap();
        assert!(pinned.read_timeout(A_WHILE, |_| ()).is_err());
        drop(gate);
        assert_eq!(pinned.read_timeout(PATIENCE, |contents| contents[0]).unwrap(), 3);
    });
}

#[test]
fn only_the_reaper_frees_it_even_with_caching_off() {
    everywhere_with(
        GIB,
        |builder| builder.caching(false),
        |rig| {
            let (device, gate) = (rig.device(0), rig.hold_visibly(0));
            drop(device.pinned_zeros::<u8>(5 << 20).unwrap());
            assert_eq!(device.trim().unwrap().pending_bytes, 6 * MIB);
            std::thread::sleep(A_WHILE);
            assert_eq!(rig.seen(0).pinned_frees, 0);
            drop(gate);
            eventually("the release", || rig.seen(0).pinned_frees == 1);
        },
    );
}

#[test]
fn requests_that_keep_growing_leave_no_trail_of_segments() {
    everywhere(|rig| {
        let device = rig.device(0);
        for mib in (2..=128).step_by(2) {
            // SAFETY: it is never read.
            drop(unsafe { device.pinned_uninit::<u8>(mib << 20) }.unwrap());
        }
        eventually("the release", || device.pinned_stats().reserved_bytes.all.current <= 320 * MIB);
    });
}

#[test]
fn requests_that_keep_growing_on_a_busy_device_make_no_free_that_would_block_launches() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let (device, _gate) = (rig.device(0), rig.hold_unseen(0));
        for mib in (66..=128).step_by(2) {
            // SAFETY: it is never read.
            drop(unsafe { device.pinned_uninit::<u8>(mib << 20) }.unwrap());
        }
        std::thread::sleep(A_WHILE);
        assert_eq!(rig.driver.counter("implicit_syncs"), Some(0));
        assert_eq!(device.pinned_stats().reserved_bytes.all.current, (66 + 128) * MIB);
    });
}

#[test]
fn closures_behind_a_slow_stream_wait_and_pin_no_more() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Mapped, |builder| builder.oom_wait(A_WHILE)).run(|rig| {
        let [slow] = rig.streams();
        let (buffer, _gate) = (blank(&slow, 64 * MIB), hold(&slow));
        let outcome = (0..8).try_for_each(|_| slow.run(&buffer, |_| ()));
        assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
        assert_eq!(rig.device(0).pinned_stats().reserved_bytes.all.peak, 256 * MIB);
    });
}

#[test]
fn uploads_behind_a_slow_stream_wait_and_pin_no_more_and_other_streams_go_on() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let ([slow, other], data) = (rig.streams(), vec![1u8; 64 << 20]);
        let (mut buffer, gate) = (blank(&slow, 64 * MIB), hold(&slow));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..8).try_for_each(|_| slow.write(&mut buffer, &data)));
            eventually("the wait", || rig.device(0).pinned_stats().waits == 1 || writer.is_finished());
            assert_eq!(other.download(&other.upload(&[7u8]).unwrap()).unwrap(), [7]);
            assert!(!writer.is_finished());
            drop(gate);
            writer.join().unwrap().unwrap();
        });
        assert!(rig.device(0).pinned_stats().reserved_bytes.all.peak <= 258 * MIB);
    });
}
