//! The C ABI as a C caller meets it. A process has one runtime, so this is one test.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use clearway_ffi::ClearwayStatus::{InvalidArgument, Ok, OutOfMemory};
use clearway_ffi::*;

fn last_error() -> String {
    // SAFETY: it is a C string until this thread's next failure.
    unsafe { CStr::from_ptr(clearway_last_error()) }.to_string_lossy().into_owned()
}

#[test]
fn every_failure_is_a_status_with_a_message_and_leaves_the_allocator_usable() {
    let (mut stream, mut block, mut stats) = (null_mut(), null_mut(), ClearwayStats::default());
    // SAFETY: every pointer is null or points to a local of its type, and no work uses the block.
    unsafe {
        assert_eq!(clearway_stream_adopt(0, null_mut(), &mut stream), InvalidArgument);
        assert!(last_error().contains("clearway_start"));
        assert_eq!(clearway_start(c"abacus".as_ptr(), null()), InvalidArgument);
        assert_eq!(
            [c"host".as_ptr(), null(), c"cuda".as_ptr()].map(|name| clearway_start(name, null())),
            [Ok, Ok, InvalidArgument]
        );

        assert_eq!(clearway_stats(0, &mut stats, size_of_val(&stats)), Ok);
        assert_eq!(runtime().unwrap().devices_in_use().count(), 0, "reading statistics opened the device");
        assert_eq!(clearway_stats(99, &mut stats, size_of_val(&stats)), InvalidArgument);

        assert_eq!(clearway_stream_adopt(0, null_mut(), &mut stream), Ok);
        assert_eq!(clearway_alloc(null(), 1, &mut block), InvalidArgument);
        assert_eq!(clearway_alloc(stream, 1, null_mut()), InvalidArgument);
        assert_eq!(clearway_set_memory_limit(0, 8 << 20), Ok);
        assert_eq!(clearway_alloc(stream, 9 << 20, &mut block), OutOfMemory);
        assert!(last_error().contains("9 MiB requested"), "{}", last_error());
        assert_eq!(clearway_alloc(stream, 1000, &mut block), Ok);

        // A caller that knows a shorter struct has nothing written past its end.
        stats.allocated_bytes.all.current = 77;
        assert_eq!(clearway_stats(0, &mut stats, size_of::<ClearwayBySize>()), Ok);
        assert_eq!((stats.allocations.all.current, stats.allocated_bytes.all.current), (1, 77));

        assert_eq!([block, block, null_mut()].map(|block| clearway_free(block)), [Ok, InvalidArgument, Ok]);
        assert_eq!((clearway_empty_cache(0), clearway_stats(0, &mut stats, size_of_val(&stats))), (Ok, Ok));
        assert_eq!((stats.reserved_bytes.all.current, stats.reserved_bytes.all.peak), (0, 2 << 20));
        assert_eq!(clearway_stream_release(stream), Ok);
    }
}
