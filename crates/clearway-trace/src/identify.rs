//! Tells what a file is by its content, whatever its name.

use std::io::Read;

use serde::de::IgnoredAny;

use crate::input::{Input, describe_content};
use crate::json::{self, Scan, Scanner, Stop};
use crate::pickle::{self, Document, Value};
use crate::{FileKind, ReadError};

/// A file that `check` takes.
pub(crate) enum Evidence<'a> {
    /// JSON inputs are UTF-8 with no byte-order mark, and nothing of them has been consumed.
    Profile(Input<'a>),
    FlightRecorderJson(Input<'a>),
    FlightRecorderPickle(Document),
    HangDump(Input<'a>),
    /// Only reading all of it shows whether it is a watchdog's log. `otherwise` says what else it is.
    Text {
        input: Input<'a>,
        otherwise: ReadError,
    },
}

/// Opens a file for `check`.
pub(crate) fn open_evidence<'a>(file: impl Read + 'a) -> Result<Evidence<'a>, ReadError> {
    let wrong = |found| ReadError::WrongKind { wanted: "a profiler trace or a dump of a hung job", found };
    let unknown = |cause: &str| ReadError::UnknownKind { cause: cause.into() };
    let mut input = Input::new(file)?;
    crate::foreign::refuse(&mut input)?;
    if is_pickle(&mut input) {
        // A snapshot can take seconds to read, and PyTorch starts it with this key.
        if input.ahead(32).windows(9).take(24).any(|bytes| bytes == b"\x08segments") {
            return Err(wrong(FileKind::Snapshot));
        }
        let document = pickle::read(input)?;
        return match pickle_kind(&document) {
            Some(FileKind::FlightRecorder) => Ok(Evidence::FlightRecorderPickle(document)),
            Some(found) => Err(wrong(found)),
            None => Err(unknown("it is a pickle of something else")),
        };
    }
    let mut input = input.into_text();
    match json_kind(&mut input)? {
        Some(FileKind::Profile) => Ok(Evidence::Profile(input)),
        Some(FileKind::FlightRecorder) => Ok(Evidence::FlightRecorderJson(input)),
        Some(FileKind::HangDump) => Ok(Evidence::HangDump(input)),
        Some(found) => Err(wrong(found)),
        None if input.peek(1)?.len() >= json::MAX_ITEM_BYTES => Err(unknown(&format!(
            "its JSON does not say what it is within the limit of {} MiB",
            json::MAX_ITEM_BYTES >> 20
        ))),
        None => {
            let head = input.peek(64)?;
            let otherwise = if is_bracketed_log(head) {
                unknown("it seems to be a log, and has no line in which PyTorch's watchdog reports a timeout")
            } else {
                unknown(&describe_content(head))
            };
            // Checkpoints lie beside logs, and are too large to search.
            let is_binary = head.iter().take(64).any(|&byte| byte == 0);
            if is_binary { Err(otherwise) } else { Ok(Evidence::Text { input, otherwise }) }
        }
    }
}

/// Whether it begins as `[rank0]:` or `[2026-01-02` does, and no JSON.
fn is_bracketed_log(head: &[u8]) -> bool {
    head.starts_with(b"[") && serde_json::from_slice::<IgnoredAny>(head).is_err_and(|error| error.is_syntax())
}

pub(crate) fn is_pickle(input: &mut Input<'_>) -> bool {
    matches!(input.ahead(2), [0x80] | [0x80, 2..=5, ..])
}

pub(crate) fn pickle_kind(document: &Document) -> Option<FileKind> {
    match document.root() {
        Value::Dict(root) => match root.get(["segments", "entries", "version", "pg_config"]) {
            [Some(_), ..] => Some(FileKind::Snapshot),
            [_, Some(_), Some(_), _] | [.., Some(_)] => Some(FileKind::FlightRecorder),
            _ => None,
        },
        Value::Sequence(items) => match items.iter().next()? {
            Value::Dict(first) if first.get(["blocks"])[0].is_some() => Some(FileKind::Snapshot),
            Value::Dict(first) if first.get(["profiling_name"])[0].is_some() => {
                Some(FileKind::FlightRecorder)
            }
            _ => None,
        },
        _ => None,
    }
}

/// Looks ahead as far as the first field that gives the kind away, and consumes nothing.
pub(crate) fn json_kind(input: &mut Input<'_>) -> Result<Option<FileKind>, ReadError> {
    const MAX_BLANK_BYTES: usize = 4096;
    let head = input.ahead(MAX_BLANK_BYTES);
    if head.len() < MAX_BLANK_BYTES && head.trim_ascii().is_empty() {
        return input.take_failure().map(|()| None);
    }
    let (kind, _) = json::look(input, |json| {
        let mut kind = None;
        match find_kind(json, &mut kind) {
            Ok(()) | Err(Stop::Syntax) => Ok(kind),
            // Large files of other tools lie beside traces, and are no reason to doubt these.
            Err(Stop::End) if json.is_at_limit() => Ok(None),
            Err(stop) => Err(stop),
        }
    })?;
    Ok(kind)
}

/// Sets `kind`, and then ends the scan as a fault of syntax would.
fn find_kind(json: &mut Scanner<'_>, kind: &mut Option<FileKind>) -> Scan<()> {
    let mut found = |it| {
        *kind = Some(it);
        Err(Stop::Syntax)
    };
    match json.peek()? {
        b'[' => json.items(|json| {
            // Logs begin with a bracket too.
            if !matches!(json.peek()?, b'{' | b'[') {
                return Err(Stop::Syntax);
            }
            json.fields(|json, key| match key {
                b"ph" => found(FileKind::Profile),
                b"total_size" => found(FileKind::Snapshot),
                _ => json.skip(),
            })
        }),
        b'{' => json.fields(|json, key| match key {
            b"traceEvents" | b"deviceProperties" | b"distributedInfo" => found(FileKind::Profile),
            b"segments" | b"device_traces" => found(FileKind::Snapshot),
            b"pg_config" | b"pg_status" | b"nccl_comm_state" => found(FileKind::FlightRecorder),
            b"entries" => json.items(|json| {
                json.fields(|json, key| match key {
                    b"collective_seq_id" | b"profiling_name" => found(FileKind::FlightRecorder),
                    _ => json.skip(),
                })
            }),
            b"format" => match json.value()? {
                b"clearway-hang-dump" => found(FileKind::HangDump),
                b"clearway-tuning" => found(FileKind::Tuning),
                _ => Ok(()),
            },
            _ => json.skip(),
        }),
        _ => Ok(()),
    }
}
