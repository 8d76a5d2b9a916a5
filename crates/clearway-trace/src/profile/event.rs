//! One event of a trace: the fields that matter, as they are written.

use crate::json::{Scan, Scanner};

/// About 95 years. The sum of a base, a start and a duration cannot overflow.
const MAX_TIME_NS: u64 = 3_000_000_000_000_000_000;

/// A field that the event lacks is empty.
#[derive(Default)]
pub(super) struct Event<'a> {
    pub(super) phase: &'a [u8],
    pub(super) category: &'a [u8],
    pub(super) name: &'a [u8],
    pub(super) pid: &'a [u8],
    pub(super) tid: &'a [u8],
    pub(super) start: &'a [u8],
    pub(super) duration: &'a [u8],

    pub(super) correlation: &'a [u8],
    pub(super) device: &'a [u8],
    pub(super) stream: &'a [u8],
    /// What ROCm's free was given.
    pub(super) pointer: &'a [u8],
    /// Tools that merge traces add this.
    pub(super) rank: &'a [u8],
    /// A process's name or labels.
    pub(super) title: &'a [u8],
    /// The Python frames of an operator in the 2021 format.
    pub(super) call_stack: &'a [u8],
    pub(super) operation: &'a [u8],
    pub(super) group_name: &'a [u8],
    pub(super) group_purpose: &'a [u8],
    pub(super) group_ranks: &'a [u8],
    pub(super) group_size: &'a [u8],
}

impl<'a> Event<'a> {
    #[inline]
    pub(super) fn scan(&mut self, json: &mut Scanner<'a>) -> Scan<()> {
        json.fields(|json, key| {
            let field = match key {
                b"ph" => &mut self.phase,
                b"cat" => &mut self.category,
                b"name" => &mut self.name,
                b"pid" => &mut self.pid,
                b"tid" => &mut self.tid,
                b"ts" => &mut self.start,
                b"dur" => &mut self.duration,
                b"args" => return self.scan_arguments(json),
                _ => return json.skip(),
            };
            *field = json.value()?;
            Ok(())
        })
    }

    fn scan_arguments(&mut self, json: &mut Scanner<'a>) -> Scan<()> {
        json.fields(|json, key| {
            let value = json.value()?;
            let field = match key {
                _ if value == b"null" => return Ok(()),
                b"correlation" => &mut self.correlation,
                b"device" => &mut self.device,
                b"stream" => &mut self.stream,
                b"ptr" => &mut self.pointer,
                b"rank" => &mut self.rank,
                b"name" | b"labels" => &mut self.title,
                b"Call stack" => &mut self.call_stack,
                b"Collective name" => &mut self.operation,
                b"Process Group Name" => &mut self.group_name,
                b"Process Group Description" => &mut self.group_purpose,
                b"Process Group Ranks" => &mut self.group_ranks,
                b"Group size" => &mut self.group_size,
                _ => return Ok(()),
            };
            *field = value;
            Ok(())
        })
    }
}

/// Microseconds as nanoseconds.
#[inline]
pub(super) fn nanoseconds(microseconds: &[u8]) -> Option<i64> {
    decimal(microseconds, 3)
}

/// A whole number, which a tool may have rewritten as `7.0`.
#[inline]
pub(super) fn integer<T: TryFrom<i64>>(text: &[u8]) -> Option<T> {
    decimal(text, 0)?.try_into().ok()
}

/// A decimal number times ten to the power of `shift`, exactly, with ties rounded to even.
fn decimal(text: &[u8], shift: i32) -> Option<i64> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |rest| (-1, rest));
    let (mut digits, mut exponent) = (0_u64, shift);
    let (mut any_digit, mut past_point) = (false, false);
    // The digits that did not fit: the first of them, and whether any later one is not zero.
    let (mut dropped, mut dropped_more) = (None, false);
    for (index, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' if digits < 10_u64.pow(18) => {
                digits = digits * 10 + u64::from(byte - b'0');
                exponent -= i32::from(past_point);
                any_digit = true;
            }
            b'0'..=b'9' => {
                dropped_more |= dropped.is_some() && byte != b'0';
                dropped.get_or_insert(byte - b'0');
                exponent += i32::from(!past_point);
            }
            b'.' if !past_point => past_point = true,
            b'e' | b'E' => {
                exponent += i32::from(str::from_utf8(&text[index + 1..]).ok()?.parse::<i16>().ok()?);
                break;
            }
            _ => return None,
        }
    }
    let magnitude = if exponent >= 0 && dropped.is_none() {
        digits.checked_mul(10_u64.checked_pow(exponent.unsigned_abs())?)?
    } else if exponent > 0 {
        return None;
    } else {
        let digits =
            u128::from(digits) * 100 + u128::from(dropped.unwrap_or(0) * 10 + u8::from(dropped_more));
        let unit = 10_u128.pow((exponent.unsigned_abs() + 2).min(30));
        let (whole, rest) = (digits / unit, digits % unit);
        (whole + u128::from(2 * rest + whole % 2 > unit)) as u64
    };
    (any_digit && magnitude <= MAX_TIME_NS).then(|| sign * magnitude as i64)
}

/// Whether `text` holds `word`, which is in lower case, in any letter case. Gives what follows it.
pub(super) fn after<'a>(text: &'a [u8], word: &[u8]) -> Option<&'a [u8]> {
    let at = text.windows(word.len()).position(|part| part.eq_ignore_ascii_case(word))?;
    Some(&text[at + word.len()..])
}

/// The number in a name such as `RANK 3 - GPU` or `trace_rank_3.json`.
pub(super) fn rank_in(name: &[u8]) -> Option<u32> {
    let rest = after(name, b"rank")?;
    let rest = rest.strip_prefix(b":").unwrap_or(rest);
    let rest = if matches!(rest.first()?, b' ' | b'_' | b'-' | b'=') { &rest[1..] } else { rest };
    integer(&rest[..rest.iter().take_while(|byte| byte.is_ascii_digit()).count()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_exact_where_a_float_is_not() {
        for (text, expected) in [
            ("1712867402348289.001", Some(1_712_867_402_348_289_001)),
            ("1712867402348289.0015", Some(1_712_867_402_348_289_002)),
            ("1712867402348289.00250001", Some(1_712_867_402_348_289_003)),
            ("1.712867402348289e+15", Some(1_712_867_402_348_289_000)),
            ("0.30000000000000004", Some(300)),
            ("0.0005", Some(0)),
            ("0.0015", Some(2)),
            ("-2.5", Some(-2500)),
            ("1E-300", Some(0)),
            ("1e300", None),
            ("18446744073709551615", None),
            ("nan", None),
            ("1.2.3", None),
            ("-", None),
            ("", None),
        ] {
            assert_eq!(nanoseconds(text.as_bytes()), expected, "{text}");
        }
    }

    #[test]
    fn rank_is_the_number_right_after_the_word() {
        let names = ["RANK 3 - GPU", "trace_8_rank_12.json", "rank0", "8-ranks-2", "frank.json"];
        assert_eq!(names.map(|name| rank_in(name.as_bytes())), [Some(3), Some(12), Some(0), None, None]);
    }
}
