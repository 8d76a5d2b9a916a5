//! How waits learn of a collective's failure. All of it holds with the checker off.

use std::path::Path;
use std::time::Duration;

use clearway::CollectiveErrorKind::{Library, Mismatch, Timeout};
use clearway::interop::CollectiveCall;
use clearway::{Device, Error, Result, Stream};
use clearway_testkit::{Gate, PATIENCE};
use serde_json::{Value, json};

use crate::fabric::{checked, deadlock, devices, failure, group, kind, ranks};
use crate::rig::{everywhere, hold, refusal};

const CALL: fn() -> [CollectiveCall; 1] = || [CollectiveCall::new("all_reduce", 1)];

#[test]
fn every_wait_and_poll_behind_a_failed_collective_returns_its_error_and_no_other_does() {
    type Wait = fn(&Stream) -> Result<()>;
    let waits: [Wait; 9] = [
        Stream::synchronize,
        |stream| stream.synchronize_timeout(PATIENCE),
        |stream| stream.record()?.wait(),
        |stream| stream.record()?.is_done().map(drop),
        |stream| stream.is_idle().map(drop),
        |stream| stream.download(&stream.zeros::<u8>(1)?).map(drop),
        |stream| stream.staged((), |()| ()),
        |stream| stream.device().synchronize_timeout(PATIENCE),
        |stream| stream.device().synchronize(),
    ];
    everywhere(|rig| {
        for wait in waits {
            let ([alone], [first, follower, bystander]) = (group("alone", [&rig.device(0)]), rig.streams());
            let gate = Gate::new();
            let blocked = gate.host_function();
            let work = move |()| {
                blocked();
                Ok(())
            };
            alone.member.run(&first, &CALL(), (), work).unwrap();
            follower.wait_for(&first.record().unwrap()).unwrap();
            alone.member.fail(failure(Mismatch));
            // Its work has not ended, and never would on a GPU.
            assert_eq!(kind(wait(&follower)), Mismatch);
            bystander.synchronize().unwrap();
            drop(gate);
            _ = first.synchronize();
            rig.device(0).synchronize_timeout(PATIENCE).unwrap();
        }
    });
}

#[test]
fn a_failure_stays_with_earlier_events_and_with_the_result_but_not_with_the_stream() {
    let [device] = devices(checked().check(false));
    let ([alone], [stream, other]) =
        (group("alone", [&device]), [(); 2].map(|()| device.new_stream().unwrap()));
    let (mut result, before) = (stream.upload(&[1u32]).unwrap(), stream.record().unwrap());
    alone.member.run(&stream, &CALL(), &mut result, |_| Err(failure(Mismatch))).unwrap();
    let after = stream.record().unwrap();
    assert_eq!(kind(stream.synchronize()), Mismatch);
    stream.synchronize().and(before.wait()).unwrap();
    assert_eq!(
        [kind(after.wait()), kind(stream.download(&result)), kind(other.download(&result))],
        [Mismatch; 3]
    );
    stream.write(&mut result, &[5]).unwrap();
    assert_eq!(stream.download(&result).unwrap(), [5]);
    assert_eq!(stream.download(&alone.all_reduce(&stream).unwrap()).unwrap(), [1]);
}

#[test]
fn results_from_before_and_after_a_failure_do_not_bring_it_back() {
    for later_waits in 0..2 {
        let [device] = devices(checked().check(false));
        let ([alone], [stream, other]) =
            (group("alone", [&device]), [(); 2].map(|()| device.new_stream().unwrap()));
        let before = alone.all_reduce(&stream).unwrap();
        alone.member.run(&stream, &CALL(), (), |()| Err(failure(Mismatch))).unwrap();
        let busy = hold(&stream);
        assert_eq!(kind(stream.synchronize()), Mismatch);
        drop(busy);
        (0..later_waits).for_each(|_| _ = stream.download(&alone.all_reduce(&stream).unwrap()).unwrap());
        let after = alone.all_reduce(&stream).unwrap();
        [before, after].iter().for_each(|sum| other.run(sum, |_| ()).unwrap());
        other.synchronize().unwrap();
    }
}

