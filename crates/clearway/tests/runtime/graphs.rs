//! A graph owns what it uses, and nothing that Clearway does invalidates a capture.

use clearway::{Buffer, Category, MemoryMode, Stream};
use clearway_testkit::{PATIENCE, eventually};

use crate::rig::{
    A_WHILE, Driver, GIB, MIB, Rig, blank, everywhere, everywhere_with, hold, out_of_memory, refusal,
};

/// Records `output[0] = input[0] + 1`, by way of a buffer that is freed again.
fn increment(stream: &Stream, input: &Buffer<u32>) -> clearway::Result<Buffer<u32>> {
    let mut scratch = stream.zeros(1 << 20)?;
    stream.run_repeating((input, &mut scratch), |(input, scratch)| scratch[9] = input[0] + 1)?;
    let mut output = stream.zeros(1)?;
    stream.run_repeating((&scratch, &mut output), |(scratch, output)| output[0] = scratch[9])?;
    Ok(output)
}

#[test]
fn a_graph_keeps_dropped_host_and_device_buffers_at_fixed_addresses_through_churn() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let (on_host, mut staged) = (device.pinned_from(&[41u32]).unwrap(), stream.zeros(1).unwrap());
        let record = |stream: &Stream| {
            stream.copy_to_device(&on_host, &mut staged)?;
            increment(stream, &staged)
        };
        let (graph, output) = device.capture(record).unwrap();
        drop((on_host, staged));
        for _ in 0..3 {
            device.trim_timeout(PATIENCE).unwrap();
            let churn = [1, 1, 1 << 20].map(|len| stream.upload(&vec![7u32; len]).unwrap());
            graph.launch(&stream).unwrap();
            assert_eq!(stream.download(&output).unwrap(), [42]);
            assert!(
                churn.iter().all(|buffer| stream.download(buffer).unwrap().iter().all(|&word| word == 7))
            );
        }
        assert_eq!(rig.driver.counter("capture_allocations").unwrap_or(0), 0);
    });
}

#[test]
fn a_dropped_graphs_memory_goes_back_only_after_its_last_launch_and_nobody_waits() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let (graph, ()) = device.capture(|stream| stream.zeros::<u8>(32 << 20).map(drop)).unwrap();
        let gate = hold(&stream);
        graph.launch(&stream).unwrap();
        drop(graph);
        device.trim().unwrap();
        std::thread::sleep(A_WHILE);
        assert_eq!((rig.seen(0).bytes, rig.driver.counter("live_graphs").unwrap_or(1)), (32 * MIB, 1));
        drop(gate);
        eventually("the release", || rig.seen(0).bytes + rig.driver.counter("live_graphs").unwrap_or(0) == 0);
    });
}

#[test]
fn a_dropped_graph_on_a_device_that_stays_busy_does_not_make_every_miss_look_at_the_device() {
    Rig::new(Driver::cuda(8 * GIB), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let (graph, ()) = device.capture(|stream| stream.zeros::<u8>(32 << 20).map(drop)).unwrap();
        graph.launch(&stream).unwrap();
        let _gate = hold(&stream);
        drop(graph);
        std::thread::sleep(A_WHILE);
        let records = || rig.driver.counter("event_records").unwrap();
        let (before, start) = (records(), std::time::Instant::now());
        (0..200).for_each(|_| _ = stream.alloc_raw(20 * MIB).unwrap());
        let (looks, allowed) = (records() - before, 2 + start.elapsed().as_millis() as u64 / 20);
        assert!(looks <= allowed, "{looks} events in 200 misses, where {allowed} would do");
    });
}

#[test]
fn dropping_a_graph_on_a_busy_device_makes_no_free_that_would_block_launches() {
    Rig::new(Driver::cuda(GIB), MemoryMode::Mapped, |builder| builder).run(|rig| {
        let (device, [stream, other]) = (rig.device(0), rig.streams());
        let (graph, ()) = device.capture(|stream| stream.zeros::<u8>(32 << 20).map(drop)).unwrap();
        graph.launch(&stream).unwrap();
        let earlier = hold(&stream);
        drop(graph);
        let later = hold(&other);
        drop(earlier);
        rig.cache(&other, 2 * MIB);
        std::thread::sleep(A_WHILE);
        assert_eq!(rig.driver.counter("implicit_syncs"), Some(0));

        rig.drain(later);
        rig.cache(&other, 64 * MIB);
        assert_eq!(rig.driver.counter("frees"), Some(1), "the free is over before the next launch");
    });
}

