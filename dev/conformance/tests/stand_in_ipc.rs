//! The CUDA stand-in's IPC calls that a framework makes itself. Each copy counts as a process.

use std::ffi::{c_int, c_uint};

use clearway_conformance::Rig;
use clearway_driver::{IpcHandle, RawEvent};
use clearway_testkit::{PATIENCE, StandIn, Switches};

const NO_TIMING: c_uint = 2;
const INTERPROCESS: c_uint = 4;

/// An event and the rest of its process. The event is never destroyed.
struct Holder {
    stand_in: StandIn,
    rig: Rig,
    event: RawEvent,
}

impl Holder {
    fn new(switches: &Switches, flags: c_uint) -> Self {
        type Create = unsafe extern "C" fn(*mut usize, c_uint) -> c_int;
        let (stand_in, mut event) = (StandIn::with(switches.clone()), 0);
        // SAFETY: that is its signature, and it writes a local.
        let status = unsafe { stand_in.symbol::<Create>("cudaEventCreateWithFlags")(&mut event, flags) };
        assert_eq!(status, 0);
        Self { rig: Rig::open(&*stand_in.backend(), 0), stand_in, event: RawEvent(event) }
    }

    fn export(&self) -> Result<IpcHandle, c_int> {
        type Get = unsafe extern "C" fn(*mut IpcHandle, usize) -> c_int;
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: that is its signature, the event is live, and it writes a local.
        match unsafe { self.stand_in.symbol::<Get>("cudaIpcGetEventHandle")(&mut handle, self.event.0) } {
            0 => Ok(handle),
            status => Err(status),
        }
    }

    /// Holds the handle's event from now on, and gives the status.
    fn open(&mut self, handle: IpcHandle) -> c_int {
        type Open = unsafe extern "C" fn(*mut usize, IpcHandle) -> c_int;
        // SAFETY: that is its signature. It checks the handle, and writes a field of ours.
        unsafe { self.stand_in.symbol::<Open>("cudaIpcOpenEventHandle")(&mut self.event.0, handle) }
    }
}

/// Checks that what `recorder` records behind a gate holds `waiter` back, once `link` has been called.
fn assert_holds_back(recorder: &Holder, waiter: &mut Holder, link: impl FnOnce(&mut Holder)) {
    let busy = recorder.rig.stream();
    let gate = busy.gate();
    // SAFETY: the event is never destroyed, and the stream is the rig's.
    unsafe { recorder.rig.device.record_event(recorder.event, busy.raw()) }.unwrap();
    link(waiter);
    let (device, event, stream) = (&waiter.rig.device, waiter.event, waiter.rig.stream());
    // SAFETY: as above.
    unsafe {
        device.stream_wait_event(stream.raw(), event).unwrap();
        assert!(stream.record().is_held_back());
        assert_eq!(device.query_event(event), Ok(false));
        gate.open();
        assert_eq!(device.wait_event(event, Some(PATIENCE)), Ok(true));
    }
    stream.finish();
}

#[test]
fn a_shared_event_holds_back_one_process_until_the_others_work_ends() {
    for switches in [Switches::default(), Switches { sharing: true, ..Switches::plain() }] {
        let [mut creator, mut importer] = [(); 2].map(|()| Holder::new(&switches, INTERPROCESS | NO_TIMING));
        assert_holds_back(&creator, &mut importer, |it| assert_eq!(it.open(creator.export().unwrap()), 0));
        assert_holds_back(&creator, &mut importer, |_| ());
        assert_holds_back(&importer, &mut creator, |_| ());
    }
}

#[test]
fn only_an_interprocess_event_is_shared_and_only_with_another_process() {
    let on = Switches::default();
    assert_eq!(Holder::new(&Switches::plain(), INTERPROCESS | NO_TIMING).export(), Err(801));
    assert_eq!(Holder::new(&on, NO_TIMING).export(), Err(400));
    let mut holder = Holder::new(&on, INTERPROCESS | NO_TIMING);
    assert_eq!([holder.export().unwrap(), IpcHandle([0; 64])].map(|handle| holder.open(handle)), [201, 1]);
}

#[test]
fn the_runtime_and_the_driver_take_each_others_memory_handles() {
    type Get = unsafe extern "C" fn(*mut IpcHandle, u64) -> c_int;
    type Open = unsafe extern "C" fn(*mut u64, IpcHandle, c_uint) -> c_int;
    type Close = unsafe extern "C" fn(u64) -> c_int;
    let [exporter, importer] = [(); 2].map(|()| StandIn::new());
    let [ours, theirs] = [&exporter, &importer].map(|stand_in| Rig::open(&*stand_in.backend(), 0));
    let (span, mut handle, mut address) = (ours.memory(4), IpcHandle([0; 64]), 0);
    ours.stream().write(span, b"ping");
    // SAFETY: those are their signatures, they write locals, and the import is closed after its last use.
    unsafe {
        assert_eq!(exporter.symbol::<Get>("cudaIpcGetMemHandle")(&mut handle, span.address()), 0);
        assert_eq!(ours.device.export_memory(span.address()), Ok(handle));
        assert_eq!(importer.symbol::<Open>("cudaIpcOpenMemHandle")(&mut address, handle, 1), 0);
        assert_eq!(theirs.stream().read(theirs.span(address, 4)), b"ping");
        assert_eq!(importer.symbol::<Close>("cudaIpcCloseMemHandle")(address), 0);
    }
    assert_eq!(importer.counter(0, "live_imports"), 0);
}
