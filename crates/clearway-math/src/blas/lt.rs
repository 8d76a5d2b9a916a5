//! Products through cuBLASLt and hipBLASLt.
//!
//! As in `classic`, the library is asked for the transposed product. Our bias has an element for each
//! column, so it has one for each of the library's rows, as the library expects.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use clearway::{Device, Stream};

use super::element::Kind;
use super::shape::{Call, Matrix};
use super::status::Caller;
use super::symbols::*;
use super::{Activation, Element, Share};
use crate::handles::{Handle, HandlePool};
use crate::library::{Function, Library, Vendor};
use crate::{Error, Result};

pub(super) struct Lt {
    vendor: Vendor,
    api: Matmuls,
    pool: Arc<HandlePool<Session>>,
}

type Destroy = unsafe extern "C" fn(usize) -> Status;
type Set = unsafe extern "C" fn(usize, c_int, *const c_void, usize) -> Status;

struct Session {
    raw: LtHandle,
    vendor: Vendor,
    destroy: Destroy,
}

impl Handle for Session {
    /// hipBLASLt's kernels synchronize through memory of the handle's, and can deadlock if two streams share it.
    fn keeps_scratch(&self) -> bool {
        self.vendor == Vendor::Hip
    }

    fn destroy(self) {
        // SAFETY: the handle is live, and this was its only owner.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// A description, a layout or a preference. They are host memory, which no queued work uses.
struct Descriptor<'a> {
    raw: usize,
    caller: Caller<'a>,
    set: Function<Set>,
    destroy: Destroy,
}

impl<'a> Descriptor<'a> {
    /// # Safety
    /// `set` and `destroy` are the functions for what `make` creates.
    unsafe fn new(
        caller: Caller<'a>,
        (set, destroy): (Function<Set>, Function<Destroy>),
        make: impl FnOnce(*mut usize) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = 0;
        make(&mut raw)?;
        Ok(Self { raw, caller, set, destroy: destroy.pointer })
    }

    fn set<V: Copy>(&self, attribute: &[c_int], value: V) -> Result<()> {
        let (attribute, value) = (self.caller.vendor.pick(attribute), std::ptr::from_ref(&value).cast());
        // SAFETY: the descriptor is live, and the library copies the value, whose size it is told.
        self.caller.call(self.set, |set| unsafe { set(self.raw, attribute, value, size_of::<V>()) })
    }
}

impl Drop for Descriptor<'_> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and this is its only owner.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// One product, as the library is told of it.
struct Problem<'a> {
    description: Descriptor<'a>,
    a: Descriptor<'a>,
    b: Descriptor<'a>,
    c: Descriptor<'a>,
}

impl Lt {
    pub(super) fn load(device: &Device, vendor: Vendor) -> Result<Self> {
        let library = Library::load(device, vendor.pick(&LT))?;
        // SAFETY: it is this vendor's Lt.
        Ok(Self { vendor, api: unsafe { Matmuls::find(&library, vendor) }?, pool: HandlePool::of(device) })
    }

    pub(super) fn warm_up(&self, device: &Device, count: usize) -> Result<()> {
        self.pool.warm_up(device, count, self.api.create.name, || {
            self.create(Caller { device, vendor: self.vendor })
        })
    }

    pub(super) fn release_handles(&self) -> usize {
        self.pool.release()
    }

    fn create(&self, caller: Caller<'_>) -> Result<Session> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live local.
        caller.call(self.api.create, |create| unsafe { create(&mut raw) })?;
        Ok(Session { raw, vendor: self.vendor, destroy: self.api.destroy.pointer })
    }

    /// If the library has no algorithm for the product, nothing is queued and the error is `Unsupported`.
    pub(super) fn queue<T: Element>(
        &self,
        stream: &Stream,
        call: &mut Call<'_, T>,
        share: Share,
    ) -> Result<()> {
        let device = stream.device();
        let caller = Caller { device, vendor: self.vendor };
        let session = self.pool.lease(stream, self.api.create.name, || self.create(caller))?;
        let planned = device.interop().while_current(|| {
            let problem = self.describe(caller, call)?;
            Ok(self
                .suggest::<T>(caller, &session, &problem, share.bytes)?
                .map(|algorithm| (problem, algorithm)))
        })?;
        let planned = match planned {
            Err(error) if self.is_refusal(&error) => None,
            planned => planned?,
        };
        let (problem, algorithm) = planned.ok_or_else(|| self.has_no_algorithm(device, call, share))?;
        let factors = [call.product.alpha, call.product.beta].map(|value| Factor::new(T::KIND, value));
        let [alpha, beta] = factors.each_ref().map(Factor::pointer);
        let (algorithm, bytes) = (std::ptr::from_ref(&algorithm).cast(), share.bytes as usize);
        let (handle, description) = (session.raw, problem.description.raw);
        let (of_a, of_b, of_c) = (problem.a.raw, problem.b.raw, problem.c.raw);
        // SAFETY: the layouts are those that were checked against these buffers, the bias among them, and the
        // work is queued on the stream's handle. The session is ours, and so is the workspace, which has at
        // least `bytes`. The descriptors, the algorithm and the factors outlive the call, which reads them.
        let queued = stream.with_workspace(share.whole_bytes, |workspace| unsafe {
            stream.launch(call.operands(), |raw, (a, b, _, c)| {
                let (a, b, c): (_, _, *mut c_void) = (a.cast(), b.cast(), c.cast());
                device.interop().while_current(|| {
                    caller.call(self.api.matmul, |matmul| {
                        matmul(
                            handle,
                            description,
                            alpha,
                            b,
                            of_b,
                            a,
                            of_a,
                            beta,
                            c,
                            of_c,
                            c,
                            of_c,
                            algorithm,
                            workspace,
                            bytes,
                            raw,
                        )
                    })
                })
            })
        })???;
        queued.map_err(|error| {
            if self.is_refusal(&error) { self.has_no_algorithm(device, call, share) } else { error }
        })
    }

