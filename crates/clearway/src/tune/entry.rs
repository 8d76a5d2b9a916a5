//! One stored result, and its form as a line of JSON.

use std::time::Duration;

use serde_json::{Value, json};

const FORMAT: &str = "clearway-tuning";
const VERSION: u64 = 1;

/// The result of one search.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The operation's [name](super::Operation::NAME).
    pub operation: String,
    /// Its [key](super::Operation::describe).
    pub key: String,
    /// The [model](crate::Device::model) of the device.
    pub device: String,
    /// The [code](super::Operation::library) that was timed.
    pub library: String,
    /// The candidates that the settings allowed.
    pub candidates: Vec<Timing>,
    /// The name of the one that won.
    pub choice: String,
    /// What could be allocated, if that was too little for some candidate.
    pub room_bytes: Option<u64>,
}

/// How one candidate did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// Its name.
    pub name: String,
    /// The scratch memory that it needs.
    pub workspace_bytes: u64,
    /// The time of one run, or `None` if it failed or did not fit.
    pub time: Option<Duration>,
}

/// What one JSON value of a tuning file turns out to be.
pub(super) enum Record {
    Entry(Entry),
    /// An entry that a later release wrote.
    Newer,
    Damaged,
}

fn nanoseconds(timing: &Timing) -> Option<u64> {
    timing.time.map(|time| time.as_nanos().try_into().unwrap_or(u64::MAX))
}

impl Entry {
    /// How every line begins.
    pub(super) const OPENING: &str = r#"{"format":"clearway-tuning","#;

    /// Whether both are for the same code on the same model, so that one replaces the other.
    pub(super) fn has_the_subject_of(&self, other: &Self) -> bool {
        self.subject() == other.subject()
    }

    pub(super) fn subject(&self) -> ([&str; 4], Vec<(&str, u64)>) {
        let mut candidates: Vec<_> =
            self.candidates.iter().map(|one| (&*one.name, one.workspace_bytes)).collect();
        candidates.sort_unstable();
        ([&self.operation, &self.key, &self.device, &self.library].map(String::as_str), candidates)
    }

    /// It covers the values and not their text, so a file that an editor has reformatted still holds.
    fn checksum(&self) -> u32 {
        let candidates: Vec<_> = self
            .candidates
            .iter()
            .map(|one| json!([one.name, one.workspace_bytes, nanoseconds(one)]))
            .collect();
        let Self { operation, key, device, library, choice, room_bytes, .. } = self;
        let values = json!([operation, key, device, library, candidates, choice, room_bytes]);
        crc32fast::hash(values.to_string().as_bytes())
    }

    /// The entry as the tuning file has it: one line of JSON, without the line's end.
    pub fn to_json(&self) -> String {
        let timing = |one: &Timing| json!({"name": one.name, "ns": nanoseconds(one), "workspace_bytes": one.workspace_bytes});
        let fields = [
            ("version", json!(VERSION)),
            ("operation", json!(self.operation)),
            ("key", json!(self.key)),
            ("device", json!(self.device)),
            ("library", json!(self.library)),
            ("choice", json!(self.choice)),
            ("candidates", self.candidates.iter().map(timing).collect()),
            ("room_bytes", json!(self.room_bytes)),
            ("checksum", json!(self.checksum())),
        ];
        format!("{}{}}}", Self::OPENING, fields.map(|(name, value)| format!("\"{name}\":{value}")).join(","))
    }

    fn from_fields(value: &Value) -> Option<Self> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let timing = |one: &Value| {
            let time = one["ns"].as_u64().map(Duration::from_nanos);
            Some(Timing {
                name: text(&one["name"])?,
                workspace_bytes: one["workspace_bytes"].as_u64()?,
                time,
            })
        };
        let entry = Self {
            operation: text(&value["operation"])?,
            key: text(&value["key"])?,
            device: text(&value["device"])?,
            library: text(&value["library"])?,
            candidates: value["candidates"].as_array()?.iter().map(timing).collect::<Option<_>>()?,
            choice: text(&value["choice"])?,
            room_bytes: value["room_bytes"].as_u64(),
        };
        (value["checksum"] == entry.checksum()).then_some(entry)
    }
}

impl Record {
    pub(super) fn of(value: &Value) -> Self {
        match value["version"].as_u64().filter(|_| value["format"] == FORMAT) {
            Some(VERSION) => Entry::from_fields(value).map_or(Self::Damaged, Self::Entry),
            Some(version) if version > VERSION => Self::Newer,
            _ => Self::Damaged,
        }
    }

    /// Whether the text begins as an entry does, as far as it goes.
    pub(super) fn is_begun_by(text: &[u8]) -> bool {
        let start = text.iter().copied().filter(|&byte| byte != 0 && !byte.is_ascii_whitespace());
        Entry::OPENING.bytes().zip(start).all(|(expected, byte)| expected == byte)
    }
}
