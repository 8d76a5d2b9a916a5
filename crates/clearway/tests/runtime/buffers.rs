//! Buffers order their own uses.

use std::sync::mpsc;

use clearway::{Buffer, Device, Error, Event, MemoryMode, Runtime, Stream};
use clearway_driver::RawStream;
use clearway_testkit::PATIENCE;

use crate::rig::{A_WHILE, Driver, GIB, MIB, Rig, everywhere, hold};

const _: fn() = || {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Buffer<f32>, Device, Stream, Event, Runtime, Error)>();
};

#[test]
fn data_survives_uploads_closures_copies_between_devices_and_downloads() {
    everywhere(|rig| {
        let [here, there] = [0, 1].map(|device| rig.device(device).new_stream().unwrap());
        let input: Vec<u32> = (0..700_000).collect();
        let (a, mut b) = (here.upload(&input).unwrap(), here.zeros::<u32>(input.len()).unwrap());
        here.run((&a, &mut b), |(a, b)| b.iter_mut().zip(a).for_each(|(b, a)| *b += a * 2)).unwrap();
        let mut c = there.zeros::<u32>(input.len()).unwrap();
        there.copy(&b, &mut c).unwrap();
        drop((a, b));
        assert!(there.download(&c).unwrap().into_iter().eq(input.iter().map(|value| value * 2)));
    });
}

#[test]
fn a_second_stream_waits_for_the_last_write_and_the_caller_does_not() {
    everywhere(|rig| {
        let [first, second] = rig.streams();
        let gate = hold(&first);
        let mut buffer = first.upload(&[1, 2, 3]).unwrap();
        second.run(&mut buffer, |values| values.reverse()).unwrap();
        assert!(!second.is_idle().unwrap());
        drop(gate);
        assert_eq!(second.download(&buffer).unwrap(), [3, 2, 1]);
    });
}

#[test]
fn a_write_waits_for_every_reader_but_readers_wait_for_no_other_reader_or_later_work() {
    everywhere(|rig| {
        let [home, slow, quick] = rig.streams();
        let (mut buffer, mut copy) = (home.upload(&[1u8]).unwrap(), slow.zeros::<u8>(1).unwrap());
        let (later_work, gate) = (hold(&home), hold(&slow));
        slow.copy(&buffer, &mut copy).unwrap();
        assert_eq!(quick.download_timeout(&buffer, PATIENCE).unwrap(), [1]);
        quick.fill_bytes(&mut buffer, 9).unwrap();
        assert!(quick.synchronize_timeout(A_WHILE).is_err());
        drop(gate);
        assert_eq!([&buffer, &copy].map(|buffer| quick.download(buffer).unwrap()), [[9], [1]]);
        drop(later_work);
    });
}

#[test]
fn dropping_a_buffer_that_another_stream_uses_neither_blocks_nor_frees_it_early() {
    everywhere(|rig| {
        let [home, other] = rig.streams();
        let (source, mut copy) = (home.upload(&[7u8; 4096]).unwrap(), home.zeros::<u8>(4096).unwrap());
        let gate = hold(&other);
        other.copy(&source, &mut copy).unwrap();
        let (address, events) = (source.address(), rig.seen(0).events);
        drop(source);
        assert_eq!(rig.seen(0).events, events);
        assert_ne!(home.zeros::<u8>(4096).unwrap().address(), address);
        home.synchronize().unwrap();
        drop(gate);
        assert_eq!(home.download(&copy).unwrap(), [7; 4096]);
    });
}

#[test]
fn the_first_use_of_an_uninitialized_buffer_on_another_stream_waits_for_the_memorys_past() {
    everywhere(|rig| {
        let [home, other] = rig.streams();
        let gate = hold(&home);
        let earlier = home.zeros::<u8>(4096).unwrap().address();
        // SAFETY: it is filled before it is read.
        let mut buffer = unsafe { home.uninit::<u8>(4096) }.unwrap();
        assert_eq!(buffer.address(), earlier);
        other.fill_bytes(&mut buffer, 1).unwrap();
        assert!(other.synchronize_timeout(A_WHILE).is_err());
        drop(gate);
        assert_eq!(home.download(&buffer).unwrap(), [1; 4096]);
    });
}

#[test]
fn uploads_behind_a_busy_stream_keep_their_own_data() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let gate = hold(&stream);
        let buffers: Vec<_> = (0..20u8).map(|value| stream.upload(&vec![value; 300_000]).unwrap()).collect();
        drop(gate);
        for (value, buffer) in buffers.iter().enumerate() {
            assert!(stream.download(buffer).unwrap().iter().all(|&byte| byte == value as u8));
        }
    });
}

