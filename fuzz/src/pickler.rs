//! Turns JSON into a pickle of protocol 4.

use serde_json::Value;

pub(crate) fn pickle(value: &Value) -> Vec<u8> {
    let mut out = b"\x80\x04".to_vec();
    put(value, &mut out);
    out.push(b'.');
    out
}

fn put(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.push(b'N'),
        Value::Bool(flag) => out.push(if *flag { 0x88 } else { 0x89 }),
        Value::Number(number) => match number.as_i128() {
            Some(whole) => out.extend([0x8a, 9].iter().chain(&whole.to_le_bytes()[..9])),
            None => out.extend(b"G".iter().chain(&number.as_f64().unwrap().to_be_bytes())),
        },
        Value::String(text) => put_text(text, out),
        Value::Array(items) => {
            out.extend(b"](");
            items.iter().for_each(|item| put(item, out));
            out.push(b'e');
        }
        Value::Object(fields) => {
            out.extend(b"}(");
            for (key, item) in fields {
                put_text(key, out);
                put(item, out);
            }
            out.push(b'u');
        }
    }
}

fn put_text(text: &str, out: &mut Vec<u8>) {
    out.push(b'X');
    out.extend((text.len() as u32).to_le_bytes());
    out.extend(text.as_bytes());
}
