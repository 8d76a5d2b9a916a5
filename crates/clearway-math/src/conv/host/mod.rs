//! Convolutions on a host device.
//!
//! The kernels work on `f32`. The 16-bit types are widened in the workspace, and their results are rounded
//! once. No sum is split among threads, so every algorithm is deterministic.

mod contraction;
mod kernels;
mod lowering;
mod machine;
mod staging;
#[cfg(test)]
mod tests;
mod transforms;
mod vector;
mod winograd;

use std::slice::{from_raw_parts, from_raw_parts_mut};

use clearway::Stream;

use self::contraction::Packed;
use self::lowering::Lowering;
use self::machine::{Arena, Machine, SharedSlice};
use self::staging::TASK_ELEMENTS;
use self::winograd::Winograd;
use super::element::Kind;
use super::shape::{Layout, Pass, Problem, Tensor};
use super::{Algorithm, Element, Operands};
use crate::Result;

/// Raise it when a change to the kernels makes stored choices stale.
const REVISION: u32 = 1;
/// With fewer multiplications than this, waking another thread costs more than it saves.
const SMALL: f64 = 1e6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Method {
    Direct,
    PaddedDirect,
    Im2col,
    Winograd2,
    Winograd4,
    Depthwise,
}

/// In the order of the enumeration, so that an algorithm's number is its place here.
const METHODS: [(Method, &str); 6] = [
    (Method::Direct, "direct"),
    (Method::PaddedDirect, "direct-padded"),
    (Method::Im2col, "im2col"),
    (Method::Winograd2, "winograd-2x2"),
    (Method::Winograd4, "winograd-4x4"),
    (Method::Depthwise, "depthwise"),
];

/// All that the speed of an algorithm depends on, besides the processor's model.
pub(super) fn version() -> String {
    let Machine { kernels, threads } = Machine::this();
    format!("host convolutions {REVISION}, {}, {threads} threads", kernels.name)
}

/// The algorithms that can compute the problem, the likeliest to be fastest first.
pub(super) fn algorithms(problem: &Problem) -> Vec<Algorithm> {
    let conv = &problem.conv;
    let [filters, channels] = [conv.filter[0] / conv.groups, conv.filter[1]];
    let pixels = problem.output[0] * problem.output[2] * problem.output[3];
    // Winograd's transforms pay once there are many channels to each, and many tiles to each filter.
    let pays = |least_pixels| filters.min(channels) >= 32 && pixels >= least_pixels;
    // A direct product has a vector of the result's channels, and im2col one of its pixels.
    let is_narrow = (if problem.pass == Pass::BackwardData { channels } else { filters }) < 12;
    let rank = |method| match method {
        Method::Depthwise => 0,
        Method::Winograd4 if pays(700) => 1,
        Method::Winograd2 if pays(300) => 2,
        Method::Im2col if is_narrow => 3,
        Method::PaddedDirect => 4,
        Method::Direct => 5,
        _ => 6,
    };
    let mut methods = METHODS;
    methods.sort_by_key(|&(method, _)| rank(method));
    let algorithm = |(method, name): (Method, &str)| {
        let workspace_bytes = Plan::new(Machine::this(), problem, method)?.workspace_bytes();
        Some(Algorithm::new(problem, method as u64, name, workspace_bytes, true))
    };
    methods.into_iter().filter_map(algorithm).collect()
}

pub(super) fn queue<T: Element>(
    stream: &Stream,
    algorithm: &Algorithm,
    operands: Operands<'_, T>,
) -> Result<()> {
    let plan = Plan::new(Machine::this(), &algorithm.problem, METHODS[algorithm.number as usize].0);
    let plan = plan.unwrap_or_else(|| unreachable!("only an algorithm with a plan is listed"));
    Ok(stream.with_workspace(plan.workspace_bytes(), |workspace| {
        let workspace = workspace.expose_provenance();
        // SAFETY: this closure was queued within `with_workspace`, so while it runs that many aligned bytes
        // are its own. On a host device they are mapped, and any are a valid `f32`.
        stream.run_repeating(operands, move |(a, b, c)| unsafe {
            plan.run(a, b, c, SharedSlice(std::ptr::with_exposed_provenance_mut(workspace)));
        })
    })??)
}

