use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::machine::read_within;
use super::{Document, Value, read};
use crate::ReadError;
use crate::input::Input;

/// One object as Python 3.11 pickles it. Protocols 3 and 5 differ from these in the header only.
const PYTHON_2: &[u8] = b"\x80\x02}q\x00(X\x01\x00\x00\x00nq\x01]q\x02(N\x88\x89K\x00K\xffM\xff\xff\
    J\xff\xff\xff\xff\x8a\x05\x00\x00\x00\x80\x00\x8a\x08\x00\x00\x00\x00\x00\x00\x00\x80\
    \x8a\t\xff\xff\xff\xff\xff\xff\xff\xff\x00\x8a\t\x00\x00\x00\x00\x00\x00\x00\x00\x01\
    G?\xf8\x00\x00\x00\x00\x00\x00eX\x01\x00\x00\x00tq\x03]q\x04()K\x01\x85q\x05K\x01K\x02\x86q\x06\
    K\x01K\x02K\x03\x87q\x07(K\x01K\x02K\x03K\x04tq\x08eX\x01\x00\x00\x00sq\t]q\n\
    (X\x02\x00\x00\x00\xc3\xa9q\x0b]q\x0cX\x01\x00\x00\x00xq\rah\x0ceu.";
const PYTHON_4: &[u8] = b"\x80\x04\x95\x88\x00\x00\x00\x00\x00\x00\x00}\x94(\x8c\x01n\x94]\x94\
    (N\x88\x89K\x00K\xffM\xff\xffJ\xff\xff\xff\xff\x8a\x05\x00\x00\x00\x80\x00\
    \x8a\x08\x00\x00\x00\x00\x00\x00\x00\x80\x8a\t\xff\xff\xff\xff\xff\xff\xff\xff\x00\
    \x8a\t\x00\x00\x00\x00\x00\x00\x00\x00\x01G?\xf8\x00\x00\x00\x00\x00\x00e\x8c\x01t\x94]\x94\
    ()K\x01\x85\x94K\x01K\x02\x86\x94K\x01K\x02K\x03\x87\x94(K\x01K\x02K\x03K\x04t\x94e\
    \x8c\x01s\x94]\x94(\x8c\x02\xc3\xa9\x94]\x94\x8c\x01x\x94ah\x0ceu.";

fn load(file: &[u8]) -> Result<Document, ReadError> {
    read(Input::new(file)?)
}

/// Wraps opcodes in a protocol 5 header and a stop.
fn program(opcodes: &[u8]) -> Vec<u8> {
    [b"\x80\x05", opcodes, b"."].concat()
}

