//! Products through cuBLAS and hipBLAS.
//!
//! The libraries are column-major, and so see each of our matrices transposed. They are therefore asked
//! for the transposed product, in which B comes before A.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use clearway::{Device, Stream};
use clearway_driver::loader::Vendor;

use super::shape::{Call, Product};
use super::status::Caller;
use super::symbols::*;
use super::{Element, Share};
use crate::handles::{Demand, Handle, HandlePool};
use crate::{Error, Result};

pub(super) struct Classic {
    vendor: Vendor,
    handles: Handles,
    products: Products,
    precision: Option<Precision>,
    workspaces: Workspaces,
    pool: Arc<HandlePool<Session<false>>>,
    self_sufficient_pool: Arc<HandlePool<Session<true>>>,
}

/// A handle. With `OWNS_MEMORY` it is rocBLAS's, and is never given a workspace. Giving it one would
/// wait for the device, so a handle never changes its kind.
struct Session<const OWNS_MEMORY: bool> {
    raw: BlasHandle,
    vendor: Vendor,
    destroy: unsafe extern "C" fn(BlasHandle) -> Status,
}

impl<const OWNS_MEMORY: bool> Handle for Session<OWNS_MEMORY> {
    /// Even with a workspace of ours, rocBLAS's handle may hold one of hipBLASLt, which streams must not share.
    fn keeps_scratch(&self) -> bool {
        self.vendor == Vendor::Hip
    }

