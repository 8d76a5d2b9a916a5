//! The bytes of a file, plain or gzip, read a window at a time. Text comes out as UTF-8.

use std::io::{self, Cursor, ErrorKind, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use flate2::read::MultiGzDecoder;

use crate::ReadError;

const WINDOW_BYTES: usize = 64 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Snapshots and profiles shrink about 10 to 40 times, and deflate can reach about 1,000.
const MAX_EXPANSION: u64 = 400;
/// A small file is harmless however well it compresses.
const EXPANSION_ALLOWANCE_BYTES: u64 = 32 << 20;

/// Tells the file's own failures from the decoder's, and counts what the decoder has taken.
struct Metered<'a> {
    file: Box<dyn Read + 'a>,
    read_bytes: u64,
    failed: bool,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.file.read(buffer);
        self.failed = result.is_err();
        self.read_bytes += *result.as_ref().unwrap_or(&0) as u64;
        result
    }
}

enum Decoder<'a> {
    Plain(Box<dyn Read + 'a>),
    Gzip(Box<MultiGzDecoder<Metered<'a>>>),
    Text(Box<DecodeReaderBytes<Input<'a>, Vec<u8>>>),
}

impl Decoder<'_> {
    /// Reads some bytes, or none at the end. `offset` is how many have been read before.
    fn read(&mut self, buffer: &mut [u8], offset: u64) -> Result<usize, ReadError> {
        loop {
            let result = match self {
                Self::Plain(file) => file.read(buffer),
                Self::Gzip(decoder) => decoder.read(buffer),
                Self::Text(decoder) => decoder.read(buffer),
            };
            return match (result, &*self) {
                (Err(error), _) if error.kind() == ErrorKind::Interrupted => continue,
                (result, Self::Plain(_)) => result.map_err(ReadError::Io),
                (result, Self::Text(_)) => {
                    result.map_err(|error| error.downcast().unwrap_or_else(ReadError::Io))
                }
                (Ok(count), Self::Gzip(decoder)) => {
                    check_expansion(decoder.get_ref().read_bytes, offset).map(|()| count)
                }
                (Err(error), Self::Gzip(decoder)) if decoder.get_ref().failed => Err(ReadError::Io(error)),
                (Err(error), _) if error.kind() == ErrorKind::UnexpectedEof => {
                    Err(ReadError::Truncated { offset })
                }
                (Err(error), _) => {
                    Err(ReadError::Damaged { offset, cause: format!("gzip reports: {error}") })
                }
            };
        }
    }
}

fn check_expansion(packed_bytes: u64, unpacked_bytes: u64) -> Result<(), ReadError> {
    if unpacked_bytes <= EXPANSION_ALLOWANCE_BYTES.max(packed_bytes.saturating_mul(MAX_EXPANSION)) {
        return Ok(());
    }
    Err(ReadError::PastLimit {
        cause: format!(
            "{packed_bytes} bytes of gzip expand to {unpacked_bytes}, more than {MAX_EXPANSION} times as many"
        ),
        advice: "If you trust the file, unpack it with gunzip first",
    })
}

/// A cursor over a file's content. Gzip is known by its first bytes, whatever the file's name.
pub(crate) struct Input<'a> {
    source: Decoder<'a>,
    window: Vec<u8>,
    /// `window[next..end]` has been read from the source and not yet consumed.
    next: usize,
    end: usize,
    /// The offset of `window[0]` in the content.
    window_offset: u64,
    /// Why the source gave out, until someone asks for the bytes that it lacks.
    failure: Option<ReadError>,
}