fn show(value: Value<'_>, depth: usize) -> String {
    match value {
        Value::Sequence(items) if depth > 0 => {
            format!("[{}]", items.iter().map(|item| show(item, depth - 1)).collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

fn shown(opcodes: &[u8]) -> String {
    show(load(&program(opcodes)).unwrap().root(), 3)
}

fn fields<const N: usize>(document: &Document, keys: [&str; N]) -> [String; N] {
    let Value::Dict(dict) = document.root() else { panic!("the root is {}", document.root()) };
    dict.get(keys).map(|value| value.map_or("absent".into(), |value| show(value, 3)))
}

#[track_caller]
fn assert_refused(file: &[u8], expected: &str) {
    let message = load(file).err().expect("the file was accepted").to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn pythons_output_reads_the_same_in_protocols_2_to_5() {
    for (protocol, pickle) in [(2, PYTHON_2), (3, PYTHON_2), (4, PYTHON_4), (5, PYTHON_4)] {
        let document = load(&[&[0x80, protocol], &pickle[2..]].concat()).unwrap();
        assert_eq!(
            fields(&document, ["n", "t", "s", "other"]),
            [
                "[None, True, False, 0, 255, 65535, -1, 2147483648, -9223372036854775808, \
                 18446744073709551615, an integer of more than 64 bits, 1.5]",
                "[[], [1], [1, 2], [1, 2, 3], [1, 2, 3, 4]]",
                r#"["é", ["x"], ["x"]]"#,
                "absent",
            ]
        );
    }
}

#[test]
fn rare_plain_data_does_not_stop_the_reader() {
    assert_eq!(
        shown(b"](C\x02ab\x96\x01\0\0\0\0\0\0\0c\x8f(K\x01\x90(K\x02\x91(K\x032l\x8a\x00e"),
        "[a byte string, a byte string, [1], [2], [3, 3], 0]"
    );
    assert_eq!(shown(&[b"\x8b\x20\0\0\0", &[1; 32][..]].concat()), "an integer of more than 64 bits");
    assert_eq!(shown(b"\x8c\x04a\xed\xb2\x80"), "\"a\u{fffd}\u{fffd}\u{fffd}\"");
    assert_eq!(shown(b"K\x01K\x020(K\x031(0"), "1");
}

#[test]
fn integers_keep_their_value_where_their_storage_changes() {
    for value in [(1 << 28) - 1, 1 << 28, i32::MAX, i32::MIN] {
        assert_eq!(shown(&[b"J", &value.to_le_bytes()[..]].concat()), value.to_string());
    }
}

#[test]
fn shared_object_is_stored_once() {
    let list_of_100 = [b"]\x94(", &b"K\x07".repeat(100)[..], b"e"].concat();
    let document = load(&program(&[b"](", &list_of_100[..], &b"h\x00".repeat(999), b"e"].concat())).unwrap();
    assert_eq!(document.reference_count(), 100 + 1000);
    assert_eq!(show(document.root(), 2).matches('7').count(), 100 * 1000);
}

#[test]
fn earlier_reference_sees_every_later_batch() {
    assert_eq!(shown(b"]\x94h\x00K\x01a(K\x02]K\x09ae(K\x03e\x86"), "[[1, 2, [9], 3], [1, 2, [9], 3]]");
}

#[test]
fn last_value_set_for_a_key_wins() {
    let document = load(&program(b"(\x8c\x01aK\x01K\x05K\x06d\x8c\x01aK\x02s")).unwrap();
    assert_eq!(fields(&document, ["a"]), ["2"]);
}

#[test]
fn memo_keys_may_be_huge_out_of_order_or_reused() {
    let opcodes = b"](K\x01q\x00K\x02r\xff\xff\xff\xffK\x03\x94K\x04q\x00j\xff\xff\xff\xffh\x02h\x00e";
    assert_eq!(shown(opcodes), "[1, 2, 3, 4, 2, 3, 4]");
}

#[test]
fn cycle_is_read_as_a_cycle() {
    assert_eq!(shown(b"]q\x00h\x00\x85q\x01a0h\x01"), "[[[a list]]]");
}

#[test]
fn million_nested_tuples_are_read_and_dropped_without_recursion() {
    assert_eq!(shown(&[b"N", &vec![0x85; 1_000_000][..]].concat()), "[[[a list]]]");
}

#[test]
fn every_way_to_name_a_global_is_refused() {
    assert_refused(b"\x80\x02ccollections\nOrderedDict\nq\x00)Rq\x01.", "global \"collections.OrderedDict\"");
    assert_refused(&program(b"\x8c\x02os\x8c\x06getpid\x93)R"), "global \"os.getpid\"");
    assert_refused(&program(b"(ios\ngetpid\n"), "global \"os.getpid\"");
    assert_refused(&program(b"NN\x93"), "global \"?.?\"");
    for extension in [0x82, 0x83, 0x84] {
        assert_refused(&program(&[extension, 1, 0, 0, 0]), "names the global");
    }
}

#[test]
fn global_name_cannot_reach_the_terminal_unescaped() {
    assert_refused(&program(b"c\x1b[2J\nx\n"), r#""\u{1b}[2J.x""#);
}

#[test]
fn opcodes_that_call_or_load_from_outside_are_refused() {
    for opcode in *b"RboPQ\x81\x92\x97\x98" {
        assert_refused(&program(&[b'N', b'N', b'N', opcode]), "builds no plain data");
    }
}

#[test]
fn broken_stack_discipline_is_named() {
    for (opcodes, cause) in [
        (&b"h\x05"[..], "object 5, which was never stored"),
        (b"\x94", "needs more objects"),
        (b"](K\x01a", "needs more objects"),
        (b"]((K\x01e", "needs more objects"),
        (b"]e", "never began"),
        (b"}(K\x01u", "key without a value"),
        (b"K\x01K\x02a", "fills a List is applied to 1"),
        (b")K\x02a", "fills a List"),
        (b"NN", "exactly one finished object"),
        (b"(N", "exactly one finished object"),
        (&[b'('; 1001], "more than 1000 deep"),
    ] {
        assert_refused(&program(opcodes), cause);
    }
}

#[test]
fn huge_declared_length_reserves_no_memory() {
    for opcodes in
        [&b"\x8e\xff\xff\xff\xff\xff\xff\xff\xff"[..], b"B\xff\xff\xff\xff", b"\x8b\xff\xff\xff\x7f"]
    {
        assert_refused(&program(opcodes), "truncated");
    }
    assert_refused(&program(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"), "a string claims");
    assert_eq!(shown(b"\x95\xff\xff\xff\xff\xff\xff\xff\xffN"), "None");
}

#[test]
fn objects_past_the_memory_limit_are_refused() {
    for opcode in [b'N', b']', 0x94] {
        let file = program(&[b"(N", &vec![opcode; 1 << 19][..], b"t"].concat());
        let error = read_within(Input::new(&file[..]).unwrap(), 1 << 20).err().unwrap();
        assert!(error.to_string().contains("more than 1 MiB"), "{error}");
    }
}

#[test]
fn gzip_bomb_is_refused() {
    let header = [b"\x80\x04B", &(40_u32 << 20).to_le_bytes()[..]].concat();
    let file = [gzip(&header), gzip(&vec![0; 1 << 20]).repeat(40), gzip(b".")].concat();
    assert_refused(&file, "more than 400 times");
}

#[test]
fn gzip_checksum_is_verified() {
    let mut file = gzip(PYTHON_4);
    let checksum = file.len() - 8;
    file[checksum] ^= 1;
    assert_refused(&file, "gzip reports");
}

#[test]
fn padding_may_follow_the_pickle_but_a_second_pickle_may_not() {
    assert_eq!(load(b"\x80\x04N.\r\n\0\0").unwrap().root().to_string(), "None");
    assert_refused(b"\x80\x04N.\x80\x04N.", "more data follows");
}

#[test]
fn other_kinds_of_file_are_named() {
    for (file, kind) in [
        (&b""[..], "empty"),
        (&gzip(b"[]"), "JSON"),
        (&gzip(&gzip(PYTHON_4)), "gzip inside gzip"),
        (b"PK\x03\x04", "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"(dp0\n.", r#"begins with "(dp0\n.""#),
        (b"\x80\x06N.", "protocol 2 to 5"),
    ] {
        assert_refused(file, kind);
    }
}

/// Gives one byte at a time, is interrupted in between, and ends with the given result.
struct Trickle<'a> {
    rest: &'a [u8],
    interrupt: bool,
    fails_at_end: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.interrupt = !self.interrupt;
        match self {
            Self { interrupt: true, .. } => Err(io::ErrorKind::Interrupted.into()),
            Self { rest: [], fails_at_end: true, .. } => Err(io::Error::other("disk failed")),
            Self { rest, .. } => rest.take(1).read(buffer),
        }
    }
}

#[test]
fn short_and_interrupted_reads_change_nothing() {
    for file in [PYTHON_4, &gzip(PYTHON_4)] {
        let input = Input::new(Trickle { rest: file, interrupt: false, fails_at_end: false }).unwrap();
        assert_eq!(fields(&read(input).unwrap(), ["n", "s"]), fields(&load(PYTHON_4).unwrap(), ["n", "s"]));
    }
}

#[test]
fn failing_disk_is_not_blamed_on_the_content() {
    for file in [PYTHON_4, &gzip(PYTHON_4)] {
        let input = Input::new(Trickle { rest: &file[..70], interrupt: false, fails_at_end: true }).unwrap();
        assert!(matches!(read(input), Err(ReadError::Io(_))));
    }
}
