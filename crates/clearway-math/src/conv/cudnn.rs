//! Convolutions through cuDNN. Its heuristics list the algorithms, and run nothing.

use std::ffi::c_int;
use std::sync::Arc;

use clearway::{Device, Stream};
use clearway_driver::loader::Vendor;

use super::element::Kind;
use super::gpu::{Caller, Described, Session, ints, name_of, of_pass, sized};
use super::shape::{Layout, Pass, Problem};
use super::symbols::nvidia::*;
use super::symbols::{CUDNN, Common, Estimate, MathType, Nvidia};
use super::{Algorithm, Element, Operands};
use crate::Result;
use crate::handles::{Demand, HandlePool};

/// More than any pass has, with each algorithm listed for each kind of arithmetic.
const MOST_ESTIMATES: usize = 32;

pub(super) struct Cudnn {
    pub version: String,
    common: Common,
    api: Nvidia,
    pool: Arc<HandlePool<Session>>,
}

/// cuDNN takes the filter before the output's gradient.
fn reorder<T>(problem: &Problem, operands: &mut [T]) {
    if problem.pass == Pass::BackwardData {
        operands.swap(0, 1);
    }
}

impl Cudnn {
    pub(super) fn load(device: &Device) -> Result<Self> {
        let library = device.interop().load(CUDNN)?;
        // SAFETY: it is cuDNN.
        let (common, api) =
            unsafe { (Common::find(&library, Vendor::Cuda)?, Nvidia::find(&library, Vendor::Cuda)?) };
        // SAFETY: it takes nothing, and needs no device.
        let number = unsafe { (api.version.pointer)() };
        let version = format!("cuDNN {}.{}.{}", number / 10_000, number / 100 % 100, number % 100);
        Ok(Self { version, common, api, pool: HandlePool::of(device) })
    }

    fn caller<'a>(&'a self, device: &'a Device) -> Caller<'a> {
        Caller { device, vendor: Vendor::Cuda, common: &self.common }
    }

    pub(super) fn warm_up(&self, device: &Device, demand: Demand) -> Result<()> {
        self.pool.warm_up(device, demand, self.common.create.name, || self.caller(device).session())
    }

    pub(super) fn release_handles(&self) -> usize {
        self.pool.release()
    }

    fn describe(&self, caller: Caller<'_>, problem: &Problem, math: MathType) -> Result<Described> {
        let (api, common, conv) = (&self.api, &self.common, &problem.conv);
        let format = if conv.layout == Layout::Nhwc { NHWC } else { NCHW };
        let data = match problem.kind {
            Kind::F32 => F32,
            Kind::F16 => F16,
            Kind::Bf16 => BF16,
        };
        // SAFETY: each descriptor is made, set and destroyed by the functions of its own kind.
        unsafe {
            let image = |sizes| -> Result<_> {
                let (tensor, [n, c, h, w]) =
                    (caller.descriptor(common.create_tensor, common.destroy_tensor)?, ints(sizes));
                caller.call(api.set_tensor, |set| set(tensor.raw, format, data, n, c, h, w)).map(|()| tensor)
            };
            let (filter, [k, c, r, s]) =
                (caller.descriptor(api.create_filter, api.destroy_filter)?, ints(conv.filter));
            caller.call(api.set_filter, |set| set(filter.raw, data, format, k, c, r, s))?;
            let convolution = caller.descriptor(common.create_convolution, common.destroy_convolution)?;
            let (raw, [p, u, d]) = (convolution.raw, [conv.padding, conv.stride, conv.dilation].map(ints));
            caller.call(api.set_convolution, |set| {
                set(raw, p[0], p[1], u[0], u[1], d[0], d[1], UNFLIPPED, F32)
            })?;
            caller.call(common.set_groups, |set| set(raw, conv.groups as c_int))?;
            caller.call(api.set_math, |set| set(raw, math))?;
            let mut tensors = problem.operands([image(conv.input)?, filter, image(problem.output)?]);
            reorder(problem, &mut tensors);
            Ok(Described { tensors, convolution })
        }
    }