/// A method for one problem. Its numbers are places in the workspace.
struct Plan {
    machine: Machine,
    problem: Problem,
    /// The operands in `f32`, if they are not.
    widened: Option<[usize; 3]>,
    /// The operands that are images, with their channels last, if the method needs that and they are not.
    reordered: [Option<usize>; 3],
    core: Core,
    elements: usize,
}

enum Core {
    Winograd(Box<Winograd>),
    Products(Box<Products>),
}

struct Products {
    lowering: Lowering,
    order: Packed,
    /// The image with its margins, and their sizes.
    padded: Option<(usize, [[usize; 2]; 2])>,
    /// The threads' panels and sums, and each thread's share of them.
    scratch: Option<(usize, usize)>,
    lens: [usize; 3],
}

impl Plan {
    /// `None` if the method cannot compute the problem, or would do just what another does.
    fn new(machine: Machine, problem: &Problem, method: Method) -> Option<Self> {
        let (conv, mut arena) = (&problem.conv, Arena::default());
        let work = problem.output.iter().chain(&conv.filter[1..]).map(|&size| size as f64).product::<f64>();
        let machine = if work < SMALL { Machine { threads: 1, ..machine } } else { machine };
        let widened = (problem.kind != Kind::F32).then(|| problem.lens().map(|len| arena.take(len)));
        let (mut tensors, mut reordered) = (problem.operands(problem.tensors()), [None; 3]);
        if matches!(method, Method::Winograd2 | Method::Winograd4 | Method::Depthwise)
            && conv.layout == Layout::Nchw
        {
            for at in (0..3).filter(|&at| problem.operands([true, false, true])[at]) {
                tensors[at] = Tensor::new(tensors[at].sizes, Layout::Nhwc);
                reordered[at] = Some(arena.take(tensors[at].len()));
            }
        }
        let core = match method {
            Method::Winograd2 | Method::Winograd4 => {
                let side = if method == Method::Winograd2 { 2 } else { 4 };
                Core::Winograd(
                    winograd::applies(problem)
                        .then(|| Winograd::new(machine, problem, side, &mut arena).into())?,
                )
            }
            Method::Depthwise if conv.groups == 1 || conv.filter[..2] != [conv.groups, 1] => return None,
            _ => Core::Products(Products::new(machine, (problem, tensors), method, &mut arena)?.into()),
        };
        Some(Self { machine, problem: *problem, widened, reordered, core, elements: arena.elements })
    }

    fn workspace_bytes(&self) -> u64 {
        (self.elements * size_of::<f32>()) as u64
    }

    /// # Safety
    /// The workspace is the caller's own, and has [`Self::workspace_bytes`].
    unsafe fn run<T: Element>(&self, a: &[T], b: &[T], c: &mut [T], workspace: SharedSlice) {
        assert!([a.len(), b.len(), c.len()] == self.problem.lens() && T::KIND == self.problem.kind);
        let Some(places) = self.widened else {
            let tensors = [a.as_ptr().cast_mut(), b.as_ptr().cast_mut(), c.as_mut_ptr()];
            // SAFETY: they are the problem's operands in `f32` (checked above), and only `c` is written.
            return unsafe { self.run_wide(tensors.map(|start| SharedSlice(start.cast())), workspace) };
        };
        for (from, place) in [a, b].into_iter().zip(places) {
            // SAFETY: the plan took this part of the workspace for that operand.
            let to = unsafe { from_raw_parts_mut(workspace.at(place), from.len()) };
            let tasks = from.chunks(TASK_ELEMENTS).zip(to.chunks_mut(TASK_ELEMENTS));
            self.machine.for_each(tasks, |_, (from, to)| T::widen(from, to));
        }
        // SAFETY: those parts hold the operands, and nothing else in the plan overlaps them.
        let sums = unsafe {
            self.run_wide(places.map(|place| SharedSlice(workspace.at(place))), workspace);
            from_raw_parts(workspace.at(places[2]), c.len())
        };
        let tasks = sums.chunks(TASK_ELEMENTS).zip(c.chunks_mut(TASK_ELEMENTS));
        self.machine.for_each(tasks, |_, (from, to)| T::narrow(from, to));
    }

