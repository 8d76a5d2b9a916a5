//! Pages shared between processes, on the host and on both stand-ins.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Arc;

use clearway_conformance::{Rig, Span};
use clearway_driver::host::{Host, HostConfig};
use clearway_driver::{Backend, ErrorKind, RawPage};
use clearway_testkit::{PATIENCE, StandIn, Switches};
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

/// Names the backend on which a child process imports the descriptor that arrives on its input.
const IMPORTER: &str = "PAGE_TEST_IMPORTER";
const BYTES: u64 = 4 << 20;

/// A backend that shares no state with any other, as if in a process of its own.
struct Process {
    rig: Rig,
    live_imports: Box<dyn Fn() -> u64>,
}

impl Process {
    fn new(name: &str) -> Self {
        Self::with(name, Switches::default())
    }

    fn with(name: &str, switches: Switches) -> Self {
        if name == "host" {
            let host = Arc::new(Host::new(HostConfig { seed: Some(0), ..HostConfig::default() }).unwrap());
            return Self::on(&*host.clone(), move || host.counters(0).live_imports);
        }
        let stand_in = if name == "cuda" { StandIn::with(switches) } else { StandIn::hip_with(switches) };
        if name == "hip_7_0" {
            stand_in.set_hip_version(70_051_831);
        }
        Self::on(&*stand_in.backend(), move || stand_in.counter(0, "live_imports"))
    }

    fn on(backend: &dyn Backend, live_imports: impl Fn() -> u64 + 'static) -> Self {
        Self { rig: Rig::open(backend, 0), live_imports: Box::new(live_imports) }
    }

    fn free_bytes(&self) -> u64 {
        self.rig.device.memory_info().unwrap().free_bytes
    }

    fn create(&self) -> Mapped<'_> {
        self.map(self.rig.device.create_page(BYTES).unwrap())
    }

    fn import(&self, descriptor: impl AsFd) -> Mapped<'_> {
        self.map(self.rig.device.import_page(descriptor.as_fd(), BYTES).unwrap())
    }

    fn map(&self, page: RawPage) -> Mapped<'_> {
        let (rig, address) = (&self.rig, self.rig.device.reserve_addresses(BYTES).unwrap());
        // SAFETY: the page is live and the reservation is new. Both last as long as the result.
        unsafe {
            rig.device.map(address, BYTES, page).unwrap();
            rig.device.set_access(address, BYTES, &[]).unwrap();
            Mapped { rig, page, span: rig.span(address, BYTES) }
        }
    }
}

/// A mapped page with a word at its end. Dropping it unmaps and releases the page.
struct Mapped<'r> {
    rig: &'r Rig,
    page: RawPage,
    span: Span<'r>,
}

impl Mapped<'_> {
    fn write(&self, word: &[u8; 4]) {
        self.rig.default_stream().write(self.span.part(BYTES - 4, 4), word);
    }

    fn read(&self) -> Vec<u8> {
        self.rig.default_stream().read(self.span.part(BYTES - 4, 4))
    }

    fn export(&self) -> clearway_driver::Result<OwnedFd> {
        // SAFETY: the page is live until this value is dropped.
        unsafe { self.rig.device.export_page(self.page) }
    }
}

impl Drop for Mapped<'_> {
    fn drop(&mut self) {
        let (device, address) = (&self.rig.device, self.span.address());
        // SAFETY: the page and the range are this value's own, and every copy has ended.
        unsafe {
            device.unmap(address, BYTES).unwrap();
            device.free_addresses(address, BYTES).unwrap();
            device.release_page(self.page).unwrap();
        }
    }
}

fn send(socket: &UnixStream, descriptor: BorrowedFd<'_>) {
    let (mut space, descriptors) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
}

fn receive(socket: &UnixStream) -> OwnedFd {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty()).unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else {
        panic!("no descriptor arrived");
    };
    descriptors.next().unwrap()
}

fn another_process_shares_a_page_and_keeps_it_after_the_exporter(name: &str) {
    if std::env::var(IMPORTER).is_ok() {
        let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        let importer = Process::new(name);
        let page = importer.import(receive(&socket));
        assert_eq!(page.read(), b"ping");
        page.write(b"pong");
        socket.write_all(&[0]).unwrap();
        socket.read_exact(&mut [0]).unwrap();
        return assert_eq!(page.read(), b"last");
    }
    let (mut socket, theirs) = UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let exporter = Process::new(name);
    let (_earlier, page) = (exporter.create(), exporter.create());
    page.write(b"ping");
    send(&socket, page.export().unwrap().as_fd());
    let child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &format!("{name}::another_process_shares_a_page_and_keeps_it_after_the_exporter")])
        .env(IMPORTER, name)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let answer = socket.read_exact(&mut [0]).map(|()| page.read());
    page.write(b"last");
    drop(page);
    let told = socket.write_all(&[0]);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert_eq!(told.and(answer).unwrap(), b"pong");
}

fn an_import_is_counted_and_takes_none_of_the_budget(name: &str) {
    let (exporter, importer) = (Process::new(name), Process::new(name));
    let (page, free) = (exporter.create(), importer.free_bytes());
    let imports = [(); 2].map(|()| importer.import(page.export().unwrap()));
    assert_eq!((importer.free_bytes(), (importer.live_imports)()), (free, 2));
    drop(imports);
    assert_eq!((importer.free_bytes(), (importer.live_imports)()), (free, 0));
}