#[test]
fn the_library_is_asked_about_a_collective_whose_stream_has_gone() {
    let [device] = devices(checked().check(false));
    let ([alone], stream) = (group("alone", [&device]), device.new_stream().unwrap());
    // SAFETY: it queues nothing.
    unsafe { alone.member.launch(&stream, &CALL(), (), |_, ()| Ok(())) }.unwrap();
    *alone.fabric.asynchronous_error.lock().unwrap() = Some(failure(Library));
    let end = stream.record().unwrap();
    drop(stream);
    // A new stream takes the place of those that are dropped and idle.
    device.new_stream().unwrap();
    assert_eq!(kind(end.wait()), Library);
}

#[test]
fn an_asynchronous_error_is_found_whether_or_not_the_kernel_ends_and_fails_the_member() {
    for ends in [false, true] {
        let [device] = devices(checked().check(false));
        let ([alone], stream, mut gate) = (group("alone", [&device]), device.new_stream().unwrap(), None);
        let enqueue = |_, ()| {
            gate = (!ends).then(|| hold(&stream));
            Ok(())
        };
        // SAFETY: the work uses no memory.
        let collective = unsafe { alone.member.launch(&stream, &CALL(), (), enqueue) }.unwrap();
        *alone.fabric.asynchronous_error.lock().unwrap() = Some(failure(Library));
        assert_eq!([kind(stream.synchronize()), kind(alone.all_reduce(&stream))], [Library; 2]);
        assert_eq!(collective.has_ended(), ends);
    }
}

#[test]
fn a_device_has_a_pending_collective_until_its_work_has_ended() {
    everywhere(|rig| {
        let devices = [rig.device(0), rig.device(1)];
        let (pair, streams) =
            (group("pair", devices.each_ref()), devices.each_ref().map(|d| d.new_stream().unwrap()));
        let _other_work = hold(&devices[1].new_stream().unwrap());
        pair[0].all_reduce(&streams[0]).unwrap();
        assert_eq!(devices.each_ref().map(Device::has_pending_collective), [true, false]);
        pair[1].all_reduce(&streams[1]).unwrap();
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
        assert_eq!(devices.each_ref().map(Device::has_pending_collective), [false; 2]);
    });
}

#[test]
fn a_collective_that_cannot_be_queued_is_refused_and_is_not_pending() {
    let [device, other] = devices(checked());
    let ([alone], stream) = (group("alone", [&device]), device.new_stream().unwrap());
    assert!(refusal(alone.all_reduce(&other.new_stream().unwrap())).contains("a stream of its device"));
    assert!(refusal(alone.exchange(&stream, &[(0, 5)])).contains("names rank 5"));
    assert!(refusal(alone.exchange(&stream, &[])).contains("no operation"));
    assert!(refusal(device.capture(|stream| alone.exchange(stream, &[(0, 0)]))).contains("a collective"));
    let _busy = hold(&stream);
    // SAFETY: it queues nothing.
    let launched = unsafe { alone.member.launch(&stream, &CALL(), (), |_, ()| Err(failure(Library))) };
    assert_eq!(kind(launched), Library);
    assert!(!device.has_pending_collective());
}

fn read_dump(folder: &Path) -> Value {
    let files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 1, "{files:?}");
    let text = std::fs::read_to_string(&files[0]).unwrap();
    assert!(text.starts_with(r#"{"format":"clearway-hang-dump","version":1,"#), "{text}");
    serde_json::from_str(&text).unwrap()
}

fn fields(list: &Value, names: &[&str]) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| Value::from_iter(names.iter().map(|&name| item[name].clone())))
        .collect()
}

