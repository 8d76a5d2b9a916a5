//! Builds small snapshots, written as JSON values and pickled here, so that tests need no Python.

#![allow(dead_code, reason = "each test binary uses its own part")]

pub(crate) mod files;

use std::io::Write;

use serde_json::{Value, json};

pub(crate) const MIB: u64 = 1 << 20;

pub(crate) fn event(action: &str, address: u64, size: u64, stream: u64) -> Value {
    json!({"action": action, "addr": address, "size": size, "stream": stream, "frames": []})
}

/// A segment that begins with the given live requests, each rounded up to 512 bytes.
pub(crate) fn segment(device: u64, address: u64, size: u64, stream: u64, requests: &[u64]) -> Value {
    let block = |address: u64, size: u64, requested: u64, state: &str| json!({"address": address, "size": size, "requested_size": requested, "state": state});
    let mut next = address;
    let mut blocks = Vec::new();
    for &requested in requests {
        blocks.push(block(next, requested.next_multiple_of(512), requested, "active_allocated"));
        next += requested.next_multiple_of(512);
    }
    blocks.push(block(next, address + size - next, 1, "inactive"));
    json!({"device": device, "address": address, "total_size": size, "stream": stream, "blocks": blocks})
}

pub(crate) fn snapshot(segments: &[Value], device_traces: &[&[Value]]) -> Value {
    json!({"segments": segments, "device_traces": device_traces})
}

/// Device 0 has a complete history with a peak of 5 MiB requested and 22 MiB reserved. Device 1 is
/// unused. Device 2 has no history, and 3,000 bytes live in 2 MiB.
pub(crate) fn two_devices() -> Value {
    let (large, small) = (0x7f00_0000_0000, 0x7f00_8000_0000);
    let trace = [
        event("segment_alloc", large, 20 * MIB, 0),
        event("alloc", large, 4 * MIB, 0),
        event("free_requested", large, 4 * MIB, 0),
        event("segment_alloc", small, 2 * MIB, 7),
        event("alloc", small, MIB, 7),
        event("free_completed", large, 4 * MIB, 0),
        event("segment_free", large, 20 * MIB, 0),
    ];
    let segments = [segment(2, 0x1000, 2 * MIB, 0, &[1000, 2000]), segment(0, small, 2 * MIB, 7, &[MIB])];
    snapshot(&segments, &[&trace, &[], &[]])
}

/// Pickles in protocol 4, sharing equal strings through the memo.
pub(crate) fn pickle(value: &Value) -> Vec<u8> {
    let mut pickler = Pickler { out: b"\x80\x04".to_vec(), memo: Vec::new() };
    pickler.value(value);
    pickler.out.push(b'.');
    pickler.out
}

pub(crate) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

struct Pickler {
    out: Vec<u8>,
    memo: Vec<String>,
}

impl Pickler {
    fn value(&mut self, value: &Value) {
        match value {
            Value::Null => self.out.push(b'N'),
            Value::Bool(flag) => self.out.push(if *flag { 0x88 } else { 0x89 }),
            Value::Number(number) => match number.as_i128() {
                Some(small @ 0..256) => self.out.extend([b'K', small as u8]),
                Some(large) => self.out.extend([0x8a, 9].iter().chain(&large.to_le_bytes()[..9])),
                None => self.out.extend(b"G".iter().chain(&number.as_f64().unwrap().to_be_bytes())),
            },
            Value::String(text) => self.text(text),
            Value::Array(items) => {
                self.out.extend(b"](");
                items.iter().for_each(|item| self.value(item));
                self.out.push(b'e');
            }
            Value::Object(entries) => {
                self.out.extend(b"}(");
                for (key, item) in entries {
                    self.text(key);
                    self.value(item);
                }
                self.out.push(b'u');
            }
        }
    }

    fn text(&mut self, text: &str) {
        if let Some(key) = self.memo.iter().position(|known| known == text) {
            self.out.extend([b'h', key.try_into().unwrap()]);
        } else {
            self.out
                .extend([0x8c, text.len().try_into().unwrap()].iter().chain(text.as_bytes()).chain(&[0x94]));
            self.memo.push(text.into());
        }
    }
}
