//! cuSOLVER and hipSOLVER, which run on the caller's stream in a workspace that we give them.
//!
//! **The call rule**, on which each unsafe block here leans: a function has the signature that `symbols`
//! declares, its handle is ours alone and is set to the caller's stream, its arrays keep the shape rule of
//! [`Routines`], and its workspace has the size that the library asked for. A size query reads no array.

use std::ffi::c_int;
use std::sync::Arc;

use clearway::{Buffer, Device, Operands, PinnedBuffer, Pointers, Stream};
use clearway_driver::loader::{Function, Library, Spec, Vendor};

use super::engine::{Routines, loaded, scratch};
use super::symbols::{self, CudaOnly, Handles, HipOnly, Named, RawHandle, Shared, Status, THIN, Vectors};
use super::{Real, Svd};
use crate::handles::{Handle, HandlePool, Lease};
use crate::{Error, Result};

static SPECS: [Spec; 2] = [
    Spec {
        name: "cuSOLVER",
        files: &["libcusolver.so.12", "libcusolver.so.11", "libcusolver.so"],
        product: "cuSOLVER for CUDA 12 or 13",
    },
    Spec {
        name: "hipSOLVER",
        files: &["libhipsolver.so.1", "libhipsolver.so.0", "libhipsolver.so"],
        product: "hipSOLVER for ROCm 6 or later",
    },
];

/// One device's solver library.
pub(super) struct Dense {
    vendor: Vendor,
    handles: Handles,
    vectors: Vectors,
    pool: Arc<HandlePool<SolverHandle>>,
    single: Table<f32>,
    double: Table<f64>,
}

struct Table<T> {
    shared: Shared<T>,
    own: Own<T>,
}

enum Own<T> {
    Cuda(CudaOnly<T>),
    Hip(HipOnly<T>),
}

trait HasTable<T> {
    fn table(&self) -> &Table<T>;
}

impl HasTable<f32> for Dense {
    fn table(&self) -> &Table<f32> {
        &self.single
    }
}

impl HasTable<f64> for Dense {
    fn table(&self) -> &Table<f64> {
        &self.double
    }
}

impl<T: Real> Table<T> {
    /// # Safety
    /// The library is that vendor's solver.
    unsafe fn find(library: &Library, vendor: Vendor) -> Result<Self> {
        // SAFETY: each table is looked up under that vendor's prefixes.
        unsafe {
            let own = match vendor {
                Vendor::Cuda => Own::Cuda(CudaOnly::find(library, 0)?),
                Vendor::Hip => Own::Hip(HipOnly::find(library, 0)?),
            };
            Ok(Self { shared: Shared::find(library, vendor as usize)?, own })
        }
    }
}

struct SolverHandle {
    raw: RawHandle,
    destroy: unsafe extern "C" fn(RawHandle) -> Status,
    /// hipSOLVER's handle can be born with an arena, which it frees when it is first given a workspace.
    has_arena: bool,
}

// SAFETY: both vendors let any thread use a handle, as long as no two do so at once.
unsafe impl Send for SolverHandle {}

impl Handle for SolverHandle {
    /// cuSOLVER's holds a cuBLAS handle, whose workspace cannot be replaced. hipSOLVER's holds a rocBLAS
    /// handle, which may hold one of hipBLASLt, whose kernels can deadlock if two streams share it.
    fn keeps_scratch(&self) -> bool {
        true
    }

    fn destroy(self) {
        // SAFETY: the handle is live, and is consumed.
        unsafe { (self.destroy)(self.raw) };
    }
}

impl Dense {
    pub(super) fn of(device: &Device, vendor: Vendor) -> Result<Arc<Self>> {
        loaded(device, || {
            let library = device.interop().load(&SPECS[vendor as usize])?;
            // SAFETY: it is that vendor's solver.
            let (handles, vectors, single, double) = unsafe {
                (
                    Handles::find(&library, vendor)?,
                    Vectors::find(&library, vendor)?,
                    Table::find(&library, vendor)?,
                    Table::find(&library, vendor)?,
                )
            };
            Ok(Self { vendor, handles, vectors, pool: HandlePool::of(device), single, double })
        })
    }

