//! The forms in which users keep a snapshot: a pickle, JSON, or a page that `torch.cuda._memory_viz` wrote.

use std::io::{self, Read};

use base64::prelude::BASE64_STANDARD;
use base64::read::DecoderReader;
use memchr::memmem;

use crate::identify::{is_pickle, json_kind, pickle_kind};
use crate::input::{Input, describe_content};
use crate::pickle::{self, Document};
use crate::{FileKind, ReadError};

/// What precedes the pickle in a page, within its first lines.
const EMBEDDED: &[u8] = b"\"base64\": \"";
const PAGE_HEAD_BYTES: usize = 4096;

/// Opens a file for `replay`. A pickle of no known kind passes, so that decoding can say what it lacks.
pub(super) fn open(file: impl Read) -> Result<Document, ReadError> {
    let wrong = |found| ReadError::WrongKind { wanted: "a PyTorch memory snapshot", found };
    let mut input = Input::new(file)?;
    let document = if is_pickle(&mut input) {
        pickle::read(input)?
    } else {
        let mut input = input.into_text();
        match json_kind(&mut input)? {
            Some(FileKind::Snapshot) => pickle::read_json(input)?,
            Some(found) => return Err(wrong(found)),
            None => read_page(input)?,
        }
    };
    match pickle_kind(&document) {
        None | Some(FileKind::Snapshot) => Ok(document),
        Some(found) => Err(wrong(found)),
    }
}

fn read_page(mut input: Input<'_>) -> Result<Document, ReadError> {
    let head = input.peek(PAGE_HEAD_BYTES)?;
    let Some(at) = memmem::find(head, EMBEDDED).filter(|_| head.trim_ascii_start().starts_with(b"<")) else {
        return Err(ReadError::not_a_snapshot(describe_content(head)));
    };
    input.consume(at + EMBEDDED.len());
    let mut page = UntilQuote(input);
    let document = Input::new(DecoderReader::new(&mut page, &BASE64_STANDARD)).and_then(pickle::read);
    document.map_err(|error| match error {
        ReadError::Io(error) => error.downcast().unwrap_or_else(|error| ReadError::Damaged {
            offset: page.0.offset(),
            cause: format!("its base64 is broken: {error}"),
        }),
        error => error,
    })
}

/// The rest of a string.
struct UntilQuote<'a>(Input<'a>);

impl Read for UntilQuote<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ahead = self.0.peek(1).map_err(io::Error::other)?;
        if ahead.is_empty() {
            return Err(io::Error::other(self.0.truncated()));
        }
        let ahead = &ahead[..ahead.len().min(buffer.len())];
        let count = (&ahead[..memchr::memchr(b'"', ahead).unwrap_or(ahead.len())]).read(buffer)?;
        self.0.consume(count);
        Ok(count)
    }
}
