//! Picks, from each recorded stack, the one frame that tells a user who allocated.

use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU32;

use crate::pickle::Value;

/// Only this many of a stack's innermost frames are read, so a long stack that all events share stays cheap.
const MAX_FRAMES: usize = 400;
const MAX_FRAME_FIELDS: usize = 16;
const MAX_TEXT_BYTES: usize = 400;

/// Names a [`Site`] of one [`Snapshot`](crate::Snapshot).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SiteId(NonZeroU32);

impl SiteId {
    /// Its place in [`Snapshot::sites`](crate::Snapshot::sites).
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// The source line behind an allocation: the innermost Python frame outside PyTorch.
///
/// Failing that it is the innermost Python frame, the autograd node, or the operator, in this order.
/// Its text comes from the file, and may hold any character.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Site {
    /// The file's path as recorded. It is empty for a C++ frame.
    pub file: String,
    /// The line, or 0 if there is none.
    pub line: u64,
    /// The function.
    pub function: String,
}

/// `path:line in function`, without the parts that it lacks.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.file, self.line) {
            ("", _) => f.write_str(&self.function),
            (file, 0) => write!(f, "{file} {}", self.function),
            (file, line) => write!(f, "{file}:{line} in {}", self.function),
        }
    }
}

/// What a frame is, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Program,
    PyTorch,
    AutogradNode,
    Operator,
    Other,
}

impl Kind {
    fn of(file: &str, function: &str) -> Self {
        if file.ends_with(".py") || (file.starts_with('<') && file != "<invalid>") {
            let file = file.replace('\\', "/");
            let in_pytorch = ["-packages/torch/", "/pytorch/torch/"].iter().any(|part| file.contains(part));
            if in_pytorch { Self::PyTorch } else { Self::Program }
        } else if function.starts_with("torch::autograd::generated::") && function.contains("::apply") {
            Self::AutogradNode
        } else if function.starts_with("at::_ops::") {
            Self::Operator
        } else {
            Self::Other
        }
    }
}

/// Where a frame's texts lie in the document, and its line. PyTorch shares frames, so few are distinct.
type FrameKey = (*const str, u64, *const str);

#[derive(Default)]
pub(super) struct Sites {
    frames: HashMap<FrameKey, (Kind, Option<SiteId>)>,
    ids: HashMap<Site, SiteId>,
    pub(super) all: Vec<Site>,
}

impl Sites {
    /// The site of a list of frames, innermost first. Anything else has none.
    pub(super) fn of(&mut self, frames: Option<Value<'_>>) -> Option<SiteId> {
        let Some(Value::Sequence(frames)) = frames else { return None };
        let mut best = (Kind::Other, None);
        for frame in frames.iter().take(MAX_FRAMES) {
            let Value::Dict(frame) = frame else { continue };
            if frame.len() > MAX_FRAME_FIELDS {
                continue;
            }
            let [Some(Value::Text(file)), line, Some(Value::Text(function))] =
                frame.get(["filename", "line", "name"])
            else {
                continue;
            };
            let line = if let Some(Value::Int(line @ 0..)) = line { line as u64 } else { 0 };
            let found = self.frame(file, line, function);
            if found.0 < best.0 {
                best = found;
            }
            if best.0 == Kind::Program {
                break;
            }
        }
        best.1
    }

    fn frame(&mut self, file: &str, line: u64, function: &str) -> (Kind, Option<SiteId>) {
        *self.frames.entry((file, line, function)).or_insert_with(|| {
            // The end of a path and the start of a name say the most.
            let file = &file[file.ceil_char_boundary(file.len().saturating_sub(MAX_TEXT_BYTES))..];
            let function = &function[..function.floor_char_boundary(MAX_TEXT_BYTES)];
            let kind = Kind::of(file, function);
            let site = match kind {
                Kind::Other => return (kind, None),
                Kind::Program | Kind::PyTorch => Site { file: file.into(), line, function: function.into() },
                Kind::AutogradNode | Kind::Operator => {
                    let name = function.trim_start_matches("torch::autograd::generated::");
                    let name = name.trim_start_matches("at::_ops::").split(':').next().unwrap_or(name);
                    let role = if kind == Kind::Operator { "operator" } else { "backward pass" };
                    Site { file: String::new(), line: 0, function: format!("{name} ({role})") }
                }
            };
            let id = self.ids.entry(site).or_insert_with_key(|site| {
                self.all.push(site.clone());
                SiteId(NonZeroU32::MIN.saturating_add(self.all.len() as u32 - 1))
            });
            (kind, Some(*id))
        })
    }
}
