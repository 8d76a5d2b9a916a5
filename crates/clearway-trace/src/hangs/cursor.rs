//! One way to walk JSON and a pickle, since the flight recorder writes the same fields in both.

use std::borrow::Cow;

use crate::ReadError;
use crate::input::Input;
use crate::json::{self, Scan, Scanner, Stop};
use crate::pickle::{Document, Value};

/// The flight recorder's default of 2,000 entries makes about 1 MiB.
const MAX_JSON_BYTES: usize = 512 << 20;
/// How often a pickle's references may be visited, on average. Only shared containers are seen twice.
const VISITS_PER_REFERENCE: usize = 8;
const SPARE_VISITS: usize = 1 << 20;

/// Stands at a value. Each method consumes it, and takes a value of the wrong type for an absent one.
pub(super) trait Cursor<'a>: Sized {
    fn fields(&mut self, field: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>) -> Scan<()>;
    fn items(&mut self, item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()>;
    fn skip(&mut self) -> Scan<()>;
    /// A cursor that stays at this value, to read it later if it turns out to matter.
    fn set_aside(&mut self) -> Scan<Self>;
    fn is_list(&mut self) -> bool;
    /// A string as it is written, which [`Cursor::decode`] makes text of.
    fn raw_text(&mut self) -> Scan<Option<&'a [u8]>>;
    fn decode(raw: &'a [u8]) -> Cow<'a, str>;
    /// A whole number that is not negative, which may be written as a string.
    fn number(&mut self) -> Scan<Option<u64>>;
    fn flag(&mut self) -> Scan<Option<bool>>;

    fn text(&mut self) -> Scan<Option<Cow<'a, str>>> {
        Ok(self.raw_text()?.map(Self::decode))
    }

    /// The items that `item` makes something of, or `None` if this is no list.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Scan<Option<T>>) -> Scan<Option<Vec<T>>> {
        let (is_list, mut found) = (self.is_list(), Vec::new());
        self.items(|cursor| item(cursor).map(|value| found.extend(value)))?;
        Ok(is_list.then_some(found))
    }
}

fn digits(text: &[u8]) -> Option<u64> {
    // A tool that rewrites JSON may spell 7 as 7.0.
    let text = text.strip_suffix(b".0").unwrap_or(text);
    let next = |number: u64, &digit: &u8| {
        number.checked_mul(10)?.checked_add(digit.checked_sub(b'0').filter(|&digit| digit < 10)?.into())
    };
    text.iter().try_fold(0, next).filter(|_| !text.is_empty())
}

impl<'a> Cursor<'a> for Scanner<'a> {
    fn fields(&mut self, field: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>) -> Scan<()> {
        Scanner::fields(self, field)
    }

    fn items(&mut self, item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        Scanner::items(self, item)
    }

    fn skip(&mut self) -> Scan<()> {
        Scanner::skip(self)
    }

    fn set_aside(&mut self) -> Scan<Self> {
        let is_container = matches!(self.peek()?, b'[' | b'{');
        self.value().map(|raw| Scanner::new(if is_container { raw } else { b"[]" }))
    }

    fn is_list(&mut self) -> bool {
        self.peek() == Ok(b'[')
    }

    fn raw_text(&mut self) -> Scan<Option<&'a [u8]>> {
        let is_string = self.peek()? == b'"';
        self.value().map(|raw| is_string.then_some(raw))
    }

    fn decode(raw: &'a [u8]) -> Cow<'a, str> {
        json::unescape(raw)
    }

    fn number(&mut self) -> Scan<Option<u64>> {
        self.value().map(digits)
    }

    fn flag(&mut self) -> Scan<Option<bool>> {
        Ok(match self.value()? {
            b"true" | b"True" | b"1" => Some(true),
            b"false" | b"False" | b"0" => Some(false),
            _ => None,
        })
    }
}