    pub(super) fn has_handle_for(&self, stream: &Stream) -> bool {
        self.pool.has_one_for(stream)
    }

    fn constant(&self, pair: [Named; 2]) -> c_int {
        self.vendor.pick(&pair).0
    }

    fn check(&self, device: &Device, call: &'static str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let message = match symbols::STATUSES.iter().find(|(pair, _)| self.constant(*pair) == status) {
            Some((pair, advice)) => format!("{}. {advice}", self.vendor.pick(pair).1),
            None => format!("look it up in the manual of {}", SPECS[self.vendor as usize].name),
        };
        Err(Error::library(device, call, status, message))
    }

    /// Borrows a handle, and sets it to the stream.
    fn begin<'a>(&'a self, stream: &'a Stream) -> Result<Call<'a>> {
        let (Handles { create, destroy, set_stream }, vendor) = (self.handles, self.vendor);
        let handle = self.pool.lease(stream, create.name, || {
            let mut raw = std::ptr::null_mut();
            // SAFETY: it writes a local.
            self.check(stream.device(), create.name, unsafe { (create.pointer)(&mut raw) })?;
            Ok(SolverHandle { raw, destroy: destroy.pointer, has_arena: vendor == Vendor::Hip })
        })?;
        // SAFETY: the handle is ours alone, and the stream is of its device and outlives the call.
        let set = || unsafe { (set_stream.pointer)(handle.raw, stream.handle()) };
        self.check(stream.device(), set_stream.name, stream.device().interop().while_current(set)?)?;
        Ok(Call { dense: self, stream, handle, waits: false })
    }
}

/// A handle that is set to the caller's stream.
struct Call<'a> {
    dense: &'a Dense,
    stream: &'a Stream,
    handle: Lease<'a, SolverHandle>,
    waits: bool,
}

impl Call<'_> {
    /// For a routine that can wait on the host, which is then counted.
    fn waiting(self) -> Self {
        Self { waits: true, ..self }
    }

    /// A workspace of the size that `ask` reports, and that size.
    ///
    /// cuSOLVER counts it in elements. hipSOLVER counts elements or bytes, by the routine and the environment,
    /// and is moving to elements, so only as many elements are sure to be enough.
    /// It is never empty, which hipSOLVER would take as leave to allocate for itself.
    fn workspace<T: Real, F>(
        &self,
        query: Function<F>,
        ask: impl FnOnce(F, RawHandle, &mut c_int) -> Status,
    ) -> Result<(Buffer<T>, c_int)> {
        self.workspace_and_more(query, 0, ask)
    }

    /// Like [`Self::workspace`], in a buffer that is `more` elements longer than the size says.
    fn workspace_and_more<T: Real, F>(
        &self,
        query: Function<F>,
        more: usize,
        ask: impl FnOnce(F, RawHandle, &mut c_int) -> Status,
    ) -> Result<(Buffer<T>, c_int)> {
        let (device, mut size) = (self.stream.device(), 0);
        let status = device.interop().while_current(|| ask(query.pointer, self.handle.raw, &mut size))?;
        self.dense.check(device, query.name, status)?;
        if size < 0 {
            let name = query.name;
            return Err(Error::InvalidArgument(format!(
                "the size that {name} gives overflows 32 bits: split the matrix"
            )));
        }
        let size = size.max(1);
        // SAFETY: only the library sees it, and assumes nothing of its contents.
        Ok((unsafe { scratch(self.stream, size as usize + more) }?, size))
    }

    /// # Safety
    /// `call` keeps the call rule, and writes only the operands that are declared with `&mut`.
    unsafe fn launch<O: Operands, F>(
        &mut self,
        routine: Function<F>,
        operands: O,
        call: impl FnOnce(F, RawHandle, Pointers<O>) -> Status,
    ) -> Result<()> {
        let (device, raw, waits) =
            (self.stream.device(), self.handle.raw, self.waits || self.handle.has_arena);
        let enqueue = |_, pointers| {
            let work = || call(routine.pointer, raw, pointers);
            if waits {
                device.interop().may_wait(routine.name, work)
            } else {
                device.interop().while_current(work)
            }
        };
        // SAFETY: the library queues its work on the handle's stream, which is this one.
        let status = unsafe { self.stream.launch(operands, enqueue) }??;
        self.dense.check(device, routine.name, status)?;
        self.handle.has_arena = false;
        Ok(())
    }
}

