//! Convolutions through MIOpen's immediate mode, which lists solutions from its database or a heuristic.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clearway::{Device, Stream};
use clearway_driver::loader::Vendor;

use super::element::Kind;
use super::gpu::{Caller, Described, Session, ints, name_of, of_pass, sized};
use super::shape::{Pass, Problem, Tensor};
use super::symbols::amd::*;
use super::symbols::{Amd, Common, MIOPEN, NO_TF32, Solution};
use super::{Algorithm, Element, Operands};
use crate::handles::{Demand, Handle, HandlePool, Lease};
use crate::{Error, Result};

pub(super) struct Miopen {
    pub version: String,
    common: Common,
    api: Amd,
    has_tf32: bool,
    pool: Arc<HandlePool<Session>>,
    /// What has been run, other than on trial. A warm-up compiles it for every handle.
    used: Mutex<HashSet<Algorithm>>,
}

/// Immediate mode works in the caller's workspace. MIOpen's own allocator would hide memory from the ledger,
/// fall back to host memory without a word, and wait for the device to free. So a request is an error.
extern "C" fn refuse(_: *mut c_void, _: usize) -> *mut c_void {
    null_mut()
}

extern "C" fn free_nothing(_: *mut c_void, _: *mut c_void) {}

/// MIOpen takes the input after whatever else a pass reads.
fn reorder<T>(problem: &Problem, operands: &mut [T]) {
    if problem.pass != Pass::BackwardData {
        operands.swap(0, 1);
    }
}

