//! The end of the process, at which vendors' libraries tear themselves down.

use std::process::Command;
use std::sync::Mutex;

use clearway::MemoryMode;
use clearway_testkit::Gate;

use crate::rig::{A_WHILE, Driver, GIB, Rig, hold};

static GATE: Mutex<Option<Gate>> = Mutex::new(None);

unsafe extern "C" {
    safe fn atexit(function: extern "C" fn()) -> std::ffi::c_int;
}

/// A library's own exit handler, during which the work that a destructor was queued behind comes to its end.
extern "C" fn tear_down() {
    GATE.lock().unwrap().take();
    std::thread::sleep(10 * A_WHILE);
}

#[test]
fn no_handle_is_destroyed_once_a_library_that_came_after_the_device_is_being_torn_down() {
    const CHILD: &str = "IS_THE_PROCESS_THAT_EXITS";
    if std::env::var_os(CHILD).is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let name = std::thread::current().name().unwrap().to_owned();
        let output = child.args(["--exact", &name]).env(CHILD, "1").output().unwrap();
        return assert_eq!(output.status.code(), Some(7), "{output:?}");
    }
    let rig = Rig::new(Driver::host(GIB, None), MemoryMode::Mapped, |builder| builder);
    let [stream] = rig.streams();
    atexit(tear_down);
    *GATE.lock().unwrap() = Some(hold(&stream));
    rig.device(0).interop().reaper().when_idle(|| std::process::abort());
    std::process::exit(7);
}
