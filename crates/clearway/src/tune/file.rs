//! The tuning file: entries that are only ever appended, so that a writer who dies spoils only its own.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clearway_queue::sync::Backoff;
use encoding_rs::UTF_8;
use serde_json::Value;

use super::entry::{Entry, Record};
use crate::units::Bytes;
use crate::{Builder, Error, Result};

/// About half a million entries. Anything larger is some other file.
const MOST_BYTES: u64 = 256 << 20;
/// Files that were joined can have one between any two entries.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A file of tuning results. Any number of processes may read and add to it at once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File(PathBuf);

/// What a [`File`] holds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contents {
    /// The entries in force: of several for the same key, model, library and candidates, the last.
    pub entries: Vec<Entry>,
    /// How many are damaged.
    pub damaged: usize,
    /// How many a later release wrote, in a form that this one cannot read.
    pub newer: usize,
}

/// Each record with its text. After damage, reading goes on where an entry or a line opens an object.
pub(super) fn records(mut rest: &[u8]) -> impl Iterator<Item = (Record, &[u8])> {
    let mut piece: &[u8] = &[];
    std::iter::from_fn(move || {
        while piece.is_empty() && !rest.is_empty() {
            let opens = |at: &usize| {
                rest[*at] == b'{'
                    && (rest[at - 1] == b'\n' || rest[*at..].starts_with(Entry::OPENING.as_bytes()))
            };
            (piece, rest) = rest.split_at((1..rest.len()).find(opens).unwrap_or(rest.len()));
            piece = without_padding(piece);
        }
        let mut values = serde_json::Deserializer::from_slice(piece).into_iter::<Value>();
        let (record, length) = match values.next()? {
            Ok(value) if value.is_object() => (Record::of(&value), values.byte_offset()),
            _ => (Record::Damaged, piece.len()),
        };
        let own = &piece[..length];
        piece = without_padding(&piece[length..]);
        Some((record, own))
    })
}

fn without_padding(text: &[u8]) -> &[u8] {
    let text = text.trim_ascii_start();
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_start()
}

fn in_force(all: Vec<Entry>) -> Vec<Entry> {
    let last: HashMap<_, _> = all.iter().enumerate().map(|(at, entry)| (entry.subject(), at)).collect();
    let is_last: Vec<_> = all.iter().enumerate().map(|(at, entry)| last[&entry.subject()] == at).collect();
    all.into_iter().zip(is_last).filter_map(|(entry, is_last)| is_last.then_some(entry)).collect()
}

impl File {
    /// The file at `path`, which need not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The file that a runtime with these settings would use, if any.
    pub fn of(settings: &Builder) -> Option<Self> {
        settings.0.tuning.file.as_ref().map(Self::new)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Reads it. One that does not exist is empty.
    pub fn read(&self) -> Result<Contents> {
        let bytes = self.read_from(0)?;
        let (text, ..) = UTF_8.decode(&bytes);
        self.check_kind(text.as_bytes())?;
        let mut contents = Contents::default();
        for (record, _) in records(text.as_bytes()) {
            match record {
                Record::Entry(entry) => contents.entries.push(entry),
                Record::Newer => contents.newer += 1,
                Record::Damaged => contents.damaged += 1,
            }
        }
        Ok(Contents { entries: in_force(contents.entries), ..contents })
    }

    /// Adds entries, which replace earlier ones for the same key, model, library and candidates.
    pub fn add(&self, entries: &[Entry]) -> Result<()> {
        self.check_kind(&self.read_from(0)?)?;
        self.append(entries)
    }

    /// Removes the entries for which `keep` is false, with those that are damaged or were replaced. Those
    /// of later releases stay, and so do those that arrive meanwhile. It **blocks** for up to five seconds while another process writes.
    pub fn retain(&self, mut keep: impl FnMut(&Entry) -> bool) -> Result<()> {
        let Ok(path) = self.0.canonicalize() else { return Ok(()) };
        let _lock = self.lock(Duration::from_secs(5)).map_err(|error| self.error("lock", &error))?;
        let mut old = fs::File::open(&path).map_err(|error| self.error("read", &error))?;
        let text = self.read_from(0)?;
        self.check_kind(&text)?;
        let (mut entries, mut kept) = (Vec::new(), Vec::new());
        for (record, own) in records(&text) {
            match record {
                Record::Entry(entry) => entries.push(entry),
                Record::Newer => kept.extend([own, b"\n"].concat()),
                Record::Damaged => {}
            }
        }
        kept.extend(lines(in_force(entries).iter().filter(|entry| keep(entry))).bytes());
        let draft = beside(&path, ".new");
        let mut replace = || {
            let mut file = fs::File::create(&draft)?;
            file.write_all(&kept)?;
            file.set_permissions(path.metadata()?.permissions())?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            self.append_text(&added_since(&mut old, &text)?)
        };
        replace().map_err(|error| self.error("rewrite", &error))
    }

    /// For a caller who has seen that this is a tuning file.
    pub(super) fn append(&self, entries: &[Entry]) -> Result<()> {
        let write = || {
            self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
            // The lock orders appends over NFS. But its holder may be stopped, or the file system may have no
            // locks, and neither is worth a stall or the result.
            let _lock = self.lock(Duration::from_millis(200));
            self.append_text(lines(entries.iter()).as_bytes())
        };
        write().map_err(|error| self.error("write", &error))
    }

    /// A rewrite carries over what reaches the old file before it is replaced. What comes later is written again.
    fn append_text(&self, text: &[u8]) -> io::Result<()> {
        loop {
            let mut file = OpenOptions::new().create(true).read(true).append(true).open(&self.0)?;
            let mut last = [b'\n'];
            if file.seek(SeekFrom::End(-1)).is_ok() {
                file.read_exact(&mut last)?;
            }
            let fresh_line: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
            file.write_all(&[fresh_line, text].concat())?;
            if file.metadata()?.ino() == self.0.metadata()?.ino() {
                return Ok(());
            }
        }
    }

    pub(super) fn read_from(&self, offset: u64) -> Result<Vec<u8>> {
        let read = || {
            let (mut file, mut text) = (fs::File::open(&self.0)?, Vec::new());
            if offset > 0 {
                file.seek(SeekFrom::Start(offset))?;
            }
            if file.metadata()?.len() > MOST_BYTES
                || file.take(MOST_BYTES).read_to_end(&mut text)? as u64 == MOST_BYTES
            {
                return Err(io::Error::other(format!("it is larger than {}", Bytes(MOST_BYTES))));
            }
            Ok(text)
        };
        match read() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            other => other.map_err(|error| self.error("read", &error)),
        }
    }

