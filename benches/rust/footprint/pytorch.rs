//! What PyTorch's allocator reserves for some requests, by the models that `clearway replay` uses.
//!
//! If `PEER_LIBRARY` names a build of `benches/peer/peer_alloc.cpp`, the real allocator gets the requests too, on
//! the stand-in driver, and must agree. It is set up once in a process, so each run is a child of its own.

#[path = "../../../crates/clearway-trace/tests/support/mod.rs"]
mod support;

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::io::Write;
use std::process::{Command, Stdio};

use clearway_trace::{Policy, PyTorchOptions, Snapshot, Workload};
use libloading::Library;

use crate::{Result, against};

/// The one argument of a child.
pub(crate) const CHILD_FLAG: &str = "--serve-pytorch";
pub(crate) const HEADER: [&str; 2] = ["PyTorch, native", "PyTorch, expandable"];

const LIBRARY: &str = "PEER_LIBRARY";
const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../nullgpu/run");
/// 1 TiB, so that PyTorch never empties its cache to make room.
const CAPACITY_MIB: u64 = 1 << 20;

/// A block's name, with its bytes and its stream's name to allocate it, or with neither to free it.
pub(crate) type Request = (u64, Option<(u64, u64)>);

pub(crate) fn is_available() -> bool {
    std::env::var_os(LIBRARY).is_some()
}

/// The cells under [`HEADER`].
pub(crate) fn cells(requests: &[Request], least_bytes: u64, unit_bytes: u64) -> Result<[String; 2]> {
    let snapshot = as_snapshot(requests)?;
    let workload = Workload::new(snapshot.devices().first().ok_or("there are no requests")?)?;
    let cell = |policy: fn(PyTorchOptions) -> Policy, setting| -> Result<String> {
        let outcome = workload.replay(&policy(PyTorchOptions::default()), Some(CAPACITY_MIB << 20))?;
        if outcome.refusal.is_some() {
            return Err(format!("the requests do not fit {CAPACITY_MIB} MiB with {setting}").into());
        }
        let bytes = outcome.peak_reserved_bytes;
        match is_available().then(|| real_peak_reserved(requests, setting)).transpose()? {
            Some(real_bytes) if real_bytes != bytes => {
                Err(format!("with {setting}, PyTorch reserves {real_bytes} bytes and its model {bytes}")
                    .into())
            }
            _ => Ok(against(bytes, least_bytes, unit_bytes)),
        }
    };
    Ok([
        cell(Policy::PyTorch, "expandable_segments:False")?,
        cell(Policy::PyTorchExpandable, "expandable_segments:True")?,
    ])
}

/// A history of the bare requests, which ends by freeing what they leave live.
fn as_snapshot(requests: &[Request]) -> Result<Snapshot> {
    let (mut events, mut live) = (Vec::new(), HashMap::new());
    let free = |name, (bytes, stream)| support::event("free_completed", name, bytes, stream);
    for &(name, request) in requests {
        if let Some((bytes, stream)) = request {
            live.insert(name, (bytes, stream));
            events.push(support::event("alloc", name, bytes, stream));
        } else {
            events.extend(live.remove(&name).map(|block| free(name, block)));
        }
    }
    events.extend(live.into_iter().map(|(name, block)| free(name, block)));
    Ok(Snapshot::read(&support::pickle(&support::snapshot(&[], &[&events]))[..])?)
}

fn real_peak_reserved(requests: &[Request], setting: &str) -> Result<u64> {
    let requests = serde_json::to_vec(requests)?;
    let mut command = Command::new(STAND_IN);
    for (name, _) in std::env::vars_os() {
        if ["PYTORCH_", "NULLGPU_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    let mut child = command
        .arg(std::env::current_exe()?)
        .arg(CHILD_FLAG)
        .env("PYTORCH_ALLOC_CONF", setting)
        .env("NULLGPU_MEMORY_MIB", CAPACITY_MIB.to_string())
        // Choosing a handle to share takes a table that only the whole of PyTorch sets up. No size depends on it.
        .env("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC", "0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| {
            format!("cannot run {STAND_IN}: {error}. Build the benchmark again in its checkout")
        })?;
    let written = child.stdin.take().expect("it is piped").write_all(&requests);
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err(format!("PyTorch's allocator failed ({}). See the message above", output.status).into());
    }
    written?;
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

/// The child: plays the requests on standard input, and returns the most bytes that the driver gave out.
pub(crate) fn serve() -> Result<u64> {
    let requests: Vec<Request> = serde_json::from_reader(std::io::stdin().lock())?;
    let path = std::env::var_os(LIBRARY).unwrap_or_default();
    let advice = format!("Set {LIBRARY} to what `benches/peer/peer_build.py peer_alloc` prints");
    // SAFETY: both libraries are our own, have these signatures, and are never unloaded. Device 0 exists,
    // each stream comes from the driver, and each block is freed once, as it leaves `live`.
    unsafe {
        let peer = Library::new(&path).map_err(|_| format!("cannot load {}. {advice}", path.display()))?;
        let (peer, driver) = (Box::leak(Box::new(peer)), Box::leak(Box::new(Library::new("libcuda.so.1")?)));
        let init = peer.get::<unsafe extern "C" fn() -> c_int>("peer_init")?;
        let alloc = peer.get::<unsafe extern "C" fn(usize, c_int, usize) -> *mut c_void>("peer_alloc")?;
        let free = peer.get::<unsafe extern "C" fn(*mut c_void) -> c_int>("peer_free")?;
        let new_stream = driver.get::<unsafe extern "C" fn(&mut usize) -> c_int>("cudaStreamCreate")?;
        let counter = driver.get::<unsafe extern "C" fn(c_int, *const c_char) -> u64>("nullgpu_counter")?;
        if init() == 0 {
            return Err(format!("PyTorch finds no device. {advice}").into());
        }

        let (mut streams, mut live) = (HashMap::new(), HashMap::new());
        for (index, (name, request)) in requests.into_iter().enumerate() {
            let served = match request {
                Some((0, _)) => true,
                Some((bytes, stream)) => {
                    let stream = streams.entry(stream).or_insert(0);
                    let has_stream = *stream != 0 || new_stream(stream) == 0;
                    let block = alloc(bytes as usize, 0, *stream);
                    live.insert(name, block);
                    has_stream && !block.is_null()
                }
                None => live.remove(&name).is_none_or(|block| free(block) == 0),
            };
            if !served {
                return Err(
                    format!("request {index} was refused. Check that it fits {CAPACITY_MIB} MiB").into()
                );
            }
        }
        Ok(counter(0, c"peak_bytes_in_use".as_ptr()))
    }
}