    fn destroy(self) {
        // SAFETY: the handle is live, and this was its only owner.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// The device memory of one product.
struct Pointers {
    a: *const c_void,
    b: *const c_void,
    c: *mut c_void,
}

impl Classic {
    pub(super) fn load(device: &Device, vendor: Vendor) -> Result<Self> {
        let library = device.interop().load(vendor.pick(&BLAS))?;
        // SAFETY: it is this vendor's BLAS. Before ROCm 7 the products have other signatures, but such a library
        // lacks the call for workspaces.
        let (workspaces, handles, products) = unsafe {
            (
                Workspaces::find(&library, vendor)?,
                Handles::find(&library, vendor)?,
                Products::find(&library, vendor)?,
            )
        };
        // SAFETY: on CUDA it is cuBLAS.
        let precision =
            (vendor == Vendor::Cuda).then(|| unsafe { Precision::find(&library, vendor) }).transpose()?;
        let (pool, self_sufficient_pool) = (HandlePool::of(device), HandlePool::of(device));
        Ok(Self { vendor, handles, products, precision, workspaces, pool, self_sufficient_pool })
    }

    /// rocBLAS takes a size of 0 as leave to allocate, where cuBLAS does without.
    fn allocates_for_itself(&self, share: Share) -> bool {
        self.vendor == Vendor::Hip && share.bytes == 0
    }

    pub(super) fn warm_up(&self, device: &Device, demand: Demand, share: Share) -> Result<()> {
        let (caller, name) = (Caller { device, vendor: self.vendor }, self.handles.create.name);
        if self.allocates_for_itself(share) {
            self.self_sufficient_pool.warm_up(device, demand, name, || self.create(caller))
        } else {
            self.pool.warm_up(device, demand, name, || self.create(caller))
        }
    }

    pub(super) fn release_handles(&self) -> usize {
        self.pool.release() + self.self_sufficient_pool.release()
    }

    /// The device is current, and may be waited for.
    fn create<const OWNS_MEMORY: bool>(&self, caller: Caller<'_>) -> Result<Session<OWNS_MEMORY>> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live local.
        caller.call(self.handles.create, |create| unsafe { create(&mut raw) })?;
        let session = Session { raw, vendor: self.vendor, destroy: self.handles.destroy.pointer };
        // Atomics make results differ from run to run.
        // SAFETY: the handle is live.
        let mut ready =
            caller.call(self.handles.set_atomics, |set| unsafe { set(raw, self.vendor.pick(NO_ATOMICS)) });
        if let Some(Precision { set_math }) = self.precision {
            // SAFETY: the handle is live.
            ready =
                ready.and_then(|()| caller.call(set_math, |set| unsafe { set(raw, FULL_PRECISION_SUMS) }));
        }
        if self.vendor == Vendor::Hip && !OWNS_MEMORY {
            // A handle's first workspace frees its built-in one, which waits for the device: so do it now.
            // SAFETY: nothing reads this address, since each product first sets a workspace of its own.
            ready = ready.and_then(|()| unsafe {
                self.set_workspace(caller, raw, std::ptr::without_provenance_mut(256), 256)
            });
        }
        match ready {
            Ok(()) => Ok(session),
            Err(error) => {
                caller.device.interop().reaper().when_idle(|| session.destroy());
                Err(error)
            }
        }
    }

    /// # Safety
    /// The handle is live and the caller's alone. Its next product may use the memory.
    unsafe fn set_workspace(
        &self,
        caller: Caller<'_>,
        handle: BlasHandle,
        start: *mut c_void,
        bytes: u64,
    ) -> Result<()> {
        caller.call(self.workspaces.set, |set| {
            // SAFETY: as the caller says.
            unsafe { set(handle, start, bytes as usize) }
        })
    }

    pub(super) fn queue<T: Element>(
        &self,
        stream: &Stream,
        call: &mut Call<'_, T>,
        share: Share,
    ) -> Result<()> {
        let (device, product) = (stream.device(), call.product);
        let (caller, create) = (Caller { device, vendor: self.vendor }, self.handles.create.name);
        if self.allocates_for_itself(share) {
            return self.queue_without_workspace(stream, call);
        }
        let session = self.pool.lease(stream, create, || self.create(caller))?;
        // SAFETY: the product was checked against these buffers, and is queued on the stream's handle.
        // The session is ours, and so is the workspace, which has at least `share.bytes`.
        stream.with_workspace(share.whole_bytes, |workspace| unsafe {
            stream.launch(call.operands(), |raw, (a, b, _, c)| {
                device.interop().while_current(|| {
                    // cuBLAS forgets its workspace whenever it is given a stream.
                    caller.call(self.handles.set_stream, |set| set(session.raw, raw))?;
                    self.set_workspace(caller, session.raw, workspace, share.bytes)?;
                    self.multiply::<T>(
                        caller,
                        session.raw,
                        &product,
                        Pointers { a: a.cast(), b: b.cast(), c: c.cast() },
                    )
                })
            })
        })???
    }

    /// rocBLAS then grows its own memory by freeing it, so each product counts as a wait.
    fn queue_without_workspace<T: Element>(&self, stream: &Stream, call: &mut Call<'_, T>) -> Result<()> {
        let (device, product) = (stream.device(), call.product);
        if stream.is_capturing() {
            return Err(Error::InvalidArgument(format!(
                "with a workspace of 0, hipBLAS allocates for itself on {}, which a capture cannot hold: \
                 give it a workspace, or prefer Lt",
                device.name()
            )));
        }
        let caller = Caller { device, vendor: self.vendor };
        let session =
            self.self_sufficient_pool.lease(stream, self.handles.create.name, || self.create(caller))?;
        let name = self.products.single.name;
        // SAFETY: the product was checked against these buffers, and is queued on the stream's handle.
        // The session is ours, and only this stream's work can be using its memory.
        unsafe {
            stream.launch(call.operands(), |raw, (a, b, _, c)| {
                device.interop().may_wait(name, || {
                    caller.call(self.handles.set_stream, |set| set(session.raw, raw))?;
                    self.multiply::<T>(
                        caller,
                        session.raw,
                        &product,
                        Pointers { a: a.cast(), b: b.cast(), c: c.cast() },
                    )
                })
            })
        }??
    }

    /// # Safety
    /// The handle is the caller's alone, and on its stream the pointers are valid for the product.
    unsafe fn multiply<T: Element>(
        &self,
        caller: Caller<'_>,
        handle: BlasHandle,
        product: &Product,
        Pointers { a, b, c }: Pointers,
    ) -> Result<()> {
        let Types { data, compute, .. } = Types::of(self.vendor, T::KIND);
        let factors = [product.alpha, product.beta].map(|value| Factor::new(T::KIND, value));
        let [alpha, beta] = factors.each_ref().map(Factor::pointer);
        let [m, n, k, batch] = [product.m, product.n, product.k, product.batch].map(|size| size as c_int);
        let matrices = [product.a, product.b, product.c];
        let [op_a, op_b, _] = matrices.map(|matrix| operation(self.vendor, matrix.transposed));
        let [lda, ldb, ldc] = matrices.map(|matrix| matrix.leading as c_int);
        let [step_a, step_b, step_c] = matrices.map(|matrix| matrix.stride as Stride);
        let algorithm = self.vendor.pick(DEFAULT_ALGORITHM);
        if batch == 1 {
            // SAFETY: as the caller says. The factors are read before the call returns.
            return caller.call(self.products.single, |gemm| unsafe {
                gemm(
                    handle, op_b, op_a, n, m, k, alpha, b, data, ldb, a, data, lda, beta, c, data, ldc,
                    compute, algorithm,
                )
            });
        }
        // SAFETY: as above.
        caller.call(self.products.batched, |gemm| unsafe {
            gemm(
                handle, op_b, op_a, n, m, k, alpha, b, data, ldb, step_b, a, data, lda, step_a, beta, c,
                data, ldc, step_c, batch, compute, algorithm,
            )
        })
    }
}