impl<'a> Input<'a> {
    pub(crate) fn new(mut file: impl Read + 'a) -> Result<Self, ReadError> {
        let mut magic = Vec::new();
        file.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic).map_err(ReadError::Io)?;
        let is_gzip = magic == GZIP_MAGIC;
        let file = Box::new(Cursor::new(magic).chain(file));
        let source = if is_gzip {
            Decoder::Gzip(Box::new(MultiGzDecoder::new(Metered { file, read_bytes: 0, failed: false })))
        } else {
            Decoder::Plain(file)
        };
        Ok(Self::over(source))
    }

    fn over(source: Decoder<'a>) -> Self {
        Self { source, window: vec![0; WINDOW_BYTES], next: 0, end: 0, window_offset: 0, failure: None }
    }

    /// The content as UTF-8. Windows shells write UTF-16.
    pub(crate) fn into_text(self) -> Self {
        let decoder = DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(self);
        Self::over(Decoder::Text(Box::new(decoder)))
    }

    /// How many bytes have been consumed.
    pub(crate) fn offset(&self) -> u64 {
        self.window_offset + self.next as u64
    }

    /// The bytes ahead, unconsumed: at least `wanted` of them, unless the content ends sooner.
    #[inline]
    pub(crate) fn peek(&mut self, wanted: usize) -> Result<&[u8], ReadError> {
        if self.end - self.next < wanted {
            self.refill(wanted);
            self.take_failure()?;
        }
        Ok(&self.window[self.next..self.end])
    }

    /// Like [`peek`](Self::peek), for a reader that uses a broken file as far as it goes. If the
    /// bytes are too few, [`take_failure`](Self::take_failure) says whether the file ended well.
    #[inline]
    pub(crate) fn ahead(&mut self, wanted: usize) -> &[u8] {
        if self.end - self.next < wanted {
            self.refill(wanted);
        }
        &self.window[self.next..self.end]
    }

    pub(crate) fn take_failure(&mut self) -> Result<(), ReadError> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Passes over bytes that have been looked at.
    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.next += count;
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let Some(&bytes) = self.peek(N)?.first_chunk() else { return Err(self.truncated()) };
        self.next += N;
        Ok(bytes)
    }

    /// Consumes between one and `most` bytes. Long values are read through this, so that memory
    /// follows the bytes that are really there and never a declared length.
    pub(crate) fn chunk(&mut self, most: u64) -> Result<&[u8], ReadError> {
        let ready = self.peek(1)?.len();
        if ready == 0 {
            return Err(self.truncated());
        }
        let start = self.next;
        self.next += most.min(ready as u64) as usize;
        Ok(&self.window[start..self.next])
    }

    #[cold]
    pub(crate) fn truncated(&self) -> ReadError {
        ReadError::Truncated { offset: self.window_offset + self.end as u64 }
    }

    #[cold]
    fn refill(&mut self, wanted: usize) {
        self.window.copy_within(self.next..self.end, 0);
        self.window_offset += self.next as u64;
        self.end -= self.next;
        self.next = 0;
        while self.end < wanted && self.failure.is_none() {
            if self.end == self.window.len() {
                self.window.resize(wanted.min(2 * self.end), 0);
            }
            match self.source.read(&mut self.window[self.end..], self.window_offset + self.end as u64) {
                Ok(0) => break,
                Ok(count) => self.end += count,
                Err(error) => self.failure = Some(error),
            }
        }
    }
}

/// An error of this reader holds a [`ReadError`], which `io::Error::downcast` gives back.
impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.peek(1).map_err(io::Error::other)?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Says what a file seems to be from its first bytes, for someone who passed the wrong one.
pub(crate) fn describe_content(head: &[u8]) -> String {
    const KNOWN: &[(&[u8], &str)] = &[
        (b"PK\x03\x04", "a zip archive, as torch.save() writes"),
        (&GZIP_MAGIC, "gzip inside gzip, which needs unpacking once"),
        (b"\x28\xb5\x2f\xfd", "compressed with zstd, which needs unpacking"),
        (b"\xfd7zXZ", "compressed with xz, which needs unpacking"),
        (b"BZh", "compressed with bzip2, which needs unpacking"),
        (b"version https://git-lfs", "a Git LFS pointer, whose content `git lfs pull` fetches"),
        (b"{", "JSON of some other kind"),
        (b"[", "JSON of some other kind"),
        (b"SQLite format 3", "an SQLite database, as Nsight Systems and rocprof write"),
        (b"<", "HTML or XML"),
    ];
    if head.trim_ascii().is_empty() {
        return "the file is empty".into();
    }
    let content = head.trim_ascii_start();
    match KNOWN.iter().find(|(magic, _)| content.starts_with(magic)) {
        Some((_, kind)) => format!("it seems to be {kind}"),
        None => {
            let shown = head[..head.len().min(24)].escape_ascii();
            format!("it begins with \"{shown}\", unlike JSON or a pickle of protocol 2 to 5")
        }
    }
}
