//! MAGMA, which takes no stream, allocates for itself and waits for the device, behind the guard.
//!
//! **The call rule**, on which each unsafe block here leans: a routine has the signature that `symbols`
//! declares, its arrays keep the shape rule of [`Routines`], and it runs on blocking streams of its own.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use clearway::{Buffer, Device, Guard, Operands, PinnedBuffer, Pointers, Stream};
use clearway_driver::loader::{Function, Spec, Vendor};

use super::engine::{Routines, are_finite, loaded};
use super::symbols::{
    MAGMA_LOWER, MAGMA_NO_TRANSPOSE, MAGMA_STATUSES, MAGMA_THIN, MagmaRoutines, MagmaStart, Vectors,
};
use super::{Real, Svd, native};
use crate::{Error, Result};

static SPEC: Spec = Spec {
    name: "MAGMA",
    files: &["libmagma.so.2", "libmagma.so"],
    product: "MAGMA 2, built for this GPU with 32-bit integers",
};

type LastError = unsafe extern "C" fn() -> c_int;

struct Loaded {
    single: MagmaRoutines<f32>,
    double: MagmaRoutines<f64>,
    /// `None` if MAGMA holds a private copy of the vendor's runtime.
    last_error: Option<LastError>,
    /// `None` if it holds a private copy of the vendor's BLAS.
    vectors: Option<Vectors>,
}

/// One device's MAGMA, with one caller's deadline.
pub(super) struct Magma {
    loaded: Arc<Loaded>,
    timeout: Option<Duration>,
}

trait HasTable<T> {
    fn table(&self) -> &MagmaRoutines<T>;
}

impl HasTable<f32> for Magma {
    fn table(&self) -> &MagmaRoutines<f32> {
        &self.loaded.single
    }
}

impl HasTable<f64> for Magma {
    fn table(&self) -> &MagmaRoutines<f64> {
        &self.loaded.double
    }
}

/// Passes on an `info` that is about the matrix, and not about the call.
fn check(device: &Device, call: &'static str, info: c_int) -> Result<c_int> {
    let message = match MAGMA_STATUSES.iter().find(|((code, _), _)| *code == info) {
        _ if info >= 0 => return Ok(info),
        Some(((_, name), advice)) => format!("{name}. {advice}"),
        None => "look it up in magma_types.h, or use the native provider".to_owned(),
    };
    Err(Error::library(device, call, info, message))
}

fn load(device: &Device, vendor: Vendor) -> Result<Loaded> {
    let library = device.interop().load(&SPEC)?;
    let unfit = |why| {
        Error::Unsupported(format!("{} cannot use a MAGMA {why}. Install {}", device.name(), SPEC.product))
    };
    // SAFETY: it is MAGMA, and those are the signatures in it and in the runtime that it is linked to.
    let (start, single, double, mut runtimes) = unsafe {
        let runtimes =
            ["cudaGetLastError", "hipGetLastError"].map(|name| library.function::<LastError>(name).ok());
        let start = MagmaStart::find(&library, vendor)?;
        (start, MagmaRoutines::find(&library, 0)?, MagmaRoutines::find(&library, 0)?, runtimes)
    };
    let last_error = runtimes[vendor as usize].take().map(|function| function.pointer);
    if last_error.is_none() && runtimes.iter().any(Option::is_some) {
        return Err(unfit("that was built for another vendor"));
    }
    // No part of a version is negative, so a 64-bit integer overwrites both halves of its slot.
    let mut slots = [-1i64; 3];
    let [major, minor, micro] = slots.each_mut().map(|slot| std::ptr::from_mut(slot).cast());
    // SAFETY: each slot has room for an integer of either width.
    unsafe { (start.version.pointer)(major, minor, micro) };
    if u32::try_from(slots[0]).is_ok() {
        return Err(unfit("with 64-bit integers"));
    }
    // SAFETY: it takes no argument, and may be called many times.
    let status = device.interop().may_wait(start.init.name, || unsafe { (start.init.pointer)() })?;
    check(device, start.init.name, status)?;
    // SAFETY: the BLAS that it is linked to is this vendor's.
    let vectors = unsafe { Vectors::find(&library, vendor) }.ok();
    Ok(Loaded { single, double, last_error, vectors })
}

impl Magma {
    pub(super) fn of(device: &Device, timeout: Option<Duration>) -> Result<Self> {
        let vendor = device.interop().vendor().ok_or_else(|| {
            Error::Unsupported(format!(
                "MAGMA needs a GPU, which {} is not: use the native provider",
                device.name()
            ))
        })?;
        Ok(Self { loaded: loaded(device, || load(device, vendor))?, timeout })
    }