#[test]
fn a_timeout_writes_the_groups_the_unfinished_collectives_and_the_waits() {
    let folder = tempfile::tempdir().unwrap();
    let devices = devices::<2>(checked().check(false).dump_dir(folder.path().join("Dumps")));
    let [a, b] = ["A", "B"].map(|name| group(name, devices.each_ref()));
    let streams = devices.each_ref().map(|device| device.new_stream().unwrap());
    _ = [0, 1].map(|rank| a[rank].all_reduce(&streams[rank]).unwrap());
    let (_, line) = ([&a[0], &b[0]].map(|group| group.all_reduce(&streams[0]).unwrap()), line!());
    streams[1].synchronize().unwrap();
    let [waited, _] = ranks(|thread| {
        if thread == 0 {
            return streams[0].synchronize();
        }
        let is_ready = |dump: Value| dump["waits"][0]["behind"][0]["sequence"] == 2;
        while !is_ready(read_dump(devices[0].interop().write_hang_dump("asked")?.unwrap().parent().unwrap()))
        {
        }
        a[0].member.fail(failure(Timeout));
        Ok(())
    });
    assert_eq!(kind(waited), Timeout);

    let dump = read_dump(&folder.path().join("Dumps"));
    assert_eq!(
        fields(&json!([dump]), &["pid", "ranks", "world_size"]),
        json!([[std::process::id(), [0, 1], 2]])
    );
    assert_eq!(
        fields(&dump["groups"], &["name", "rank", "enqueued", "completed"]),
        json!([["A", 0, 2, 1], ["A", 1, 1, 1], ["B", 0, 1, 0], ["B", 1, 0, 0]])
    );
    let site = format!("{}:{line}", file!());
    assert_eq!(
        fields(&dump["collectives"], &["group", "sequence", "operation", "elements", "element_type", "site"]),
        json!([["A", 2, "all_reduce", 1, "u32", site], ["B", 1, "all_reduce", 1, "u32", site]])
    );
    assert_eq!(
        fields(&dump["collectives"][1]["behind"], &["group", "rank", "sequence"]),
        json!([["A", 0, 2]])
    );
    assert_eq!(fields(&dump["waits"], &["thread", "rank", "kind"]), json!([["rank 0", 0, "stream"]]));
    assert_eq!(fields(&dump["waits"][0]["behind"], &["group", "sequence"]), json!([["A", 2], ["B", 1]]));

    // A later dump does not take the failed collective for a finished one.
    devices[0].interop().write_hang_dump("later").unwrap();
    assert_eq!(read_dump(&folder.path().join("Dumps"))["groups"][0]["completed"], 1);
    [&a[0], &b[0]]
        .iter()
        .for_each(|group| clearway::interop::Supervisor::abort(&*group.fabric, &failure(Timeout)));
}

#[test]
fn the_dump_is_written_unasked_by_a_timeout_and_by_a_deadlock() {
    for cause in ["of group \"fabric\" failed: Timeout", "has not ended after", "deadlock among"] {
        let folder = tempfile::tempdir().unwrap();
        let devices = devices::<2>(checked().dump_dir(folder.path()));
        let (mut pair, [first, second]) =
            (group("pair", devices.each_ref()), devices.map(|d| d.new_stream().unwrap()));
        match &cause[..2] {
            "of" => pair[0].timeout = Duration::from_millis(10),
            "de" => _ = [pair[0].all_reduce(&first), pair[1].all_reduce(&second)],
            _ => {}
        }
        pair[0].all_reduce(&first).unwrap();
        match &cause[..2] {
            "of" => assert_eq!(kind(first.synchronize()), Timeout),
            "de" => drop(deadlock(first.synchronize())),
            _ => assert!(matches!(first.synchronize_timeout(Duration::ZERO), Err(Error::Timeout { .. }))),
        }
        let dump = read_dump(folder.path());
        assert!(dump["reason"].as_str().unwrap().contains(cause), "{dump}");
        _ = pair[1].all_reduce(&second);
    }
}

#[test]
fn no_thread_learns_of_a_timeout_before_the_dump_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let [device] = devices(checked().dump_dir(folder.path()));
    let ([alone], start) = (group("alone", [&device]), std::sync::Barrier::new(2));
    // So long a reason keeps the first thread writing while the second arrives.
    let error = Error::from(clearway::CollectiveError::new(Timeout, "alone", "meeting", "-".repeat(2 << 20)));
    ranks::<2, _>(|_| {
        start.wait();
        alone.member.fail(error.clone());
        let mut files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        assert!(files.any(|file| file.extension().unwrap() == "json"));
    });
}

#[test]
fn a_dump_that_cannot_be_written_is_an_error_and_none_is_written_without_a_folder() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let ([blocked], [plain]) = (devices(checked().dump_dir(file.path())), devices(checked()));
    assert!(
        blocked.interop().write_hang_dump("asked").unwrap_err().to_string().contains("cannot be written")
    );
    assert_eq!(plain.interop().write_hang_dump("asked").unwrap(), None);
}
