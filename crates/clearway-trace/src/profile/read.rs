//! Streams a file into a [`Trace`]: an object with `traceEvents` among its fields, or a bare array.

use super::event::{Event, integer};
use super::trace::{MAX_TRACKS, Trace};
use crate::ReadError;
use crate::input::Input;
use crate::json::{self, Scan, Scanner, Stop};

/// Their spans would take about 3 GB.
const MAX_EVENTS: u64 = 250_000_000;

/// Reads as far as the file goes. The text says where and why that is short of a proper end.
pub(super) fn read(mut input: Input<'_>) -> Result<(Trace, Option<String>), ReadError> {
    let mut trace = Trace::default();
    let flaw = match document(&mut input, &mut trace).and_then(|()| is_at_end(&mut input)) {
        Ok(true) => None,
        Ok(false) => Some(format!("goes on after the trace ends, at byte {}", input.offset())),
        Err(error) if trace.counts.events == 0 && !matches!(error, ReadError::Truncated { .. }) => {
            return Err(error);
        }
        Err(ReadError::Truncated { offset }) => Some(format!("is cut off after {offset} bytes")),
        Err(ReadError::Damaged { offset, cause }) => Some(format!("is damaged near byte {offset} ({cause})")),
        Err(error) => return Err(error),
    };
    trace.spans.seal();
    Ok((trace, flaw))
}

fn document(input: &mut Input<'_>, trace: &mut Trace) -> Result<(), ReadError> {
    if json::next(input, |json| if json.eat(b'[')? { Ok(true) } else { json.eat(b'{').map(|_| false) })? {
        return events(input, trace);
    }
    while json::next(input, |json| json.has_item(b'}'))? {
        if json::next(input, |json| field(json, trace))? {
            events(input, trace)?;
        }
    }
    Ok(())
}

/// Reads a top-level field, unless it is the events: then it stops inside their array, and returns true.
fn field(json: &mut Scanner<'_>, trace: &mut Trace) -> Scan<bool> {
    match json.key()? {
        b"traceEvents" if json.eat(b'[')? => return Ok(true),
        b"baseTimeNanoseconds" => trace.base_ns = integer(json.value()?).unwrap_or(0),
        b"distributedInfo" => json.fields(|json, key| {
            let value = integer(json.value()?);
            match key {
                b"rank" => trace.rank = value,
                b"world_size" => trace.world_size = value,
                _ => {}
            }
            Ok(())
        })?,
        _ => json.skip()?,
    }
    Ok(false)
}

fn events(input: &mut Input<'_>, trace: &mut Trace) -> Result<(), ReadError> {
    loop {
        let mut is_malformed = false;
        let has_more = json::next(input, |json| {
            if !json.has_item(b']')? {
                return Ok(false);
            }
            let mut event = Event::default();
            match if json.peek()? == b'{' { event.scan(json) } else { Err(Stop::Syntax) } {
                Ok(()) => trace.record(&event),
                Err(Stop::Syntax) => is_malformed = true,
                Err(stop) => return Err(stop),
            }
            Ok(true)
        })?;
        if !has_more {
            return Ok(());
        }
        if is_malformed {
            trace.unusable_events += 1;
            skip_to_next_event(input)?;
        }
        let cause = match trace.counts.events {
            _ if trace.too_many_tracks => {
                format!("it has over {MAX_TRACKS} threads and streams, or kinds of collective")
            }
            0..=MAX_EVENTS => continue,
            _ => format!("it has over {MAX_EVENTS} events"),
        };
        return Err(ReadError::PastLimit {
            cause,
            advice: "Profile fewer steps, and keep a file for each rank",
        });
    }
}

/// The profiler does not escape the quotes in a name. That should cost one event, and not all the rest.
#[cold]
fn skip_to_next_event(input: &mut Input<'_>) -> Result<(), ReadError> {
    const LOOK_AHEAD_BYTES: usize = 64;
    let mut previous = b' ';
    loop {
        let bytes = input.ahead(LOOK_AHEAD_BYTES);
        match bytes.first().copied() {
            None => return input.take_failure().and(Err(input.truncated())),
            // The only other objects in a trace's events are the values of fields.
            Some(b'{')
                if previous == b','
                    && bytes[1..bytes.len().min(LOOK_AHEAD_BYTES)].trim_ascii_start().starts_with(b"\"") =>
            {
                return Ok(());
            }
            Some(byte) if !byte.is_ascii_whitespace() => previous = byte,
            Some(_) => {}
        }
        input.consume(1);
    }
}

/// Passes over padding. Reaching the end also verifies gzip's checksum.
fn is_at_end(input: &mut Input<'_>) -> Result<bool, ReadError> {
    loop {
        let bytes = input.peek(1)?;
        let padding = bytes.iter().take_while(|&&byte| byte <= b' ').count();
        if padding == 0 {
            return Ok(bytes.is_empty());
        }
        input.consume(padding);
    }
}
