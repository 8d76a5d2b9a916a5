//! Products through cuBLASLt and hipBLASLt.
//!
//! As in `classic`, the library is asked for the transposed product. Our bias has an element for each
//! column, so it has one for each of the library's rows, as the library expects.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use clearway::{Buffer, Device, Stream};
use clearway_driver::loader::{Function, Library, Vendor};

use super::element::Kind;
use super::shape::{Call, Matrix, Product};
use super::status::Caller;
use super::symbols::*;
use super::{Activation, Element, Share};
use crate::handles::{Demand, Handle, HandlePool};
use crate::{Error, Result};

pub(super) struct Lt {
    vendor: Vendor,
    api: Matmuls,
    copies: Option<Copies>,
    library: Library,
    pool: Arc<HandlePool<Session>>,
}

/// One of the library's algorithms for one product.
#[derive(Debug, Clone, Copy)]
pub(super) struct Plan {
    algorithm: [u64; 8],
    pub workspace_bytes: u64,
}

/// The most algorithms that are asked for at once.
pub(super) const MOST_PLANS: usize = 8;

type Destroy = unsafe extern "C" fn(usize) -> Status;
type Set = unsafe extern "C" fn(usize, c_int, *const c_void, usize) -> Status;

struct Session {
    raw: LtHandle,
    vendor: Vendor,
    destroy: Destroy,
}