    /// Makes a call behind the guard, and gives the `info` that it has set.
    ///
    /// # Safety
    /// `call` keeps the call rule, and writes only the operands that are declared with `&mut`.
    unsafe fn call<O: Operands, F>(
        &self,
        stream: &Stream,
        routine: Function<F>,
        operands: O,
        call: impl FnOnce(F, Pointers<O>, &mut c_int) -> c_int,
    ) -> Result<c_int> {
        let guard = Guard::new(routine.name).waits_for_device();
        let guard = self.loaded.last_error.into_iter().fold(guard, Guard::last_error);
        // MAGMA will wait for the whole device. Here that wait can end.
        if let Some(timeout) = self.timeout {
            stream.device().synchronize_timeout(timeout)?;
        }
        let mut info = 0;
        // SAFETY: MAGMA's streams are blocking ones, so they are ordered with the default stream.
        let guarded =
            unsafe { stream.guarded(&guard, operands, |arrays| call(routine.pointer, arrays, &mut info)) };
        // A failed allocation is also the runtime's last error, but MAGMA's account of it says more.
        check(stream.device(), routine.name, info)?;
        check(stream.device(), routine.name, guarded?).map(|_| info)
    }

    /// Every routine has some array on the host, so this is where the caller's stream is waited for.
    fn staged<O: Operands, R>(
        &self,
        stream: &Stream,
        operands: O,
        routine: impl for<'a> FnOnce(clearway::Slices<'a, O>) -> Result<R>,
    ) -> Result<R> {
        match self.timeout {
            Some(timeout) => stream.staged_timeout(operands, timeout, routine)?,
            None => stream.staged(operands, routine)?,
        }
    }
}

impl<T: Real> Routines<T> for Magma
where
    Self: HasTable<T>,
{
    fn lu(
        &self,
        stream: &Stream,
        n: usize,
        a: &mut Buffer<T>,
        pivots: &mut Buffer<i32>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let n = n as c_int;
        self.staged(stream, (pivots, info), |(pivots, info)| {
            let pivots = pivots.as_mut_ptr();
            // SAFETY: the call rule. The pivots are on the host.
            info[0] = unsafe {
                self.call(stream, self.table().getrf, a, |f, a, info| f(n, n, a, n, pivots, info))
            }?;
            Ok(())
        })
    }

    fn solve(
        &self,
        stream: &Stream,
        shape: [usize; 2],
        factors: &Buffer<T>,
        pivots: &Buffer<i32>,
        b: &mut Buffer<T>,
    ) -> Result<()> {
        let [n, columns] = shape.map(|side| side as c_int);
        // SAFETY: the call rule. The pivots are on the host, and `getrs` only reads them and the factors.
        self.staged(stream, pivots, |pivots| unsafe {
            self.call(stream, self.table().getrs, (factors, b), |f, (a, b), info| {
                f(MAGMA_NO_TRANSPOSE.0, n, columns, a.cast_mut(), n, pivots.as_ptr().cast_mut(), b, n, info)
            })
        })
        .map(drop)
    }

    fn cholesky(&self, stream: &Stream, n: usize, a: &mut Buffer<T>, info: &mut Buffer<i32>) -> Result<()> {
        let n = n as c_int;
        self.staged(stream, info, |info| {
            // SAFETY: the call rule.
            info[0] = unsafe {
                self.call(stream, self.table().potrf, a, |f, a, info| f(MAGMA_LOWER.0, n, a, n, info))
            }?;
            Ok(())
        })
    }

    fn diagonal(&self, stream: &Stream, a: &Buffer<T>, to: &mut PinnedBuffer<T>) -> Result<()> {
        match &self.loaded.vectors {
            Some(vectors) => vectors.diagonal(stream, a, to),
            None => T::routines(&*native(stream, None)?).diagonal(stream, a, to),
        }
    }

    fn qr(&self, stream: &Stream, shape: [usize; 2], a: &mut Buffer<T>, q: &mut Buffer<T>) -> Result<()> {
        T::routines(&*native(stream, self.timeout)?).qr(stream, shape, a, q)
    }

    fn eigen(
        &self,
        stream: &Stream,
        n: usize,
        a: &mut Buffer<T>,
        values: &mut Buffer<T>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        T::routines(&*native(stream, self.timeout)?).eigen(stream, n, a, values, info)
    }

    fn svd(
        &self,
        stream: &Stream,
        shape: [usize; 2],
        a: &mut Buffer<T>,
        Svd { u, values, vt }: &mut Svd<T>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let ([m, n], gesvd, thin) = (shape.map(|side| side as c_int), self.table().gesvd, MAGMA_THIN.0);
        self.staged(stream, (a, values, u, vt, info), |(a, values, u, vt, info)| {
            if !are_finite(a) {
                info[0] = 1;
                return Ok(());
            }
            let [a, values, u, vt] = [a, values, u, vt].map(<[T]>::as_mut_ptr);
            // SAFETY: the call rule, with every array on the host. `work` has `size` elements, or one for
            // a query, which is a size of -1.
            let run = |work: *mut T, size, info: &mut c_int| unsafe {
                (gesvd.pointer)(thin, thin, m, n, a, m, values, u, m, vt, n, work, size, info)
            };
            let (device, mut size) = (stream.device(), T::zeroed());
            check(device, gesvd.name, device.interop().while_current(|| run(&mut size, -1, &mut 0))?)?;
            let size = (size.into().ceil() as c_int).max(1);
            // SAFETY: the call rule. MAGMA writes its workspace before it reads it.
            info[0] = unsafe {
                let mut work = device.pinned_uninit::<T>(size as usize)?;
                work.write(|work| {
                    self.call(stream, gesvd, (), |_, (), info| run(work.as_mut_ptr(), size, info))
                })??
            };
            Ok(())
        })
    }
}
