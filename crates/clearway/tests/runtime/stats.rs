//! Statistics that add up.

use crate::rig::{GIB, MIB, everywhere};

#[test]
fn the_peak_is_that_of_the_sum_over_streams_and_not_the_sum_of_their_peaks() {
    everywhere(|rig| {
        let (device, [first, second]) = (rig.device(0), rig.streams());
        rig.cache(&first, 30 * MIB);
        rig.cache(&second, 20 * MIB);
        assert_eq!(device.stats().allocated_bytes.all.peak, 30 * MIB);
        let held = first.alloc_raw(15 * MIB).unwrap();
        rig.cache(&second, 20 * MIB);
        rig.free(held);
        let figure = device.stats().allocated_bytes;
        assert_eq!([figure.all.current, figure.all.peak, figure.all.added], [0, 35 * MIB, 85 * MIB]);
        assert_eq!((figure.large, figure.small.peak), (figure.all, 0));
    });
}

#[test]
fn resetting_peaks_and_totals_keeps_the_current_values() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        stream.alloc_raw(1000).unwrap();
        rig.cache(&stream, 30 * MIB);
        device.reset_peak_stats();
        device.reset_total_stats();
        rig.cache(&stream, 100);
        let stats = device.stats();
        let figures = [stats.requested_bytes.all, stats.allocated_bytes.all, stats.allocations.all];
        let figures = figures.map(|stat| [stat.current, stat.peak, stat.added, stat.removed]);
        assert_eq!(figures, [[1000, 1100, 100, 100], [1024, 1536, 512, 512], [1, 2, 1, 1]]);
        assert_eq!(
            (stats.reserved_bytes.all.current, stats.reserved_bytes.all.added),
            (rig.seen(0).bytes, 0)
        );
    });
}

#[test]
fn totals_and_peaks_stay_exact_while_threads_allocate_and_read() {
    everywhere(|rig| {
        let device = rig.device(0);
        std::thread::scope(|scope| {
            for stream in rig.streams::<4>() {
                let device = &device;
                scope.spawn(move || {
                    for round in 0..2000 {
                        rig.cache(&stream, 4096);
                        if round % 100 == 0 {
                            let figure = device.stats().allocations.all;
                            assert!(
                                figure.current <= figure.peak
                                    && figure.added - figure.removed == figure.current
                            );
                        }
                    }
                });
            }
        });
        let stats = device.stats();
        assert_eq!((stats.allocations.all.added, stats.allocations.all.current), (8000, 0));
        assert!((1..=4).contains(&stats.allocations.all.peak));
        assert_eq!(stats.allocated_bytes.all.peak, 4096 * stats.allocations.all.peak);
    });
}

#[test]
fn free_plus_reserved_less_allocated_and_split_bytes_can_really_be_allocated() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        rig.cache(&stream, GIB);
        let blocks: Vec<_> = (0..60).map(|_| stream.alloc_raw(25 * MIB).unwrap()).collect();
        blocks.into_iter().enumerate().filter(|(at, _)| at % 5 > 0).for_each(|(_, block)| rig.free(block));
        let stats = device.stats();
        let usable = stats.reserved_bytes.all.current
            - stats.allocated_bytes.all.current
            - stats.inactive_split_bytes.all.current;
        assert!(usable > 0 && stats.inactive_split_bytes.all.current > 0);
        stream.alloc_raw(device.memory_info().unwrap().free_bytes + usable).unwrap();
    });
}