/// An array for a size query, which looks only at where it is.
fn at<T>(buffer: &Buffer<T>) -> *mut T {
    std::ptr::without_provenance_mut(buffer.address() as usize)
}

impl<T: Real> Routines<T> for Dense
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
        let (Table { shared, own }, mut call, n) = (self.table(), self.begin(stream)?, n as c_int);
        // SAFETY: the call rule.
        unsafe {
            let (mut work, size) =
                call.workspace::<T, _>(shared.getrf_size, |f, h, size| f(h, n, n, at(a), n, size))?;
            let operands = (a, &mut work, pivots, info);
            match own {
                Own::Cuda(own) => call.launch(own.getrf, operands, |f, h, (a, work, pivots, info)| {
                    f(h, n, n, a, n, work, pivots, info)
                }),
                Own::Hip(own) => call.launch(own.getrf, operands, |f, h, (a, work, pivots, info)| {
                    f(h, n, n, a, n, work, size, pivots, info)
                }),
            }
        }
    }

    fn solve(
        &self,
        stream: &Stream,
        shape: [usize; 2],
        factors: &Buffer<T>,
        pivots: &Buffer<i32>,
        b: &mut Buffer<T>,
    ) -> Result<()> {
        let ([n, columns], op) = (shape.map(|side| side as c_int), self.constant(symbols::NO_TRANSPOSE));
        let mut call = self.begin(stream)?;
        // SAFETY: the call rule. `getrs` only reads the factors and the pivots, and nobody reads `info`,
        // which repeats the status.
        unsafe {
            let mut info = scratch::<i32>(stream, 1)?;
            match &self.table().own {
                Own::Cuda(own) => {
                    call.launch(own.getrs, (factors, pivots, b, &mut info), |f, h, (a, pivots, b, info)| {
                        f(h, op, n, columns, a.cast_mut(), n, pivots.cast_mut(), b, n, info)
                    })
                }
                Own::Hip(own) => {
                    let (mut work, size) = call.workspace::<T, _>(own.getrs_size, |f, h, size| {
                        f(h, op, n, columns, at(factors), n, at(pivots), at(b), n, size)
                    })?;
                    let operands = (factors, pivots, b, &mut work, &mut info);
                    call.launch(own.getrs, operands, |f, h, (a, pivots, b, work, info)| {
                        f(h, op, n, columns, a.cast_mut(), n, pivots.cast_mut(), b, n, work, size, info)
                    })
                }
            }
        }
    }

    fn cholesky(&self, stream: &Stream, n: usize, a: &mut Buffer<T>, info: &mut Buffer<i32>) -> Result<()> {
        let (shared, mut call) = (&self.table().shared, self.begin(stream)?);
        let (n, lower) = (n as c_int, self.constant(symbols::LOWER));
        // SAFETY: the call rule.
        unsafe {
            let (mut work, size) =
                call.workspace::<T, _>(shared.potrf_size, |f, h, size| f(h, lower, n, at(a), n, size))?;
            call.launch(shared.potrf, (a, &mut work, info), |f, h, (a, work, info)| {
                f(h, lower, n, a, n, work, size, info)
            })
        }
    }

    fn diagonal(&self, stream: &Stream, a: &Buffer<T>, to: &mut PinnedBuffer<T>) -> Result<()> {
        self.vectors.diagonal(stream, a, to)
    }

    fn qr(&self, stream: &Stream, shape: [usize; 2], a: &mut Buffer<T>, q: &mut Buffer<T>) -> Result<()> {
        let (shared, mut call) = (&self.table().shared, self.begin(stream)?);
        let [m, n] = shape.map(|side| side as c_int);
        let k = m.min(n);
        // SAFETY: the call rule. `geqrf` writes all of `tau`, which `orgqr` only reads. Nobody reads `info`,
        // which repeats the status.
        unsafe {
            let (mut tau, mut info) = (scratch::<T>(stream, k as usize)?, scratch::<i32>(stream, 1)?);
            let (mut work, size) =
                call.workspace::<T, _>(shared.geqrf_size, |f, h, size| f(h, m, n, at(a), m, size))?;
            call.launch(
                shared.geqrf,
                (&mut *a, &mut tau, &mut work, &mut info),
                |f, h, (a, tau, work, info)| f(h, m, n, a, m, tau, work, size, info),
            )?;
            drop(work);
            // The reflectors are in the first `k` columns.
            if n == k {
                stream.copy(a, q)?;
            } else {
                stream.run((&*a, &mut *q), |(a, q)| q.copy_from_slice(&a[..q.len()]))?;
            }
            let (mut work, size) = call
                .workspace::<T, _>(shared.orgqr_size, |f, h, size| f(h, m, k, k, at(q), m, at(&tau), size))?;
            call.launch(shared.orgqr, (q, &mut tau, &mut work, &mut info), |f, h, (q, tau, work, info)| {
                f(h, m, k, k, q, m, tau, work, size, info)
            })
        }
    }

    fn eigen(
        &self,
        stream: &Stream,
        n: usize,
        a: &mut Buffer<T>,
        values: &mut Buffer<T>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let (shared, mut call) = (&self.table().shared, self.begin(stream)?.waiting());
        // hipSOLVER keeps `n` numbers of its own in the workspace, and can write that far past the size it is given.
        let more = if call.dense.vendor == Vendor::Hip { n } else { 0 };
        let (n, job, lower) = (n as c_int, self.constant(symbols::VECTORS), self.constant(symbols::LOWER));
        // SAFETY: the call rule.
        unsafe {
            let (mut work, size) =
                call.workspace_and_more::<T, _>(shared.syevd_size, more, |f, h, size| {
                    f(h, job, lower, n, at(a), n, at(values), size)
                })?;
            call.launch(shared.syevd, (a, values, &mut work, info), |f, h, (a, values, work, info)| {
                f(h, job, lower, n, a, n, values, work, size, info)
            })
        }
    }

    fn svd(
        &self,
        stream: &Stream,
        shape: [usize; 2],
        a: &mut Buffer<T>,
        Svd { u, values, vt }: &mut Svd<T>,
        info: &mut Buffer<i32>,
    ) -> Result<()> {
        let (Table { shared, own }, mut call) = (self.table(), self.begin(stream)?.waiting());
        let [m, n] = shape.map(|side| side as c_int);
        // SAFETY: the call rule. The library only writes `rest`, where it leaves up to `n - 1` numbers.
        unsafe {
            let (mut work, size) = match own {
                Own::Cuda(own) => call.workspace::<T, _>(own.gesvd_size, |f, h, size| f(h, m, n, size)),
                Own::Hip(own) => {
                    call.workspace::<T, _>(own.gesvd_size, |f, h, size| f(h, THIN, THIN, m, n, size))
                }
            }?;
            let mut rest = scratch::<T>(stream, values.len())?;
            let operands = (a, values, u, vt, &mut work, &mut rest, info);
            call.launch(shared.gesvd, operands, |f, h, (a, values, u, vt, work, rest, info)| {
                f(h, THIN, THIN, m, n, a, m, values, u, m, vt, n, work, size, rest, info)
            })
        }
    }
}
