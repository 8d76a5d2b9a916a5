//! With caching off, a memory checker sees each block's bounds and its end.

use clearway_testkit::eventually;

use crate::rig::{A_WHILE, GIB, MIB, everywhere_with};

#[test]
fn each_block_is_an_allocation_of_its_own_that_is_never_reused_and_goes_back_by_itself() {
    everywhere_with(
        GIB,
        |builder| builder.caching(false),
        |rig| {
            let [stream, other] = rig.streams();
            let gate = rig.hold(&stream);
            let [first, second] = [(); 2].map(|()| rig.cache(&stream, 1000));
            let shared = stream.alloc_raw(3 * MIB).unwrap();
            rig.runtime.record_stream(shared, &other).unwrap();
            rig.free(shared);
            std::thread::sleep(A_WHILE);
            assert_ne!(first, second);
            assert_eq!((rig.seen(0).made, rig.seen(0).returned, rig.reserved(0)), (3, 0, 3 * MIB + 2048));
            drop(gate);
            eventually("the release", || rig.seen(0).bytes == 0);
        },
    );
}

#[test]
fn a_full_device_waits_for_the_blocks_that_are_on_their_way_back() {
    everywhere_with(
        GIB,
        |builder| builder.caching(false),
        |rig| {
            let [stream] = rig.streams();
            (0..20).for_each(|_| _ = rig.cache(&stream, 700 * MIB));
            assert_eq!(rig.seen(0).made, 20);
        },
    );
}
