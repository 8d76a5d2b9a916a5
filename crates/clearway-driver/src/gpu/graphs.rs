//! Captures and graphs, and keeping their host functions alive: the driver holds only raw pointers.
//!
//! Every `unsafe` method here has the contract of the [`Device`](crate::Device) method of its name.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;

use super::context::{Context, Health};
use super::symbols::*;
use crate::{Error, RawGraph, RawStream, RepeatingHostFunction, Result, capture};

type Repeating = (RepeatingHostFunction, Arc<Health>);

/// Host functions to which the driver has pointers. Unless they are released, they are leaked, since a
/// graph can outlive the backend.
#[derive(Default)]
struct Kept(ManuallyDrop<Vec<Arc<Repeating>>>);

impl Kept {
    fn release(self) {
        drop(ManuallyDrop::into_inner(self.0));
    }
}

struct Instance {
    context: ContextHandle,
    executable: Executable,
    functions: Kept,
}

/// No driver call is made, and no function dropped, under its lock.
#[derive(Default)]
pub(super) struct Registry(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// The captures that we began, since the driver does not tell the id of an invalidated one.
    origins: HashMap<Stream, CaptureId>,
    captured: HashMap<CaptureId, Kept>,
    /// A graph's handle is its index plus one.
    instances: Slab<Instance>,
}

impl Context {
    fn registry(&self) -> MutexGuard<'_, Tables> {
        self.driver.registry.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn graphs(&self, call: &'static str) -> Result<&Graphs> {
        self.table(call, &self.driver.graphs, "capture graphs")
    }

    pub(super) fn began_capture_on(&self, stream: Stream) -> bool {
        self.registry().origins.contains_key(&stream)
    }