    pub(super) fn algorithms(&self, stream: &Stream, problem: &Problem) -> Result<Vec<Algorithm>> {
        let caller = self.caller(stream.device());
        caller.check_size(problem)?;
        let session = self.pool.lease(stream, self.common.create.name, || caller.session())?;
        stream.device().interop().while_current(|| self.list(caller, &session, problem))?
    }

    fn list(&self, caller: Caller<'_>, session: &Session, problem: &Problem) -> Result<Vec<Algorithm>> {
        // By default cuDNN would round `f32` operands to the 10 bits of TF32.
        let is_wide = problem.kind == Kind::F32;
        let described =
            self.describe(caller, problem, if is_wide { FULL_PRECISION } else { TENSOR_CORES })?;
        let (api, (a, b, conv, c)) = (&self.api, described.raw());
        let (mut estimates, mut count) = ([Estimate::default(); MOST_ESTIMATES], 0);
        // SAFETY: the handle and the descriptors are live, and there is room for the answers asked for.
        caller.ask(of_pass(problem, [api.list_forward, api.list_data, api.list_filter]), |list| unsafe {
            list(session.raw, a, b, conv, c, MOST_ESTIMATES as c_int, &mut count, estimates.as_mut_ptr())
        })?;
        let mut algorithms = Vec::<Result<Algorithm>>::new();
        for estimate in estimates.iter().take(count as usize).filter(|it| it.status == SUCCESS) {
            let (math, suffix) = match estimate.math {
                _ if is_wide => (FULL_PRECISION, ""),
                DEFAULT_MATH | FULL_PRECISION => (DEFAULT_MATH, ""),
                _ => (TENSOR_CORES, "-tensor-op"),
            };
            let (number, mut bytes) = ((math as u64) << 32 | u64::from(estimate.algorithm as u32), 0);
            if algorithms.iter().flatten().any(|known| known.number == number) {
                continue;
            }
            // The estimate's own size may be for other arithmetic than ours.
            // SAFETY: the handle and the descriptors are live, and the pointer is to a live local.
            let is_supported = unsafe {
                caller.call(api.set_math, |set| set(conv, math))?;
                caller.ask(of_pass(problem, [api.size_forward, api.size_data, api.size_filter]), |size| {
                    size(session.raw, a, b, conv, c, estimate.algorithm, &mut bytes)
                })
            };
            let name =
                name_of(of_pass(problem, [FORWARD_NAMES, DATA_NAMES, FILTER_NAMES]), estimate.algorithm);
            let is_deterministic = estimate.determinism == DETERMINISTIC;
            let algorithm = Algorithm::new(problem, number, name + suffix, bytes as u64, is_deterministic);
            algorithms.extend(is_supported.map(|is| is.then_some(algorithm)).transpose());
        }
        sized(algorithms)
    }

    pub(super) fn queue<T: Element>(
        &self,
        stream: &Stream,
        algorithm: &Algorithm,
        operands: Operands<'_, T>,
    ) -> Result<()> {
        let (api, caller, problem) = (&self.api, self.caller(stream.device()), &algorithm.problem);
        let session = self.pool.lease(stream, self.common.create.name, || caller.session())?;
        let described = self.describe(caller, problem, (algorithm.number >> 32) as MathType)?;
        let (of_a, of_b, conv, of_c) = described.raw();
        let (number, bytes) = (algorithm.number as c_int, algorithm.workspace_bytes() as usize);
        let [one, zero] = [&1f32, &0f32].map(|factor| std::ptr::from_ref(factor).cast());
        // SAFETY: the descriptors are those of the problem that the operands were checked against, and cuDNN is
        // told the workspace's size. The factors are static, and `f32` is their type for all of our elements.
        unsafe {
            caller.launch((stream, &session), algorithm, operands, |mut read, c, workspace| {
                reorder(problem, &mut read);
                caller.call(of_pass(problem, [api.run_forward, api.run_data, api.run_filter]), |run| {
                    run(
                        session.raw,
                        one,
                        of_a,
                        read[0],
                        of_b,
                        read[1],
                        conv,
                        number,
                        workspace,
                        bytes,
                        zero,
                        of_c,
                        c,
                    )
                })
            })
        }
    }
}