/// Whether it takes the attribute. Releases with TF32 and without it share a version number.
fn has_tf32(caller: Caller<'_>, api: &Amd) -> Result<bool> {
    // SAFETY: the descriptor is made, set and destroyed by the functions of its own kind.
    unsafe {
        let convolution =
            caller.descriptor(caller.common.create_convolution, caller.common.destroy_convolution)?;
        match caller.call(api.set_attribute, |set| set(convolution.raw, NO_TF32.0, NO_TF32.1)) {
            Err(Error::Library(error)) if error.code == BAD_PARAMETER => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

/// In the first releases with TF32, either variable outranks the attribute.
fn warn_of_overrides() {
    for name in ["MIOPEN_TF32_OVERRIDE", "NVIDIA_TF32_OVERRIDE"] {
        if std::env::var_os(name).is_some_and(|value| value != "0") {
            let advice = "so MIOpen may round f32 convolutions to TF32. Unset it for full precision";
            let _ = writeln!(std::io::stderr(), "clearway: warning: {name} is set, {advice}");
        }
    }
}

impl Miopen {
    pub(super) fn load(device: &Device) -> Result<Self> {
        let library = device.interop().load(MIOPEN)?;
        // SAFETY: it is MIOpen.
        let (common, api) =
            unsafe { (Common::find(&library, Vendor::Hip)?, Amd::find(&library, Vendor::Hip)?) };
        let (caller, [mut major, mut minor, mut patch]) =
            (Caller { device, vendor: Vendor::Hip, common: &common }, [0; 3]);
        // SAFETY: the pointers are to live locals.
        caller.call(api.version, |version| unsafe { version(&mut major, &mut minor, &mut patch) })?;
        let version = format!("MIOpen {major}.{minor}.{patch}");
        // An older release would print an error about the attribute.
        let has_tf32 = (major, minor) >= (3, 5) && has_tf32(caller, &api)?;
        if has_tf32 {
            warn_of_overrides();
        }
        Ok(Self { version, common, api, has_tf32, pool: HandlePool::of(device), used: Mutex::default() })
    }

    fn caller<'a>(&'a self, device: &'a Device) -> Caller<'a> {
        Caller { device, vendor: Vendor::Hip, common: &self.common }
    }

    fn used(&self) -> MutexGuard<'_, HashSet<Algorithm>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It runs as a counted wait, which is also the place to destroy a handle that cannot be used.
    fn create(&self, caller: Caller<'_>) -> Result<Session> {
        let (session, function) = (caller.session()?, self.api.set_allocator);
        // SAFETY: the handle is live, and neither function uses its arguments.
        match caller.call(function, |set| unsafe { set(session.raw, refuse, free_nothing, null_mut()) }) {
            Ok(()) => Ok(session),
            Err(error) => {
                session.destroy();
                Err(error)
            }
        }
    }

    fn lease<'a>(&'a self, stream: &'a Stream) -> Result<Lease<'a, Session>> {
        self.pool.lease(stream, self.common.create.name, || self.create(self.caller(stream.device())))
    }

    pub(super) fn warm_up(&self, device: &Device, demand: Demand) -> Result<()> {
        let (caller, used) = (self.caller(device), self.used().clone());
        self.pool.warm_up(device, demand, self.common.create.name, || self.create(caller))?;
        self.pool.for_each_spare(|session| used.iter().try_for_each(|one| self.compile(caller, session, one)))
    }

    pub(super) fn release_handles(&self) -> usize {
        self.used().clear();
        self.pool.release()
    }

    fn describe(&self, caller: Caller<'_>, problem: &Problem, is_deterministic: bool) -> Result<Described> {
        let (api, common, conv) = (&self.api, &self.common, &problem.conv);
        let data = match problem.kind {
            Kind::F32 => F32,
            Kind::F16 => F16,
            Kind::Bf16 => BF16,
        };
        // SAFETY: each descriptor is made, set and destroyed by the functions of its own kind.
        unsafe {
            let describe = |Tensor { sizes, steps }| -> Result<_> {
                let tensor = caller.descriptor(common.create_tensor, common.destroy_tensor)?;
                let ([n, c, h, w], s) = (ints(sizes), steps.map(|step| step as c_int));
                caller
                    .call(api.set_tensor, |set| set(tensor.raw, data, n, c, h, w, s[0], s[1], s[2], s[3]))?;
                Ok(tensor)
            };
            let convolution = caller.descriptor(common.create_convolution, common.destroy_convolution)?;
            let (raw, [p, u, d]) = (convolution.raw, [conv.padding, conv.stride, conv.dilation].map(ints));
            caller
                .call(api.set_convolution, |set| set(raw, UNFLIPPED, p[0], p[1], u[0], u[1], d[0], d[1]))?;
            caller.call(common.set_groups, |set| set(raw, conv.groups as c_int))?;
            caller.call(api.set_attribute, |set| set(raw, DETERMINISTIC, is_deterministic.into()))?;
            if self.has_tf32 {
                caller.call(api.set_attribute, |set| set(raw, NO_TF32.0, NO_TF32.1))?;
            }
            let [a, b, c] = problem.operands(problem.tensors()).map(describe);
            let mut tensors = [a?, b?, c?];
            reorder(problem, &mut tensors);
            Ok(Described { tensors, convolution })
        }
    }

    /// A solution does not say whether it is deterministic, so MIOpen is asked for a second list with only those.
    pub(super) fn algorithms(&self, stream: &Stream, problem: &Problem) -> Result<Vec<Algorithm>> {
        let caller = self.caller(stream.device());
        caller.check_size(problem)?;
        let session = self.lease(stream)?;
        let list = |is_deterministic| {
            stream
                .device()
                .interop()
                .while_current(|| self.list(caller, &session, problem, is_deterministic))?
        };
        let mut algorithms = list(false)?;
        for one in list(true)? {
            match algorithms.iter_mut().find(|known| known.number == one.number) {
                Some(known) => *known = one,
                None => algorithms.push(one),
            }
        }
        Ok(algorithms)
    }

    fn list(
        &self,
        caller: Caller<'_>,
        session: &Session,
        problem: &Problem,
        is_deterministic: bool,
    ) -> Result<Vec<Algorithm>> {
        let (api, described) = (&self.api, self.describe(caller, problem, is_deterministic)?);
        let ((a, b, conv, c), mut room, mut found) = (described.raw(), 0, 0);
        let count = of_pass(problem, [api.count_forward, api.count_data, api.count_filter]);
        let list = of_pass(problem, [api.list_forward, api.list_data, api.list_filter]);
        let size = of_pass(problem, [api.size_forward, api.size_data, api.size_filter]);
        // SAFETY: the handle and the descriptors are live, and the pointer is to a live local.
        caller.ask(count, |count| unsafe { count(session.raw, a, b, conv, c, &mut room) })?;
        let mut solutions = vec![Solution::default(); room];
        if room > 0 {
            let first = solutions.as_mut_ptr();
            // SAFETY: as above, and there is room for the solutions asked for.
            caller.ask(list, |list| unsafe { list(session.raw, a, b, conv, c, room, &mut found, first) })?;
        }
        let algorithm = |solution: &Solution| {
            // A size from the database can be out of date.
            let mut bytes = 0;
            // SAFETY: as above.
            caller.call(size, |size| unsafe { size(session.raw, a, b, conv, c, solution.id, &mut bytes) })?;
            let name = format!("{}-{}", name_of(NAMES, solution.algorithm), solution.id);
            Ok(Algorithm::new(problem, solution.id, name, bytes as u64, is_deterministic))
        };
        sized(solutions.iter().take(found).map(algorithm).collect())
    }

    /// A first run would do this unseen. It loads a module, which can wait for the device, so it is counted.
    fn compile(&self, caller: Caller<'_>, session: &mut Session, algorithm: &Algorithm) -> Result<()> {
        if session.compiled.contains(algorithm) {
            return Ok(());
        }
        let (api, problem) = (&self.api, &algorithm.problem);
        let described = self.describe(caller, problem, algorithm.is_deterministic())?;
        let (function, (a, b, conv, c)) =
            (of_pass(problem, [api.compile_forward, api.compile_data, api.compile_filter]), described.raw());
        caller.device.interop().may_wait(function.name, || {
            // SAFETY: the handle and the descriptors are live.
            caller.call(function, |compile| unsafe { compile(session.raw, a, b, conv, c, algorithm.number) })
        })??;
        session.compiled.insert(algorithm.clone());
        Ok(())
    }

    pub(super) fn queue<T: Element>(
        &self,
        stream: &Stream,
        algorithm: &Algorithm,
        operands: Operands<'_, T>,
    ) -> Result<()> {
        let (api, caller, problem) = (&self.api, self.caller(stream.device()), &algorithm.problem);
        let mut session = self.lease(stream)?;
        self.compile(caller, &mut session, algorithm)?;
        if !clearway::tune::is_searching() && !self.used().contains(algorithm) {
            self.used().insert(algorithm.clone());
        }
        let described = self.describe(caller, problem, algorithm.is_deterministic())?;
        let ((of_a, of_b, conv, of_c), bytes) = (described.raw(), algorithm.workspace_bytes() as usize);
        // SAFETY: the descriptors are those of the problem that the operands were checked against, and MIOpen
        // is told the workspace's size.
        unsafe {
            caller.launch((stream, &session), algorithm, operands, |mut read, c, workspace| {
                reorder(problem, &mut read);
                caller.call(of_pass(problem, [api.run_forward, api.run_data, api.run_filter]), |run| {
                    run(
                        session.raw,
                        of_a,
                        read[0],
                        of_b,
                        read[1],
                        conv,
                        of_c,
                        c,
                        workspace,
                        bytes,
                        algorithm.number,
                    )
                })
            })
        }
    }
}
