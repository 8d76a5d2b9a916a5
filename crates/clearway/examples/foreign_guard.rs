//! Two ways in which a library that ignores its caller's stream goes wrong, and the cure for each.
//!
//! It needs no GPU. The first half runs on the host backend in a hostile order. The second runs on the
//! stand-in CUDA driver and MAGMA, which a C compiler builds on first use.

use std::error::Error;
use std::ffi::c_int;

use clearway::{Backend, Buffer, Guard, Runtime, Stream};
use clearway_testkit::{Gate, StandIn};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RUNS: u64 = 20;

/// Keeps a stream busy until the gate is dropped.
fn keep_busy(stream: &Stream) -> Result<Gate> {
    let gate = Gate::new();
    let wait = gate.host_function();
    stream.run((), |()| wait())?;
    Ok(gate)
}

/// A library's solver, which knows only the default stream. It replaces `b` with the solution of
/// `2x + y = b[0]` and `x + 3y = b[1]`.
///
/// # Safety
/// `b` is two numbers on a host device, which nothing else uses while the queued work runs.
unsafe fn legacy_solve(default_stream: &Stream, b: *mut f64) -> clearway::Result<()> {
    let address = b.expose_provenance();
    default_stream.run((), move |()| {
        // SAFETY: as the caller says.
        let b = unsafe { &mut *std::ptr::with_exposed_provenance_mut::<[f64; 2]>(address) };
        *b = [(3.0 * b[0] - b[1]) / 5.0, (2.0 * b[1] - b[0]) / 5.0];
    })
}

/// Whether the solver's answer is right, when its input is late. A third stream is busy from start to end.
fn solves(seed: u64, guarded: bool) -> Result<bool> {
    let device = Runtime::builder().backend(Backend::Host).host_seed(seed).build()?.device(0)?;
    let (stream, third, default_stream) =
        (device.new_stream()?, device.new_stream()?, device.default_stream());
    let _busy = keep_busy(&third)?;
    let producing = keep_busy(&stream)?;
    let mut b = stream.upload(&[4.0, 7.0])?;
    if guarded {
        let guard = Guard::new("legacy_solve");
        // SAFETY: the solver runs on the default stream, and the guard gives it `b` to itself.
        unsafe { stream.guarded(&guard, &mut b, |b| legacy_solve(&default_stream, b)) }??;
    } else {
        // SAFETY: this is the bug, as nothing orders the solver with the upload. But the gate holds
        // the upload until the solver has ended, and `b` outlives both.
        unsafe { legacy_solve(&default_stream, b.address() as *mut f64) }?;
        default_stream.synchronize()?;
    }
    drop(producing);
    let right = stream.download(&b)? == [1.0, 2.0];
    if third.is_idle()? {
        return Err("the third stream was waited for".into());
    }
    Ok(right)
}

/// The singular values of a 2 by 2 matrix in host memory, from `magma_dgesvd`.
fn singular_values(magma: &StandIn, a: &mut [f64]) -> [f64; 2] {
    type Array = *mut f64;
    type Int = c_int;
    #[rustfmt::skip]
    type Gesvd = unsafe extern "C" fn(
        Int, Int, Int, Int, Array, Int, Array, Array, Int, Array, Int, Array, Int, *mut Int,
    ) -> Int;
    const THIN: Int = 305;
    assert_eq!(a.len(), 4);
    let (mut values, mut u, mut vt, mut work, mut info) = ([0.0; 2], [0.0; 4], [0.0; 4], [0.0; 256], 0);
    let [a, s, u, vt, work] = [a, &mut values, &mut u, &mut vt, &mut work].map(<[f64]>::as_mut_ptr);
    // SAFETY: those are the signatures, and each array has the size that is given for it.
    unsafe {
        magma.symbol::<unsafe extern "C" fn() -> Int>("magma_init")();
        magma.symbol::<Gesvd>("magma_dgesvd")(THIN, THIN, 2, 2, a, 2, s, u, 2, vt, 2, work, 256, &mut info);
    }
    assert_eq!(info, 0);
    values
}

/// A copy with no stream, which follows the default stream and ignores non-blocking ones.
fn plain_copy(cuda: &StandIn, from: &Buffer<f64>) -> Vec<f64> {
    type Copy = unsafe extern "C" fn(*mut f64, u64, usize) -> c_int;
    let mut to = vec![0.0; from.len()];
    // SAFETY: that is its signature, and both arrays have this size. The pending write is held by a gate.
    let status =
        unsafe { cuda.symbol::<Copy>("cuMemcpyDtoH_v2")(to.as_mut_ptr(), from.address(), 8 * to.len()) };
    assert_eq!(status, 0);
    to
}

/// Whether the SVD of a matrix that a busy stream has yet to write is right.
fn decomposes(stand_in: &StandIn, stream: &Stream, staged: bool) -> Result<bool> {
    let mut a = stream.zeros(4)?;
    stream.synchronize()?;
    let busy = keep_busy(stream)?;
    stream.write(&mut a, &[0.0, 2.0, 3.0, 0.0])?;
    let values = if staged {
        // The stream goes on a moment after the staging has begun to wait for it.
        std::thread::spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            drop(busy);
        });
        stream.staged(&mut a, |a| singular_values(stand_in, a))?
    } else {
        let mut copy = plain_copy(stand_in, &a);
        drop(busy);
        singular_values(stand_in, &mut copy)
    };
    Ok(values == [3.0, 2.0])
}

/// Prints how many runs are right, and fails unless that is all of them or none, as `is_cured` says.
fn report(label: &str, is_cured: bool, run: impl Fn(u64) -> Result<bool>) -> Result<()> {
    let right = (0..RUNS).map(|seed| run(seed).map(u64::from)).sum::<Result<u64>>()?;
    println!("  {label:<18} right in {right:>2} of {RUNS} runs");
    let expected = if is_cured { RUNS } else { 0 };
    if right == expected { Ok(()) } else { Err(format!("{expected} runs should have been right").into()) }
}

fn main() -> Result<()> {
    println!("A solver on the default stream, with its input on another (host backend)");
    report("without the guard", false, |seed| solves(seed, false))?;
    report("with the guard", true, |seed| solves(seed, true))?;
    println!("  A third stream was busy throughout, and was never waited for.");

    println!("An SVD of a host array, with its input on a busy stream (stand-in CUDA and MAGMA)");
    let stand_in = StandIn::new();
    let stream = Runtime::builder().driver(stand_in.backend()).build()?.device(0)?.new_stream()?;
    stand_in.set_current_device(0);
    report("with a plain copy", false, |_| decomposes(&stand_in, &stream, false))?;
    report("with staging", true, |_| decomposes(&stand_in, &stream, true))
}

#[test]
fn each_call_is_always_wrong_when_bare_and_always_right_when_cured() -> Result<()> {
    main()
}