    /// # Safety
    /// As for [`Self::run`], and `given` are the problem's operands. Nobody else writes them or reads the last.
    unsafe fn run_wide(&self, given: [SharedSlice; 3], workspace: SharedSlice) {
        let tensors =
            [0, 1, 2].map(|at| self.reordered[at].map_or(given[at], |it| SharedSlice(workspace.at(it))));
        let sizes = self.problem.operands(self.problem.tensors()).map(|tensor| tensor.sizes);
        // SAFETY: each copy has a part of the workspace to itself, and the core was planned for the operands
        // as they then lie.
        unsafe {
            for at in (0..2).filter(|&at| self.reordered[at].is_some()) {
                staging::change_layout(self.machine, sizes[at], Layout::Nhwc, [given[at], tensors[at]]);
            }
            match &self.core {
                Core::Winograd(winograd) => winograd.run(tensors, workspace),
                Core::Products(products) => products.run(self, tensors, workspace),
            }
            if self.reordered[2].is_some() {
                staging::change_layout(self.machine, sizes[2], Layout::Nchw, [tensors[2], given[2]]);
            }
        }
    }
}

impl Products {
    fn new(
        machine: Machine,
        (problem, mut tensors): (&Problem, [Tensor; 3]),
        method: Method,
        arena: &mut Arena,
    ) -> Option<Self> {
        let (order, uses_workspace) = match method {
            Method::Direct => (Packed::Direct, false),
            Method::Depthwise => (Packed::Depthwise, false),
            Method::Im2col => (Packed::Columns, true),
            _ => (Packed::Direct, true),
        };
        let (margins, mut padded) =
            (if uses_workspace { lowering::margins(problem) } else { [[0; 2]; 2] }, None);
        if margins != [[0; 2]; 2] {
            let ([batch, channels, height, width], [[top, bottom], [left, right]]) =
                (tensors[0].sizes, margins);
            let sizes = [batch, channels, top + height + bottom, left + width + right];
            tensors[0] = Tensor::checked(sizes, problem.conv.layout)?;
            padded = Some((arena.take(tensors[0].len()), margins));
        } else if method == Method::PaddedDirect {
            return None;
        }
        let lowering = Lowering::new(problem, tensors, margins);
        let each = uses_workspace.then(|| contraction::scratch_elements(lowering.contractions(), order));
        let scratch = each.map(|each| (arena.take(machine.threads * each), each));
        Some(Self { lowering, order, padded, scratch, lens: tensors.map(|tensor| tensor.len()) })
    }

    /// # Safety
    /// As for [`Plan::run_wide`], with the operands that these products were planned for.
    unsafe fn run(
        &self,
        Plan { machine, problem, .. }: &Plan,
        mut tensors: [SharedSlice; 3],
        workspace: SharedSlice,
    ) {
        if let Some((place, margins)) = self.padded {
            let (image, to) = (problem.operands(problem.tensors())[0], workspace.at(place));
            // SAFETY: the first is the image, and the plan took the second for its padded copy.
            let copies =
                unsafe { (from_raw_parts(tensors[0].0, image.len()), from_raw_parts_mut(to, self.lens[0])) };
            staging::pad(*machine, (image, problem.conv.layout), margins, copies);
            tensors[0] = SharedSlice(to);
        }
        let scratch = self.scratch.map(|(place, each)| (SharedSlice(workspace.at(place)), each));
        let products = (self.lowering.contractions(), self.order);
        // SAFETY: the scratch was sized for these products, and a lowering writes each result once.
        unsafe { contraction::contract(*machine, products, (tensors, self.lens), scratch) };
    }
}