#[test]
fn queued_work_owns_its_memory_when_the_buffer_is_forgotten_and_everything_else_is_dropped() {
    let rig = Rig::new(Driver::host(GIB, None), MemoryMode::Mapped, |builder| builder);
    let ([stream], (sender, receiver)) = (rig.streams(), mpsc::channel());
    let gate = hold(&stream);
    let buffer = stream.upload(&[4u64; 1000]).unwrap();
    stream.run(&buffer, move |values| sender.send(values.iter().sum::<u64>()).unwrap()).unwrap();
    std::mem::forget(buffer);
    rig.device(0).trim().unwrap();
    drop((stream, rig, gate));
    assert_eq!(receiver.recv_timeout(PATIENCE), Ok(4000));
}

#[test]
fn a_launch_is_ordered_by_its_operands_even_if_it_panics_after_queueing() {
    everywhere(|rig| {
        let [first, second] = rig.streams();
        let mut buffer = second.zeros::<u8>(64).unwrap();
        let (gate, raw) = (hold(&first), rig.raw(0));
        // SAFETY: the fill is queued on the handle, and stays within the buffer that it declares.
        let launch = || unsafe {
            first.launch(&mut buffer, |handle, to| {
                raw.memset(RawStream(handle.addr()), to.addr() as u64, 8, 64).unwrap();
                panic!("a test's own panic");
            })
        };
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(launch)).is_err());
        assert!(second.download_timeout(&buffer, A_WHILE).is_err());
        drop(gate);
        assert_eq!(second.download(&buffer).unwrap(), [8; 64]);
    });
}

#[test]
fn a_closure_may_drop_buffers_but_is_refused_calls_that_could_deadlock() {
    everywhere(|rig| {
        let ([stream], (sender, receiver)) = (rig.streams(), mpsc::channel());
        let (buffer, inner) = (stream.zeros::<u8>(16 * MIB as usize).unwrap(), stream.clone());
        let work = move |()| {
            let waits = [inner.synchronize(), inner.download(&buffer).map(drop)];
            drop(buffer);
            sender.send((waits, inner.device().trim_timeout(10 * PATIENCE))).unwrap();
        };
        stream.run((), work).unwrap();
        let (waits, trim) = receiver.recv_timeout(PATIENCE).unwrap();
        assert!(waits.iter().all(Result::is_err) && trim.is_err());
        assert_eq!(rig.device(0).stats().allocated_bytes.all.current, 0);
    });
}

#[test]
fn wrong_lengths_devices_and_runtimes_are_errors_that_queue_nothing() {
    everywhere(|rig| {
        let [here, there] = [0, 1].map(|device| rig.device(device).new_stream().unwrap());
        let (short, mut long) = (here.upload(&[1u8]).unwrap(), here.upload(&[2u8, 2]).unwrap());
        let stranger = Runtime::builder().backend(clearway::Backend::Host).build().unwrap();
        let stranger = stranger.device(0).unwrap().new_stream().unwrap();
        for (outcome, cause) in [
            (here.copy(&short, &mut long), "1 elements and the destination has 2"),
            (here.write(&mut long, &[1, 1, 1]), "3 elements"),
            (there.fill_bytes(&mut long, 0), "use a stream of its device"),
            (there.run(&mut long, |_| ()), "use a stream of its device"),
            (here.copy(&stranger.zeros(2).unwrap(), &mut long), "different runtimes"),
            (here.wait_for(&stranger.record().unwrap()), "different runtimes"),
        ] {
            assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{outcome:?}");
        }
        assert_eq!(here.download(&long).unwrap(), [2, 2]);
    });
}

#[test]
fn empty_buffers_work_and_take_no_memory() {
    everywhere(|rig| {
        let [stream] = rig.streams();
        let (none, mut units) = (stream.upload::<f64>(&[]).unwrap(), stream.zeros::<()>(3).unwrap());
        stream
            .run((&none, &mut units), |(none, units)| assert_eq!((none.len(), units.len()), (0, 3)))
            .unwrap();
        assert_eq!(
            (stream.download(&none).unwrap(), stream.download(&units).unwrap()),
            (vec![], vec![(); 3])
        );
        assert_eq!((stream.alloc_raw(0).unwrap(), rig.reserved(0)), (0, 0));
    });
}
