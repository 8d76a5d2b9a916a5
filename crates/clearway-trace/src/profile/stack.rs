//! What a thread is in the middle of, at the time that a pass has reached.

use std::ops::Range;

use super::class::Class;
use super::names::{Names, UNNAMED};
use super::store::Span;

/// Python's own limit is a thousand. Past this, a frame replaces the innermost one.
const MAX_DEPTH: usize = 2048;
/// How far down a frame that has ended is looked for. This bounds the work for a trace that never nests.
const MAX_BURIED: usize = 32;

/// The place in the program that a call is made from, as indices of names.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct CallSite {
    /// The innermost operator, or else annotation.
    operator: u32,
    /// The innermost function outside PyTorch.
    program: u32,
    /// The function of PyTorch that this called, unless an operator says more.
    entry: u32,
}

impl CallSite {
    pub(super) fn operator_name(self, names: &Names) -> &str {
        names.get(self.operator)
    }

    pub(super) fn operator(self, names: &Names) -> Option<String> {
        (self.operator != UNNAMED).then(|| names.get(self.operator).into())
    }

    pub(super) fn python(self, names: &Names) -> Option<String> {
        let lines = [self.program, self.entry].into_iter().filter(|&name| name != UNNAMED);
        Some(lines.map(|name| names.get(name)).collect::<Vec<_>>().join(" > "))
            .filter(|text| !text.is_empty())
    }
}

/// What a span inherits from those around it.
#[derive(Clone, Copy, Default)]
pub(super) struct Context {
    pub(super) place: CallSite,
    pub(super) in_operator: bool,
    /// The innermost operator has not run before in this process.
    pub(super) in_first_run: bool,
    pub(super) in_empty_cache: bool,
    pub(super) in_profiler: bool,
    /// The kind of collective that is being issued.
    pub(super) issuing: Option<u32>,
}

impl Context {
    /// The context inside a frame.
    fn enter(mut self, frame: &Frame) -> Self {
        self.in_empty_cache |= frame.empties_cache;
        match frame.class {
            Class::Program => (self.place.program, self.place.entry) = (frame.name, UNNAMED),
            Class::Framework | Class::Profiler => {
                self.in_profiler |= frame.class == Class::Profiler;
                if self.place.entry == UNNAMED {
                    self.place.entry = frame.name;
                }
            }
            Class::Annotation if frame.name != UNNAMED => self.place.operator = frame.name,
            Class::Operator => {
                (self.place.operator, self.place.entry) = (frame.name, UNNAMED);
                (self.in_operator, self.in_first_run) = (true, frame.is_first_run);
            }
            Class::Issue => (self.in_operator, self.issuing) = (true, Some(frame.name)),
            _ => {}
        }
        self
    }
}

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) end: i64,
    pub(super) class: Class,
    pub(super) name: u32,
    is_first_run: bool,
    empties_cache: bool,
    /// The first end among this frame and those around it.
    first_end: i64,
    context: Context,
}

#[derive(Default)]
pub(super) struct Stack {
    frames: Vec<Frame>,
    /// When a span of the thread last started or ended.
    last_sign: Option<i64>,
}

impl Stack {
    pub(super) fn top(&self) -> Option<&Frame> {
        self.frames.last()
    }

    /// Closes the frames that end by `time`. `silence` hears of each stretch in which no span started or
    /// ended, with the frame that the thread was in. The last stretch counts only if `time` starts a span.
    #[inline]
    pub(super) fn advance(&mut self, time: Option<i64>, mut silence: impl FnMut(Range<i64>, Option<&Frame>)) {
        let mut sign = |at: i64, frame: Option<&Frame>| {
            let since = self.last_sign.unwrap_or(at);
            silence(since..at, frame);
            self.last_sign = Some(since.max(at));
        };
        while let Some(frame) = self.frames.pop_if(|frame| time.is_none_or(|time| frame.end <= time)) {
            sign(frame.end, Some(&frame));
        }
        if let Some(time) = time {
            sign(time, self.frames.last());
            if self.top().is_some_and(|frame| frame.first_end <= time) {
                self.drop_buried(time);
            }
        }
    }

    /// An annotation outlives the functions that opened it, which are then no longer behind its calls.
    #[cold]
    fn drop_buried(&mut self, time: i64) {
        let ended = self.frames.partition_point(|frame| frame.first_end > time);
        let frames = self.frames.split_off(ended.max(self.frames.len().saturating_sub(MAX_BURIED)));
        frames.into_iter().filter(|frame| frame.end > time).for_each(|frame| _ = self.enter(frame));
    }

    /// Returns the context inside the span.
    pub(super) fn push(&mut self, span: Span, is_first_run: bool, empties_cache: bool) -> Context {
        self.frames.truncate(MAX_DEPTH - 1);
        let (Span { end, class, name, .. }, context) = (span, Context::default());
        self.enter(Frame { end, class, name, is_first_run, empties_cache, first_end: end, context })
    }

    #[inline]
    fn enter(&mut self, frame: Frame) -> Context {
        let (around, first_end) =
            self.top().map_or((Context::default(), frame.end), |top| (top.context, top.first_end));
        let context = around.enter(&frame);
        self.frames.push(Frame { first_end: first_end.min(frame.end), context, ..frame });
        context
    }
}