fn an_importer_that_leaves_takes_nothing_from_the_others(name: &str) {
    let (exporter, importer) = (Process::new(name), Process::new(name));
    let (neighbour, page) = (exporter.create(), exporter.create());
    neighbour.export().unwrap();
    page.write(b"kept");
    drop(importer.import(page.export().unwrap()));
    assert_eq!(page.read(), b"kept");
    let [first, second] = [(); 2].map(|()| importer.import(page.export().unwrap()));
    drop((page, first));
    assert_eq!(second.read(), b"kept");
}

fn a_descriptor_alone_keeps_the_memory(name: &str) {
    let (exporter, importer) = (Process::new(name), Process::new(name));
    let page = exporter.create();
    page.write(b"kept");
    let descriptor = page.export().unwrap();
    assert_eq!(fcntl_getfd(&descriptor), Ok(FdFlags::CLOEXEC));
    drop(page);
    drop(importer.import(&descriptor));
    assert_eq!(importer.import(descriptor).read(), b"kept");
}

fn the_last_holder_gives_the_ram_back(name: &str) {
    // A child that another test is starting would hold our descriptors too, so this runs alone.
    if std::env::var(IMPORTER).is_err() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", &format!("{name}::the_last_holder_gives_the_ram_back")]).env(IMPORTER, name);
        let output = alone.output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    let (exporter, importer) = (Process::new(name), Process::new(name));
    let file = File::from(exporter.create().export().unwrap());
    for exporter_first in [false, true] {
        let page = exporter.create();
        page.write(b"used");
        let import = importer.import(page.export().unwrap());
        let (first, last) = if exporter_first { (page, import) } else { (import, page) };
        drop(first);
        assert_ne!(file.metadata().unwrap().blocks(), 0);
        drop(last);
        assert_eq!(file.metadata().unwrap().blocks(), 0);
    }
}

fn a_wrong_size_or_a_second_hand_export_is_an_error(name: &str) {
    let (exporter, importer) = (Process::new(name), Process::new(name));
    let (descriptor, device) = (exporter.create().export().unwrap(), &importer.rig.device);
    for bytes in [0, BYTES + 1] {
        assert_eq!(device.import_page(descriptor.as_fd(), bytes).unwrap_err().kind, ErrorKind::Invalid);
    }
    if name == "host" {
        assert_eq!(device.import_page(descriptor.as_fd(), 2 * BYTES).unwrap_err().kind, ErrorKind::Invalid);
    }
    assert_eq!(importer.import(descriptor).export().unwrap_err().kind, ErrorKind::Invalid);
    assert_eq!((importer.live_imports)(), 0);
}

macro_rules! on_each {
    ($($backend:ident)*: $tests:tt) => { $(on_each!($backend $tests);)* };
    ($backend:ident [$($test:ident)*]) => {
        mod $backend {
            $(#[test]
            fn $test() {
                super::$test(stringify!($backend));
            })*
        }
    };
}

on_each!(host cuda hip hip_7_0: [
    another_process_shares_a_page_and_keeps_it_after_the_exporter
    an_import_is_counted_and_takes_none_of_the_budget
    an_importer_that_leaves_takes_nothing_from_the_others
    a_descriptor_alone_keeps_the_memory
    the_last_holder_gives_the_ram_back
    a_wrong_size_or_a_second_hand_export_is_an_error
]);

#[test]
fn only_the_host_imports_a_page_of_its_own_process() {
    for (name, refusal) in
        [("host", None), ("cuda", Some(ErrorKind::Invalid)), ("hip", Some(ErrorKind::Invalid))]
    {
        let process = Process::new(name);
        let imported = process.rig.device.import_page(process.create().export().unwrap().as_fd(), BYTES);
        assert_eq!(imported.err().map(|error| error.kind), refusal);
    }
}

#[test]
fn without_real_memory_an_imported_page_reads_as_zeros() {
    for name in ["cuda", "hip"] {
        let [exporter, importer] =
            [(); 2].map(|()| Process::with(name, Switches { sharing: true, ..Switches::plain() }));
        let page = exporter.create();
        page.write(b"lost");
        let import = importer.import(page.export().unwrap());
        assert_eq!((import.read(), (importer.live_imports)()), (vec![0; 4], 1));
    }
}

#[test]
fn a_library_that_cannot_share_pages_says_why_and_still_maps_them() {
    let off = Switches { sharing: false, ..Switches::default() };
    let hiding = |hidden_symbols| Switches { hidden_symbols, ..Switches::default() };
    for (name, switches, cause) in [
        ("cuda", off.clone(), "NOT_SUPPORTED"),
        ("hip", off, "NotSupported"),
        ("cuda", hiding(&["cuMemImportFromShareableHandle"]), "no cuMemImportFromShareableHandle"),
        ("hip", hiding(&["hipMemExportToShareableHandle"]), "no hipMemExportToShareableHandle"),
    ] {
        let (descriptor, process) =
            (Process::new(name).create().export().unwrap(), Process::with(name, switches));
        let (page, imported) = (process.create(), process.rig.device.import_page(descriptor.as_fd(), BYTES));
        for error in [page.export().unwrap_err(), imported.unwrap_err()] {
            assert!(error.kind == ErrorKind::Unsupported && error.message.contains(cause), "{error}");
        }
        page.write(b"fine");
        assert_eq!(page.read(), b"fine");
    }
}