    /// The library can refuse even the algorithm that it suggested, once it sees the pointers.
    fn is_refusal(&self, error: &Error) -> bool {
        matches!(error, Error::Library(error) if error.code == self.vendor.pick(NOT_SUPPORTED))
    }

    fn describe<'a, T: Element>(&self, caller: Caller<'a>, call: &Call<'_, T>) -> Result<Problem<'a>> {
        let (api, types, product) = (&self.api, Types::of(self.vendor, T::KIND), &call.product);
        // SAFETY: these are a description's functions, and the pointer is to a live local.
        let description = unsafe {
            Descriptor::new(caller, (api.set_description, api.destroy_description), |raw| {
                caller.call(api.create_description, |create| create(raw, types.compute, types.scale))
            })
        }?;
        description.set(TRANSPOSE_A, operation(self.vendor, product.b.transposed))?;
        description.set(TRANSPOSE_B, operation(self.vendor, product.a.transposed))?;
        let epilogue = match (call.epilogue.bias, call.epilogue.activation) {
            (None, None) => NO_EPILOGUE,
            (None, Some(Activation::Relu)) => RELU,
            (None, Some(Activation::Gelu)) => GELU,
            (Some(_), None) => BIAS,
            (Some(_), Some(Activation::Relu)) => BIAS_RELU,
            (Some(_), Some(Activation::Gelu)) => BIAS_GELU,
        };
        description.set(EPILOGUE, self.vendor.pick(epilogue))?;
        if let Some(bias) = call.epilogue.bias {
            description.set(BIAS_POINTER, bias.address())?;
        }
        let layout = |Matrix { rows, columns, leading, stride, .. }| -> Result<_> {
            // SAFETY: these are a layout's functions, and the pointer is to a live local.
            let layout = unsafe {
                Descriptor::new(caller, (api.set_layout, api.destroy_layout), |raw| {
                    caller.call(api.create_layout, |create| {
                        create(raw, types.data, columns as u64, rows as u64, leading as i64)
                    })
                })
            }?;
            if product.batch > 1 {
                layout.set(BATCH_COUNT, product.batch as i32)?;
                layout.set(BATCH_STRIDE, stride as i64)?;
            }
            Ok(layout)
        };
        Ok(Problem { description, a: layout(product.a)?, b: layout(product.b)?, c: layout(product.c)? })
    }

    /// The library's first choice among the algorithms that need at most `bytes`.
    fn suggest<T: Element>(
        &self,
        caller: Caller<'_>,
        session: &Session,
        problem: &Problem<'_>,
        bytes: u64,
    ) -> Result<Option<Heuristic>> {
        let api = &self.api;
        // SAFETY: these are a preference's functions, and the pointer is to a live local.
        let preference = unsafe {
            Descriptor::new(caller, (api.set_preference, api.destroy_preference), |raw| {
                caller.call(api.create_preference, |create| create(raw))
            })
        }?;
        preference.set(MOST_WORKSPACE, bytes)?;
        if self.vendor == Vendor::Cuda && matches!(T::KIND, Kind::F16 | Kind::Bf16) {
            preference.set(REDUCTION_SCHEMES, IN_COMPUTE_TYPE)?;
        }
        let (Problem { description, a, b, c }, mut best, mut found) = (problem, Heuristic::default(), 0);
        // SAFETY: the handle and the descriptors are live, and there is room for the one result asked for.
        caller.call(api.suggest, |suggest| unsafe {
            suggest(
                session.raw,
                description.raw,
                b.raw,
                a.raw,
                c.raw,
                c.raw,
                preference.raw,
                1,
                &mut best,
                &mut found,
            )
        })?;
        Ok((found > 0).then_some(best))
    }

    fn has_no_algorithm<T: Element>(&self, device: &Device, call: &Call<'_, T>, share: Share) -> Error {
        let (library, product) = (self.vendor.pick(&LT).name, &call.product);
        Error::Unsupported(format!(
            "{library} has no algorithm on {} for this {:?} product (m = {}, n = {}, k = {}) and its epilogue, \
             within a workspace of {} bytes: use gemm and apply the epilogue yourself, or raise the workspace",
            device.name(),
            T::KIND,
            product.m,
            product.n,
            product.k,
            share.bytes
        ))
    }
}