#[test]
fn graphs_that_share_a_pool_share_its_scratch_memory_and_never_run_together() {
    everywhere(|rig| {
        let (device, [first, second]) = (rig.device(0), rig.streams());
        let inputs = [1, 10].map(|value| first.upload(&[value]).unwrap());
        let (one, two) = device.capture(|stream| increment(stream, &inputs[0])).unwrap();
        let reserved = rig.reserved(0);
        let (ten, eleven) = one.pool().capture(|stream| increment(stream, &inputs[1])).unwrap();
        assert_eq!(rig.reserved(0), reserved);
        assert_eq!(device.ledger().unwrap().categories[&Category::Graph], 1024);

        let gate = hold(&first);
        one.launch(&first).unwrap();
        ten.launch(&second).unwrap();
        assert!(second.synchronize_timeout(A_WHILE).is_err());
        drop(gate);
        assert_eq!([&two, &eleven].map(|output| second.download(output).unwrap()[0]), [2, 11]);
    });
}

#[test]
fn a_launch_follows_work_on_its_buffers_on_other_streams_and_later_work_follows_it() {
    everywhere(|rig| {
        let [writer, launcher, reader] = rig.streams();
        let mut input = writer.upload(&[1]).unwrap();
        let (graph, output) = rig.device(0).capture(|stream| increment(stream, &input)).unwrap();
        assert!(refusal(reader.download(&output)).contains("launch its graph first"));
        let gate = hold(&writer);
        writer.write(&mut input, &[5]).unwrap();
        graph.launch(&launcher).unwrap();
        assert!(reader.download_timeout(&output, A_WHILE).is_err());
        drop(gate);
        assert_eq!(reader.download(&output).unwrap(), [6]);
    });
}

#[test]
fn running_out_of_memory_or_a_refused_call_leaves_the_capture_valid() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            let (device, [stream]) = (rig.device(0), rig.streams());
            let input = stream.upload(&[1]).unwrap();
            rig.cache(&stream, 768 * MIB);
            let record = |stream: &Stream| {
                let error = out_of_memory(stream.zeros::<u8>(512 << 20));
                assert!(error.to_string().contains("trim the device before capturing"), "{error}");
                refusal(stream.download(&input));
                refusal(stream.record());
                refusal(stream.run((), |()| ()));
                refusal(device.synchronize());
                increment(stream, &input)
            };
            let (graph, output) = device.capture(record).unwrap();
            graph.launch(&stream).unwrap();
            assert_eq!(stream.download(&output).unwrap(), [2]);
        },
    );
}

#[test]
fn fences_and_releases_pause_during_a_capture_and_go_on_after_it() {
    everywhere(|rig| {
        let (device, [owner, other]) = (rig.device(0), rig.streams());
        let input = owner.upload(&[1]).unwrap();
        owner.synchronize().unwrap();
        rig.cache(&owner, 64 * MIB);
        let record = |stream: &Stream| {
            assert_eq!(rig.runtime.empty_cache(Some(0))?.released_bytes, 0);
            let _elsewhere = (blank(&other, 64 * MIB), device.budget()?, device.new_stream()?);
            std::thread::sleep(A_WHILE);
            assert_eq!(rig.seen(0).returned, 0);
            increment(stream, &input)
        };
        let (graph, output) = device.capture(record).unwrap();
        eventually("the release", || rig.seen(0).returned > 0);
        graph.launch(&owner).unwrap();
        assert_eq!(owner.download(&output).unwrap(), [2]);
    });
}

#[test]
fn a_capture_that_fails_or_panics_ends_and_leaves_nothing_behind() {
    everywhere(|rig| {
        let (device, mut escaped) = (rig.device(0), None);
        let failing = |stream: &Stream| {
            escaped = Some(stream.clone());
            stream.zeros::<u8>(4096)?;
            stream.record()
        };
        refusal(device.capture(failing));
        refusal(escaped.as_ref().unwrap().alloc_raw(1));
        assert!(refusal(escaped.take().unwrap().zeros::<u8>(1)).contains("capture has ended"));
        let panicking = || device.capture::<()>(|stream| panic!("{:?}", stream.zeros::<u8>(4096))).is_ok();
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err());
        device.synchronize_timeout(PATIENCE).unwrap();
        eventually("the release", || rig.seen(0).bytes == 0);
    });
}

