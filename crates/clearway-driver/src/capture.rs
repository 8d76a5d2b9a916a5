//! The mistakes with captures and graphs that every backend refuses in the same words.

use std::fmt::Arguments;

use crate::{Error, ErrorKind, RawGraph, RawStream, Result};

/// Fails for a built-in stream. Vendors refuse the default one, and no other thread could end a
/// capture of the per-thread one.
pub(crate) fn check_capturable(call: &'static str, stream: RawStream) -> Result<()> {
    if matches!(stream, RawStream::DEFAULT | RawStream::LEGACY | RawStream::PER_THREAD) {
        let message = format!("stream {} is built in and cannot be captured. Create a stream", stream.0);
        return Err(Error::new(ErrorKind::NotPermitted, call, message));
    }
    Ok(())
}

pub(crate) fn one_shot_function(call: &'static str) -> Error {
    let message = "the stream is capturing, and this function can run only once. Launch a repeating one";
    Error::new(ErrorKind::NotPermitted, call, message)
}

pub(crate) fn origin_destroyed(call: &'static str, stream: RawStream) -> Error {
    let message = format!("a capture that began on stream {:#x} is still open. End it first", stream.0);
    Error::new(ErrorKind::NotPermitted, call, message)
}

pub(crate) fn dead_graph(call: &'static str, graph: RawGraph, device: Arguments<'_>) -> Error {
    let message = format!(
        "graph {} is not a live graph of {device}. Use it where it was captured, until it is destroyed",
        graph.0
    );
    Error::new(ErrorKind::Invalid, call, message)
}