    /// Somebody's other file must be neither added to nor cleared.
    pub(super) fn check_kind(&self, text: &[u8]) -> Result<()> {
        let has_entries = || records(text).any(|(record, _)| !matches!(record, Record::Damaged));
        let next = match UTF_8.decode(text).1 {
            // A reader would not find what is added to it.
            other if other != UTF_8 => format!("it is in {}, so import it into another", other.name()),
            _ if Record::is_begun_by(without_padding(text)) || has_entries() => return Ok(()),
            _ => "it was left as it is, so name another".to_owned(),
        };
        Err(Error::InvalidArgument(format!("{} is no tuning file: {next}", self.0.display())))
    }

    /// A file of its own carries the lock, since a rewrite replaces this one.
    fn lock(&self, timeout: Duration) -> io::Result<fs::File> {
        let path = beside(&self.0.canonicalize().unwrap_or_else(|_| self.0.clone()), ".lock");
        let file = OpenOptions::new().create(true).append(true).open(path)?;
        let (start, mut backoff) = (Instant::now(), Backoff::new());
        loop {
            match file.try_lock() {
                Err(fs::TryLockError::WouldBlock) if start.elapsed() < timeout => backoff.sleep(),
                Err(fs::TryLockError::WouldBlock) => {
                    return Err(io::Error::other("another process holds it"));
                }
                other => return Ok(other.map(|()| file)?),
            }
        }
    }

    fn error(&self, verb: &str, error: &io::Error) -> Error {
        Error::System(format!(
            "cannot {verb} the tuning file {}: {error}. Check it, or name another",
            self.0.display()
        ))
    }
}

/// The sound records that a writer without the lock has added to `file` since it held `before`.
fn added_since(file: &mut fs::File, before: &[u8]) -> io::Result<Vec<u8>> {
    // A last line that could not be read may have been half written.
    let torn = records(before)
        .last()
        .filter(|(record, own)| matches!(record, Record::Damaged) && before.ends_with(own));
    file.seek(SeekFrom::Start((before.len() - torn.map_or(0, |(_, own)| own.len())) as u64))?;
    let mut added = Vec::new();
    file.take(MOST_BYTES).read_to_end(&mut added)?;
    let sound = records(&added).filter(|(record, _)| !matches!(record, Record::Damaged));
    Ok(sound.flat_map(|(_, own)| [own, b"\n"].concat()).collect())
}

fn lines<'a>(entries: impl Iterator<Item = &'a Entry>) -> String {
    entries.map(|entry| entry.to_json() + "\n").collect()
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