#[test]
fn a_launch_is_refused_while_the_host_is_in_one_of_its_pinned_buffers() {
    everywhere(|rig| {
        let (device, [stream]) = (rig.device(0), rig.streams());
        let (input, mut result) = (stream.upload(&[3u8]).unwrap(), device.pinned_zeros(1).unwrap());
        let (graph, ()) = device.capture(|stream| stream.copy_to_host(&input, &mut result)).unwrap();
        result.read(|_| refusal(graph.launch(&stream))).unwrap();
        let gate = hold(&stream);
        graph.launch(&stream).unwrap();
        assert!(result.read_timeout(A_WHILE, |_| ()).is_err());
        drop(gate);
        assert_eq!(result.read(|result| result[0]).unwrap(), 3);
        assert!(refusal(stream.in_pool(graph.pool())).contains("either streams or captures"));
    });
}

#[test]
fn a_buffer_on_a_running_graphs_scratch_memory_is_not_used_before_that_launch_ends() {
    everywhere(|rig| {
        let (device, [first, second]) = (rig.device(0), rig.streams());
        let (running, scratch) = device.capture(|stream| Ok(stream.zeros::<u8>(8)?.address())).unwrap();
        let _gate = hold(&first);
        running.launch(&first).unwrap();
        let (_sibling, mut output) = running.pool().capture(|stream| stream.zeros::<u8>(8)).unwrap();
        assert_eq!(output.address(), scratch);

        let (reader, ()) = device.capture(|stream| stream.run_repeating(&output, |_| ())).unwrap();
        assert!(refusal(reader.launch(&second)).contains("no contents yet"));
        let (writer, ()) = device.capture(|stream| stream.fill_bytes(&mut output, 1)).unwrap();
        writer.launch(&second).unwrap();
        assert!(second.synchronize_timeout(A_WHILE).is_err());
    });
}

#[test]
fn a_graph_that_fills_the_device_can_be_dropped_and_captured_again_at_once() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            for _ in 0..20 {
                rig.device(0)
                    .capture(|stream| stream.alloc_raw(600 * MIB).map(|block| rig.free(block)))
                    .unwrap();
            }
        },
    );
}

#[test]
fn the_capturing_thread_does_not_wait_for_memory_that_its_own_capture_holds_up() {
    everywhere_with(
        GIB,
        |builder| builder,
        |rig| {
            let [owner, other] = rig.streams();
            rig.cache(&owner, 768 * MIB);
            let (_, error) =
                rig.device(0).capture(|_| Ok(out_of_memory(other.alloc_raw(512 * MIB)))).unwrap();
            assert_eq!(rig.device(0).stats().waits, 0, "{error}");
        },
    );
}

#[test]
fn waiting_for_another_device_never_invalidates_a_capture() {
    for driver in [Driver::cuda(GIB), Driver::hip(GIB)] {
        let rig = Rig::new(driver, MemoryMode::Segment, |builder| builder);
        let (_, waited) = rig.device(0).capture(|_| Ok(rig.device(1).synchronize())).unwrap();
        assert_eq!(waited.is_ok(), rig.runtime.backend_name() == "cuda");
    }
}

#[test]
fn a_destructor_that_panics_in_a_graphs_closure_does_not_end_the_releases() {
    struct Faulty;

    impl Drop for Faulty {
        fn drop(&mut self) {
            panic!("a test's own panic");
        }
    }

    everywhere(|rig| {
        let (faulty, [stream]) = (Faulty, rig.streams());
        drop(rig.device(0).capture(|stream| stream.run_repeating((), move |()| _ = &faulty)).unwrap());
        rig.cache(&stream, 64 * MIB);
        assert_eq!(rig.device(0).trim_timeout(PATIENCE).unwrap().released_bytes, 64 * MIB);
    });
}

#[test]
fn where_a_capture_puts_a_block_does_not_depend_on_a_look_at_the_statistics() {
    everywhere(|rig| {
        let device = rig.device(0);
        let offset_after = |look: &dyn Fn()| {
            let record = |stream: &Stream| {
                let [first, second] = [(); 2].map(|()| stream.alloc_raw(512).unwrap());
                [first, second].into_iter().for_each(|block| rig.free(block));
                look();
                let third = stream.alloc_raw(512)?;
                rig.free(third);
                Ok::<_, clearway::Error>(third - first)
            };
            device.capture(record).unwrap().1
        };
        assert_eq!(offset_after(&|| ()), offset_after(&|| _ = device.stats()));
    });
}