/// Reads a whole JSON file with `read`.
pub(super) fn read_json<T>(
    mut input: Input<'_>,
    read: impl FnOnce(&mut Scanner<'_>) -> Scan<T>,
) -> Result<T, ReadError> {
    let bytes = input.ahead(MAX_JSON_BYTES + 1);
    if bytes.len() > MAX_JSON_BYTES {
        return Err(past_limit(format!("it holds more than {} MiB of JSON", MAX_JSON_BYTES >> 20)));
    }
    let mut scanner = Scanner::new(bytes);
    let (read, offset) = (read(&mut scanner), scanner.position() as u64);
    input.take_failure()?;
    read.map_err(|stop| match stop {
        Stop::End => input.truncated(),
        Stop::Syntax => ReadError::Damaged { offset, cause: "it stops being JSON".into() },
        Stop::TooDeep => past_limit(format!("its JSON nests more than {} deep", json::MAX_DEPTH)),
    })
}

fn past_limit(cause: String) -> ReadError {
    ReadError::PastLimit { cause, advice: "Dump again, with a smaller TORCH_FR_BUFFER_SIZE" }
}

/// A cursor over a pickle. Its containers may be shared, so it counts its work.
pub(super) struct Unpickled<'a> {
    value: Value<'a>,
    visits_left: &'a std::cell::Cell<usize>,
}

impl Unpickled<'_> {
    fn spend(&self, visits: usize) -> Scan<()> {
        self.visits_left.set(self.visits_left.get().checked_sub(visits).ok_or(Stop::TooDeep)?);
        Ok(())
    }
}

impl<'a> Cursor<'a> for Unpickled<'a> {
    fn fields(&mut self, mut field: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>) -> Scan<()> {
        let Value::Dict(dict) = self.value else { return Ok(()) };
        self.spend(dict.len())?;
        let visits_left = self.visits_left;
        dict.text_entries().try_for_each(|(key, value)| field(&mut Self { value, visits_left }, key))
    }

    fn items(&mut self, mut item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        let Value::Sequence(items) = self.value else { return Ok(()) };
        self.spend(items.len())?;
        items.iter().try_for_each(|value| item(&mut Self { value, visits_left: self.visits_left }))
    }

    fn skip(&mut self) -> Scan<()> {
        Ok(())
    }

    fn set_aside(&mut self) -> Scan<Self> {
        Ok(Self { ..*self })
    }

    fn is_list(&mut self) -> bool {
        matches!(self.value, Value::Sequence(_))
    }

    fn raw_text(&mut self) -> Scan<Option<&'a [u8]>> {
        let Value::Text(text) = self.value else { return Ok(None) };
        // Strings are shared too.
        self.spend(text.len() / 32).map(|()| Some(text.as_bytes()))
    }

    fn decode(raw: &'a [u8]) -> Cow<'a, str> {
        String::from_utf8_lossy(raw)
    }

    fn number(&mut self) -> Scan<Option<u64>> {
        match self.value {
            Value::Int(number) => Ok(number.try_into().ok()),
            _ => Ok(self.raw_text()?.and_then(digits)),
        }
    }

    fn flag(&mut self) -> Scan<Option<bool>> {
        Ok(match self.value {
            Value::Bool(flag) => Some(flag),
            Value::Int(number) => Some(number != 0),
            _ => None,
        })
    }
}

/// Reads a pickle's objects with `read`.
pub(super) fn read_pickle<T>(
    document: &Document,
    read: impl FnOnce(&mut Unpickled<'_>) -> Scan<T>,
) -> Result<T, ReadError> {
    let visits_left = (document.reference_count() * VISITS_PER_REFERENCE + SPARE_VISITS).into();
    read(&mut Unpickled { value: document.root(), visits_left: &visits_left }).map_err(|_| {
        ReadError::PastLimit {
            cause: format!("its shared objects expand to more than {VISITS_PER_REFERENCE} times its size"),
            advice: "The flight recorder writes no such file: check what produced it",
        }
    })
}
