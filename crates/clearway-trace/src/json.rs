//! A scanner for JSON as profilers write it, which builds no values and streams a window at a time.
//!
//! PyTorch's profiler prints its traces with format strings. Its files can hold `inf` and `nan`, bare
//! backslashes in Windows paths, names that are not UTF-8, values left empty and trailing commas. A
//! strict parser refuses the whole gigabyte for any of these, so this one accepts them all. Numbers
//! stay text, since a timestamp in nanoseconds does not fit a float.

use std::borrow::Cow;

use crate::ReadError;
use crate::input::Input;

/// Traces nest about six deep.
pub(crate) const MAX_DEPTH: u32 = 128;
/// The most that is held at once: one event, or one top-level field other than the events.
pub(crate) const MAX_ITEM_BYTES: usize = 32 << 20;

/// Why scanning stopped short.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The bytes ran out.
    End,
    Syntax,
    TooDeep,
}

pub(crate) type Scan<T> = Result<T, Stop>;

/// A cursor over some JSON text.
#[derive(Clone)]
pub(crate) struct Scanner<'a> {
    bytes: &'a [u8],
    at: usize,
    depth: u32,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, depth: 0 }
    }

    /// How many bytes have been consumed.
    pub(crate) fn position(&self) -> usize {
        self.at
    }

    /// Whether [`next`] would refuse to offer more bytes than these.
    pub(crate) fn is_at_limit(&self) -> bool {
        self.bytes.len() >= MAX_ITEM_BYTES
    }

    /// The next byte that is not white space, unconsumed.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Scan<u8> {
        loop {
            match *self.bytes.get(self.at).ok_or(Stop::End)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Ok(byte),
            }
            // Indentation is half of a pretty-printed file.
            while let Some(word) = self.word() {
                let spaces = (word ^ u64::from_le_bytes([b' '; 8])).trailing_zeros() as usize / 8;
                self.at += spaces;
                if spaces < 8 {
                    break;
                }
            }
        }
    }

    /// Consumes `byte` if it is next.
    #[inline(always)]
    pub(crate) fn eat(&mut self, byte: u8) -> Scan<bool> {
        let found = self.peek()? == byte;
        self.at += usize::from(found);
        Ok(found)
    }

    /// Moves to a container's next item, or consumes `close` and returns false.
    #[inline(always)]
    pub(crate) fn has_item(&mut self, close: u8) -> Scan<bool> {
        while self.eat(b',')? {}
        Ok(!self.eat(close)?)
    }

    /// A field's name, with its colon.
    #[inline(always)]
    pub(crate) fn key(&mut self) -> Scan<&'a [u8]> {
        if self.peek()? != b'"' {
            return Err(Stop::Syntax);
        }
        let key = self.string()?;
        if self.eat(b':')? { Ok(key) } else { Err(Stop::Syntax) }
    }

    /// Calls `field` with each name of an object, to consume the value. Any other value is passed over.
    #[inline(always)]
    pub(crate) fn fields(&mut self, mut field: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>) -> Scan<()> {
        if !self.eat(b'{')? {
            return self.skip();
        }
        while self.has_item(b'}')? {
            let key = self.key()?;
            field(self, key)?;
        }
        Ok(())
    }

    /// Calls `item` to consume each item of an array. Any other value is passed over.
    pub(crate) fn items(&mut self, mut item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        if !self.eat(b'[')? {
            return self.skip();
        }
        while self.has_item(b']')? {
            if self.peek()? == b'}' {
                return Err(Stop::Syntax);
            }
            item(self)?;
        }
        Ok(())
    }

    /// Any value as it is written, except that a string loses its quotes. See [`unescape`].
    #[inline(always)]
    pub(crate) fn value(&mut self) -> Scan<&'a [u8]> {
        let (first, start) = (self.peek()?, self.at);
        match first {
            b'"' => return self.string(),
            b'{' | b'[' => self.container(first)?,
            _ => {
                let ends = |byte: &u8| matches!(byte, 0..=b' ' | b',' | b'}' | b']' | b'"' | b':');
                self.at += self.bytes[start..].iter().position(ends).ok_or(Stop::End)?;
                if self.at == start && !matches!(first, b',' | b'}') {
                    return Err(Stop::Syntax);
                }
            }
        }
        Ok(&self.bytes[start..self.at])
    }

    #[inline(always)]
    pub(crate) fn skip(&mut self) -> Scan<()> {
        self.value().map(drop)
    }

    fn container(&mut self, open: u8) -> Scan<()> {
        if self.depth == MAX_DEPTH {
            return Err(Stop::TooDeep);
        }
        self.depth += 1;
        let scanned = if open == b'{' { self.fields(|json, _| json.skip()) } else { self.items(Self::skip) };
        self.depth -= 1;
        scanned
    }

    #[inline(always)]
    fn word(&self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes.get(self.at..)?.first_chunk()?))
    }

    #[inline(always)]
    fn string(&mut self) -> Scan<&'a [u8]> {
        self.at += 1;
        let start = self.at;
        loop {
            let rest = self.bytes.get(self.at..).ok_or(Stop::End)?;
            self.at += memchr::memchr2(b'"', b'\\', rest).ok_or(Stop::End)?;
            if self.bytes[self.at] == b'"' {
                break;
            }
            self.at += 2;
        }
        self.at += 1;
        Ok(&self.bytes[start..self.at - 1])
    }
}

/// Scans one item at the front of `input`, and consumes it. Whenever the window ends inside the item,
/// `scan` runs again from the start with more bytes, so it must change nothing before it succeeds.
#[inline]
pub(crate) fn next<T>(
    input: &mut Input<'_>,
    scan: impl FnMut(&mut Scanner<'_>) -> Scan<T>,
) -> Result<T, ReadError> {
    let (item, used) = look(input, scan)?;
    input.consume(used);
    Ok(item)
}

/// Like [`next`], but returns the item's length and leaves it unconsumed.
#[inline]
pub(crate) fn look<T>(
    input: &mut Input<'_>,
    mut scan: impl FnMut(&mut Scanner<'_>) -> Scan<T>,
) -> Result<(T, usize), ReadError> {
    let mut wanted = 1;
    loop {
        let mut scanner = Scanner::new(input.ahead(wanted));
        let (scanned, used, held) = (scan(&mut scanner), scanner.at, scanner.bytes.len());
        let past_limit = |cause| ReadError::PastLimit {
            cause,
            advice: "No profiler writes that: check what produced the file",
        };
        return match scanned {
            Ok(item) => Ok((item, used)),
            Err(Stop::End) if held < wanted => input.take_failure().and(Err(input.truncated())),
            Err(Stop::End) if held < MAX_ITEM_BYTES => {
                wanted = (2 * held).clamp(1, MAX_ITEM_BYTES);
                continue;
            }
            Err(Stop::End) => {
                Err(past_limit(format!("one event or field is longer than {} MiB", MAX_ITEM_BYTES >> 20)))
            }
            Err(Stop::TooDeep) => Err(past_limit(format!("its JSON nests more than {MAX_DEPTH} deep"))),
            Err(Stop::Syntax) => Err(ReadError::Damaged {
                offset: input.offset() + used as u64,
                cause: "it stops being JSON".into(),
            }),
        };
    }
}

/// The text of a string. If its escapes are not JSON's, as in a Windows path, they stay as written.
pub(crate) fn unescape(raw: &[u8]) -> Cow<'_, str> {
    let text = String::from_utf8_lossy(raw);
    if !raw.contains(&b'\\') {
        return text;
    }
    serde_json::from_str(&format!("\"{text}\"")).map_or(text, Cow::Owned)
}
