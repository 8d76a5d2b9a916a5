//! Memory shared between processes, on the host and on both stand-ins.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use clearway_conformance::Rig;
use clearway_conformance::cases::assert_invalidates;
use clearway_driver::host::{Host, HostConfig};
use clearway_driver::{Backend, ErrorKind, IpcHandle};
use clearway_testkit::StandIn;

/// Names the backend on which a child process imports the handle on its input.
const IMPORTER: &str = "IPC_TEST_IMPORTER";
const BYTES: u64 = (2 << 20) + 3;

fn host() -> Host {
    Host::new(HostConfig { seed: Some(0), ..HostConfig::default() }).unwrap()
}

fn backend(name: &str) -> Arc<dyn Backend> {
    match name {
        "cuda" => StandIn::new().backend(),
        "hip" => StandIn::hip().backend(),
        _ => Arc::new(host()),
    }
}

/// Checks what the exporter wrote at the end of the memory, and answers at its start.
fn answer(rig: &Rig, handle: &IpcHandle) {
    let free_bytes = || rig.device.memory_info().unwrap().free_bytes;
    let (stream, before, address) = (rig.stream(), free_bytes(), rig.device.import_memory(handle).unwrap());
    assert_eq!(free_bytes(), before);
    // SAFETY: the exporter waits meanwhile, and the import is closed after its last use.
    unsafe {
        let span = rig.span(address, BYTES);
        assert_eq!(stream.read(span.part(BYTES - 4, 4)), b"ping");
        stream.write(span.part(0, 4), b"pong");
        assert_invalidates(rig, stream, || rig.device.close_import(address));
        assert_eq!(rig.device.free(address).unwrap_err().kind, ErrorKind::Invalid);
        rig.device.close_import(address).unwrap();
        assert_eq!(rig.device.close_import(address).unwrap_err().kind, ErrorKind::Invalid);
    }
}

/// Exports memory with a message in it, and checks that `importer` answers.
fn ask(rig: &Rig, importer: impl FnOnce(IpcHandle)) {
    let (stream, _earlier, span) = (rig.stream(), rig.memory(100), rig.memory(BYTES));
    stream.write(span.part(BYTES - 4, 4), b"ping");
    // SAFETY: it is the start of an allocation, which the rig frees after the importer has returned.
    importer(unsafe { rig.device.export_memory(span.address()) }.unwrap());
    assert_eq!(stream.read(span.part(0, 4)), b"pong");
}

#[test]
fn another_process_reads_and_writes_exported_memory() {
    if let Ok(name) = std::env::var(IMPORTER) {
        let mut handle = IpcHandle([0; 64]);
        std::io::stdin().read_exact(&mut handle.0).unwrap();
        return answer(&Rig::open(&*backend(&name), 0), &handle);
    }
    for name in ["host", "cuda", "hip"] {
        ask(&Rig::open(&*backend(name), 0), |handle| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["--exact", "another_process_reads_and_writes_exported_memory"]).env(IMPORTER, name);
            let mut child = child.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdin.take().unwrap().write_all(&handle.0).unwrap();
            let output = child.wait_with_output().unwrap();
            assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stdout));
        });
    }
}

#[test]
fn only_the_host_imports_from_its_own_process() {
    let host = host();
    let rig = Rig::open(&host, 0);
    ask(&rig, |handle| answer(&rig, &handle));
    assert_eq!(host.counters(0).live_imports, 0);
    for name in ["cuda", "hip"] {
        let rig = Rig::open(&*backend(name), 0);
        ask(&rig, |handle| {
            assert_eq!(rig.device.import_memory(&handle).unwrap_err().kind, ErrorKind::Invalid);
            answer(&Rig::open(&*backend(name), 0), &handle);
        });
    }
}

#[test]
fn a_damaged_or_stale_host_handle_is_an_error() {
    let device = host().open(0).unwrap();
    let [freed, kept] = [(); 2].map(|()| device.allocate(4096).unwrap());
    // SAFETY: each is the start of an allocation, and nothing uses or imports the one that is freed.
    let (stale, handle) = unsafe {
        let stale = device.export_memory(freed).unwrap();
        device.free(freed).unwrap();
        let handle = device.export_memory(kept).unwrap();
        assert_eq!(device.export_memory(kept), Ok(handle));
        (stale, handle)
    };
    // The first word is the process, which stays this one. The last two are unused.
    let damaged = (8..48).map(|index| {
        let mut handle = handle;
        handle.0[index] ^= 0x40;
        handle
    });
    for bad in damaged.chain([stale]) {
        assert_eq!(device.import_memory(&bad).unwrap_err().kind, ErrorKind::Invalid, "{bad:?}");
    }
    device.import_memory(&handle).unwrap();
}
