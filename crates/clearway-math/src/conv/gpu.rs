//! What cuDNN and MIOpen have in common: statuses, handles, descriptors, and how a pass is queued.

use std::collections::HashSet;
use std::ffi::{CStr, c_int, c_void};

use clearway::{Device, Stream};
use clearway_driver::loader::{Function, Vendor};

use super::shape::{Pass, Problem};
use super::symbols::{Common, RawHandle, Status, amd, nvidia};
use super::{Algorithm, Element, Operands};
use crate::handles::Handle;
use crate::{Error, Result};

type Create = unsafe extern "C" fn(*mut usize) -> Status;
type Destroy = unsafe extern "C" fn(usize) -> Status;

pub(super) struct Session {
    pub raw: RawHandle,
    vendor: Vendor,
    destroy: Destroy,
    /// MIOpen keeps its kernels for each handle.
    pub compiled: HashSet<Algorithm>,
}

impl Handle for Session {
    /// MIOpen's has rocBLAS and hipBLASLt handles, whose memory two streams must not share.
    fn keeps_scratch(&self) -> bool {
        self.vendor == Vendor::Hip
    }

    fn destroy(self) {
        // SAFETY: the handle is live, and this was its only owner.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// It is host memory, which no queued work uses.
pub(super) struct Descriptor {
    pub raw: usize,
    destroy: Destroy,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and this is its only owner.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// One pass, as a library is told of it.
pub(super) struct Described {
    /// In the order that the library takes them.
    pub tensors: [Descriptor; 3],
    pub convolution: Descriptor,
}

impl Described {
    /// The two tensors that are read, the convolution, and the result.
    pub(super) fn raw(&self) -> (usize, usize, usize, usize) {
        (self.tensors[0].raw, self.tensors[1].raw, self.convolution.raw, self.tensors[2].raw)
    }
}

/// Of the three passes' functions, the one for `problem`.
pub(super) fn of_pass<T>(problem: &Problem, [forward, data, filter]: [T; 3]) -> T {
    match problem.pass {
        Pass::Forward => forward,
        Pass::BackwardData => data,
        Pass::BackwardFilter => filter,
    }
}

/// The name of an algorithm, which may be newer than our list.
pub(super) fn name_of(names: &[(c_int, &str)], number: c_int) -> String {
    names
        .iter()
        .find(|known| known.0 == number)
        .map_or_else(|| format!("algo-{number}"), |known| known.1.to_owned())
}

/// Leaves out the algorithms that the library failed to size. If none is left, such a failure is the answer.
pub(super) fn sized(listed: Vec<Result<Algorithm>>) -> Result<Vec<Algorithm>> {
    let has_any = listed.iter().any(Result::is_ok);
    listed.into_iter().filter(|one| one.is_ok() || !has_any).collect()
}

/// A checked convolution's sizes all fit.
pub(super) fn ints<const N: usize>(sizes: [usize; N]) -> [c_int; N] {
    sizes.map(|size| size as c_int)
}

/// Makes calls to one vendor's library, for one device.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub device: &'a Device,
    pub vendor: Vendor,
    pub common: &'a Common,
}

impl Caller<'_> {
    pub(super) fn call<F>(self, function: Function<F>, body: impl FnOnce(F) -> Status) -> Result<()> {
        let status = body(function.pointer);
        if status == self.vendor.pick(&[nvidia::SUCCESS, amd::SUCCESS]) {
            return Ok(());
        }
        // SAFETY: it takes any number, and gives a static C string.
        let text =
            unsafe { (self.common.describe_status.pointer)(status).as_ref().map(|it| CStr::from_ptr(it)) };
        let next = match self.is_refusal(status) {
            true => "Try another algorithm, element type or layout",
            false => self.vendor.pick(&[
                "Look for an earlier failure on the device, or set CUDNN_LOGLEVEL_DBG=1 and CUDNN_LOGDEST_DBG=stderr",
                "Look for an earlier failure on the device, or set MIOPEN_LOG_LEVEL=5",
            ]),
        };
        let text = text.unwrap_or(c"unknown").to_string_lossy();
        Err(Error::library(self.device, function.name, status, format!("{text}. {next}")))
    }

    /// Like [`Self::call`], but the library may answer that it cannot do this, which gives `false`.
    pub(super) fn ask<F>(self, function: Function<F>, body: impl FnOnce(F) -> Status) -> Result<bool> {
        match self.call(function, body) {
            Err(Error::Library(error)) if self.is_refusal(error.code) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn is_refusal(self, status: Status) -> bool {
        match self.vendor {
            // The thousands are the category, and the rest is the reason.
            Vendor::Cuda => status / 1000 * 1000 == nvidia::NOT_SUPPORTED,
            Vendor::Hip => [amd::NOT_IMPLEMENTED, amd::UNSUPPORTED].contains(&status),
        }
    }

    /// The device is current.
    pub(super) fn session(self) -> Result<Session> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live local.
        self.call(self.common.create, |create| unsafe { create(&mut raw) })?;
        Ok(Session {
            raw,
            vendor: self.vendor,
            destroy: self.common.destroy.pointer,
            compiled: HashSet::new(),
        })
    }

    /// # Safety
    /// `destroy` is the function for what `create` makes.
    pub(super) unsafe fn descriptor(
        self,
        create: Function<Create>,
        destroy: Function<Destroy>,
    ) -> Result<Descriptor> {
        let mut raw = 0;
        // SAFETY: the pointer is to a live local.
        self.call(create, |create| unsafe { create(&mut raw) })?;
        Ok(Descriptor { raw, destroy: destroy.pointer })
    }

    /// Both libraries count a tensor's elements in an `int`.
    pub(super) fn check_size(self, problem: &Problem) -> Result<()> {
        match problem.lens().into_iter().find(|&len| c_int::try_from(len).is_err()) {
            None => Ok(()),
            Some(len) => Err(Error::Unsupported(format!(
                "{problem} has a tensor of {len} elements, but {} takes at most {}: split the batch",
                self.device.name(),
                c_int::MAX
            ))),
        }
    }

    /// Has `run` queue a pass on the session's stream, given the operands and the algorithm's workspace.
    ///
    /// # Safety
    /// `run` queues work through this session only. That work stays within the operands and the
    /// algorithm's workspace, and writes only the last of each.
    pub(super) unsafe fn launch<T: Element>(
        self,
        (stream, session): (&Stream, &Session),
        algorithm: &Algorithm,
        operands: Operands<'_, T>,
        run: impl FnOnce([*const c_void; 2], *mut c_void, *mut c_void) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the session is live and ours, and its stream is the one that the work must be queued on.
        // The caller vouches for the rest.
        stream.with_workspace(algorithm.workspace_bytes(), |workspace| unsafe {
            stream.launch(operands, |raw, (a, b, c)| {
                self.device.interop().while_current(|| {
                    self.call(self.common.set_stream, |set| set(session.raw, raw))?;
                    run([a.cast(), b.cast()], c.cast(), workspace)
                })
            })
        })???
    }
}