impl Handle for Session {
    const ROCM_BYTES: u64 = 32 << 20;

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
        let library = device.interop().load(vendor.pick(&LT))?;
        // SAFETY: it is this vendor's Lt.
        let (api, copies) =
            unsafe { (Matmuls::find(&library, vendor)?, Copies::find(&library, vendor).ok()) };
        Ok(Self { vendor, api, copies, library, pool: HandlePool::of(device) })
    }

    pub(super) fn warm_up(&self, device: &Device, demand: Demand) -> Result<()> {
        self.pool.warm_up(device, demand, self.api.create.name, || {
            self.create(Caller { device, vendor: self.vendor })
        })
    }

    pub(super) fn release_handles(&self) -> usize {
        self.pool.release()
    }

    pub(super) fn has_handle_for(&self, stream: &Stream) -> bool {
        self.pool.has_one_for(stream)
    }

    fn create(&self, caller: Caller<'_>) -> Result<Session> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live local.
        caller.call(self.api.create, |create| unsafe { create(&mut raw) })?;
        Ok(Session { raw, vendor: self.vendor, destroy: self.api.destroy.pointer })
    }

    /// Its name and version. On ROCm that takes a handle.
    pub(super) fn version(&self, stream: &Stream) -> Result<String> {
        let (vendor, device) = (self.vendor, stream.device());
        let (caller, mut number) = (Caller { device, vendor }, 0);
        // SAFETY: it is this vendor's Lt. The handle is live, and the pointer is to a live local.
        let number = unsafe {
            if vendor == Vendor::Cuda {
                (CudaVersion::find(&self.library, vendor)?.get.pointer)()
            } else {
                let get = HipVersion::find(&self.library, vendor)?.get;
                let session = self.pool.lease(stream, self.api.create.name, || self.create(caller))?;
                device
                    .interop()
                    .while_current(|| caller.call(get, |get| get(session.raw, &mut number)))??;
                number as usize
            }
        };
        Ok(format!("{} {number}", vendor.pick(&LT).name))
    }

    /// The library's suggestions for a product within `share`, the best first. Nothing is queued.
    pub(super) fn plans<T: Element>(
        &self,
        stream: &Stream,
        product: &Product,
        (has_bias, activation): (bool, Option<Activation>),
        share: Share,
    ) -> Result<Vec<Plan>> {
        let caller = Caller { device: stream.device(), vendor: self.vendor };
        let session = self.pool.lease(stream, self.api.create.name, || self.create(caller))?;
        let plans = caller.device.interop().while_current(|| {
            // Only the alignment of the bias matters here, and every buffer has this one.
            let problem = self.describe::<T>(caller, product, has_bias.then_some(256), activation)?;
            self.suggest::<T>(caller, &session, &problem, share.bytes, MOST_PLANS)
        })?;
        plans.or_else(|error| if self.is_refusal(&error) { Ok(Vec::new()) } else { Err(error) })
    }

    /// It uses `plan`, which is for this product and share, or else the library's first suggestion. If the
    /// library has no algorithm for the product, nothing is queued and the error is `Unsupported`.
    pub(super) fn queue<T: Element>(
        &self,
        stream: &Stream,
        call: &mut Call<'_, T>,
        share: Share,
        plan: Option<Plan>,
    ) -> Result<()> {
        let device = stream.device();
        let caller = Caller { device, vendor: self.vendor };
        let session = self.pool.lease(stream, self.api.create.name, || self.create(caller))?;
        let planned = device.interop().while_current(|| {
            let bias = call.epilogue.bias.map(Buffer::address);
            let problem = self.describe::<T>(caller, &call.product, bias, call.epilogue.activation)?;
            let plan = match plan {
                None => self.suggest::<T>(caller, &session, &problem, share.bytes, 1)?.pop(),
                given => given,
            };
            Ok(plan.map(|plan| (problem, plan.algorithm)))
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

    fn describe<'a, T: Element>(
        &self,
        caller: Caller<'a>,
        product: &Product,
        bias: Option<u64>,
        activation: Option<Activation>,
    ) -> Result<Problem<'a>> {
        let (api, types) = (&self.api, Types::of(self.vendor, T::KIND));
        // SAFETY: these are a description's functions, and the pointer is to a live local.
        let description = unsafe {
            Descriptor::new(caller, (api.set_description, api.destroy_description), |raw| {
                caller.call(api.create_description, |create| create(raw, types.compute, types.scale))
            })
        }?;
        description.set(TRANSPOSE_A, operation(self.vendor, product.b.transposed))?;
        description.set(TRANSPOSE_B, operation(self.vendor, product.a.transposed))?;
        let epilogue = match (bias, activation) {
            (None, None) => NO_EPILOGUE,
            (None, Some(Activation::Relu)) => RELU,
            (None, Some(Activation::Gelu)) => GELU,
            (Some(_), None) => BIAS,
            (Some(_), Some(Activation::Relu)) => BIAS_RELU,
            (Some(_), Some(Activation::Gelu)) => BIAS_GELU,
        };
        description.set(EPILOGUE, self.vendor.pick(epilogue))?;
        if let Some(bias) = bias {
            description.set(BIAS_POINTER, bias)?;
        }
        let layout = |matrix| self.layout::<T>(caller, matrix, product.batch);
        Ok(Problem { description, a: layout(product.a)?, b: layout(product.b)?, c: layout(product.c)? })
    }

    fn layout<'a, T: Element>(
        &self,
        caller: Caller<'a>,
        matrix: Matrix,
        batch: usize,
    ) -> Result<Descriptor<'a>> {
        let (api, data) = (&self.api, Types::of(self.vendor, T::KIND).data);
        let Matrix { rows, columns, leading, stride, .. } = matrix;
        // SAFETY: these are a layout's functions, and the pointer is to a live local.
        let layout = unsafe {
            Descriptor::new(caller, (api.set_layout, api.destroy_layout), |raw| {
                caller.call(api.create_layout, |create| {
                    create(raw, data, columns as u64, rows as u64, leading as i64)
                })
            })
        }?;
        if batch > 1 {
            layout.set(BATCH_COUNT, batch as i32)?;
            layout.set(BATCH_STRIDE, stride as i64)?;
        }
        Ok(layout)
    }

    /// hipBLASLt has no transform for `f64`.
    pub(super) fn can_copy<T: Element>(&self) -> bool {
        self.copies.is_some() && !(self.vendor == Vendor::Hip && T::KIND == Kind::F64)
    }

    /// Copies `batch` matrices of one size between two layouts, which lie within their buffers.
    pub(super) fn copy<T: Element>(
        &self,
        stream: &Stream,
        (from, of_from): (&Buffer<T>, Matrix),
        (to, of_to): (&mut Buffer<T>, Matrix),
        batch: usize,
    ) -> Result<()> {
        let caller = Caller { device: stream.device(), vendor: self.vendor };
        let api = self.copies.ok_or_else(|| Error::Unsupported("this Lt cannot copy matrices".to_owned()))?;
        let session = self.pool.lease(stream, self.api.create.name, || self.create(caller))?;
        // hipBLASLt takes the source's stride for the destination too, so it is given one matrix at a time.
        let (calls, batch) = if self.vendor == Vendor::Hip { (batch, 1) } else { (1, batch) };
        let factors = [1.0, 0.0].map(|value| Factor::new(T::KIND, value));
        let ([one, zero], scale) =
            (factors.each_ref().map(Factor::pointer), Types::of(self.vendor, T::KIND).scale);
        // SAFETY: the layouts lie within the buffers, and the work is queued on the stream's handle. The
        // session is ours. The descriptors and the factors outlive the calls. With a factor of zero, the
        // second source may be null.
        unsafe {
            stream.launch((from, to), |raw, (from, to)| {
                caller.device.interop().while_current(|| {
                    let (source, target) =
                        (self.layout::<T>(caller, of_from, batch)?, self.layout::<T>(caller, of_to, batch)?);
                    let (mut description, null) = (0, std::ptr::null());
                    caller.call(api.create, |create| create(&mut description, scale))?;
                    let copied = (0..calls).try_for_each(|index| {
                        let from = from.wrapping_add(index * of_from.stride).cast();
                        let to = to.wrapping_add(index * of_to.stride).cast();
                        caller.call(api.copy, |copy| {
                            copy(
                                session.raw,
                                description,
                                one,
                                from,
                                source.raw,
                                zero,
                                null,
                                0,
                                to,
                                target.raw,
                                raw,
                            )
                        })
                    });
                    (api.destroy.pointer)(description);
                    copied
                })
            })
        }??
    }

    /// The library's first `count` choices among the algorithms that need at most `bytes`.
    fn suggest<T: Element>(
        &self,
        caller: Caller<'_>,
        session: &Session,
        problem: &Problem<'_>,
        bytes: u64,
        count: usize,
    ) -> Result<Vec<Plan>> {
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
        let (Problem { description, a, b, c }, mut results, mut found) =
            (problem, [0u64; 12 * MOST_PLANS], 0);
        let count = count.min(MOST_PLANS);
        // SAFETY: the handle and the descriptors are live, and there is room for the results asked for.
        caller.call(api.suggest, |suggest| unsafe {
            suggest(
                session.raw,
                description.raw,
                b.raw,
                a.raw,
                c.raw,
                c.raw,
                preference.raw,
                count as c_int,
                results.as_mut_ptr().cast(),
                &mut found,
            )
        })?;
        let [whole, words] = [HEURISTIC_WORDS, ALGORITHM_WORDS].map(|both| self.vendor.pick(both));
        let plan = |result: &[u64]| {
            let mut plan = Plan { algorithm: [0; 8], workspace_bytes: result[words] };
            plan.algorithm[..words].copy_from_slice(&result[..words]);
            (result[words + 1] as u32 == 0 && plan.workspace_bytes <= bytes).then_some(plan)
        };
        Ok(results.chunks_exact(whole).take(count.min(found.max(0) as usize)).filter_map(plan).collect())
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