    pub(super) unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        let begin = self.graphs("begin_capture")?.begin;
        capture::check_capturable(begin.name, RawStream(stream))?;
        // SAFETY: the caller's handle is live.
        let id = unsafe {
            self.call(begin, format_args!("capturing stream {stream:#x}"), |begin| {
                begin(stream, CAPTURE_RELAXED)
            })?;
            self.capture_id(stream).or_else(|_| self.capture_id(stream))
        };
        // If another thread has invalidated it already, it holds no function and `end_capture` says so.
        if let Ok(Some(id)) = id {
            self.registry().origins.insert(stream, id);
        }
        Ok(())
    }

    pub(crate) unsafe fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        self.admit("capture_id")?;
        // The default stream never captures, and asking about it fails while a blocking stream does.
        let (Ok(graphs), false) = (&self.driver.graphs, stream == RawStream::DEFAULT.0) else {
            return Ok(None);
        };
        let (mut status, mut id) = (NOT_CAPTURING, 0);
        let what = format_args!("asking for the capture of stream {stream:#x}");
        // SAFETY: the caller's handle is live. It writes two locals, and the other results are optional.
        self.call(graphs.capture_info, what, |ask| unsafe {
            match ask(stream, &mut status, &mut id, ptr::null_mut(), ptr::null_mut(), ptr::null_mut()) {
                SUCCESS if status != NOT_CAPTURING && status != CAPTURING => CAPTURE_INVALIDATED,
                other => other,
            }
        })?;
        Ok((status == CAPTURING).then_some(id))
    }

    pub(super) fn captures_on_a_blocking_stream(&self) -> Result<bool> {
        let Ok(graphs) = &self.driver.graphs else { return self.admit("capture_id").map(|()| false) };
        let (what, mut status, mut id) = (format_args!("asking for captures"), NOT_CAPTURING, 0);
        // SAFETY: the default stream is always live. It writes two locals, and the other results are optional.
        let answered = self.call_allowing(CAPTURE_IMPLICIT, graphs.capture_info, what, |ask| unsafe {
            ask(RawStream::DEFAULT.0, &mut status, &mut id, ptr::null_mut(), ptr::null_mut(), ptr::null_mut())
        })?;
        Ok(!answered)
    }

    pub(super) unsafe fn launch_repeating_host_function(
        &self,
        stream: Stream,
        function: RepeatingHostFunction,
    ) -> Result<()> {
        // SAFETY: the caller's handle is live.
        let Some(id) = unsafe { self.capture_id(stream) }? else {
            // SAFETY: as above, and the caller keeps the stream out of a capture meanwhile.
            return unsafe { self.launch(stream, Box::new(move || function())) };
        };
        let kept = Arc::new((function, self.health.clone()));
        let (what, argument) = (format_args!("capturing a host function"), Arc::as_ptr(&kept).cast_mut());
        // SAFETY: the handle is live, and `kept` is kept below for as long as a graph can call it.
        self.call(self.driver.core.launch_host_function, what, |queue| unsafe {
            queue(stream, run_repeating, argument.cast())
        })?;
        self.registry().captured.entry(id).or_default().0.push(kept);
        Ok(())
    }

    pub(super) unsafe fn end_capture(&self, stream: Stream) -> Result<RawGraph> {
        let graphs = self.graphs("end_capture")?;
        let mut registry = self.registry();
        let id = registry.origins.remove(&stream);
        let functions = id.and_then(|id| registry.captured.remove(&id)).unwrap_or_default();
        drop(registry);

        let (what, mut graph, mut executable) =
            (format_args!("ending the capture of stream {stream:#x}"), 0, 0);
        // SAFETY: the caller's handle is live, and the pointers are to locals. The graph is the one just
        // made, and an executable does not need it.
        let made = unsafe {
            let mut end = || self.call(graphs.end, what, |end| end(stream, &mut graph));
            // A capture that stayed open would hold up every fence and release on the device.
            let is_open = |error: &Error| error.may_pass() && matches!(self.capture_id(stream), Ok(Some(_)));
            end().or_else(|error| if is_open(&error) { end() } else { Err(error) }).and_then(|()| {
                let made = self.call(graphs.instantiate, what, |make| make(&mut executable, graph, 0));
                // Only a failed device refuses this, and the next call reports that.
                let _ = self.call(graphs.destroy, what, |destroy| destroy(graph));
                made
            })
        };
        if let Err(error) = made {
            if matches!(error.code, Some(CAPTURE_INVALIDATED | CAPTURE_UNJOINED)) {
                // SAFETY: the caller's handle is live.
                unsafe { self.leave_failed_capture(graphs, stream) };
            }
            functions.release();
            return Err(error);
        }
        Ok(RawGraph(
            self.registry().instances.insert(Instance { context: self.raw, executable, functions }) + 1,
        ))
    }

    /// Most releases of HIP keep the streams of a failed capture in it, and crash if it is ended twice.
    /// They let an invalidated capture begin again, and the end of that empty one frees all of its streams.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn leave_failed_capture(&self, graphs: &Graphs, stream: Stream) {
        let (what, mut graph) = (format_args!("leaving the failed capture of stream {stream:#x}"), 0);
        // SAFETY: the caller's handle is live, the pointer is to a local, and the graph is the one just made.
        unsafe {
            match self.capture_id(stream) {
                Ok(None) => return,
                // A fork that was never joined leaves it valid, and a query invalidates it.
                Ok(Some(_)) => _ = self.ask(self.driver.core.query_stream, what, |query| query(stream)),
                Err(_) => {}
            }
            // The caller reports the first failure, which says more than any of these.
            let _ = self
                .call(graphs.begin, what, |begin| begin(stream, CAPTURE_RELAXED))
                .and_then(|()| self.call(graphs.end, what, |end| end(stream, &mut graph)))
                .and_then(|()| self.call(graphs.destroy, what, |destroy| destroy(graph)));
        }
    }

    fn executable(&self, call: &'static str, graph: RawGraph) -> Result<Executable> {
        let registry = self.registry();
        let found = registry.instances.get(graph.0.wrapping_sub(1)).filter(|found| found.context == self.raw);
        found
            .map(|found| found.executable)
            .ok_or_else(|| capture::dead_graph(call, graph, format_args!("{self}")))
    }

    pub(super) unsafe fn launch_graph(&self, graph: RawGraph, stream: Stream) -> Result<()> {
        let launch = self.graphs("launch_graph")?.launch;
        let executable = self.executable(launch.name, graph)?;
        let what = format_args!("launching graph {} in stream {stream:#x}", graph.0);
        // SAFETY: the caller's handles are live, and it keeps the graph's memory valid.
        self.call(launch, what, |launch| unsafe { launch(executable, stream) })
    }

    pub(super) unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        let destroy = self.graphs("destroy_graph")?.destroy_executable;
        let executable = self.executable(destroy.name, graph)?;
        // SAFETY: the caller gives up a live handle.
        self.call(destroy, format_args!("destroying graph {}", graph.0), |destroy| unsafe {
            destroy(executable)
        })?;
        let removed = self.registry().instances.try_remove(graph.0 - 1);
        // The caller vouches that every launch has ended.
        removed.into_iter().for_each(|instance| instance.functions.release());
        Ok(())
    }
}

/// # Safety
/// `kept` points to a live `Repeating`.
unsafe extern "C" fn run_repeating(kept: *mut c_void) {
    // SAFETY: it is released only with a failed capture, or with a graph whose launches have ended.
    let (function, health) = unsafe { &*kept.cast::<Repeating>() };
    health.run(&**function);
}
