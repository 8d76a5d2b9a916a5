//! Writes plain data as a pickle of protocol 4, in one pass.
//!
//! It keeps to the opcodes in PyTorch's own snapshots, since PyTorch's viewer for browsers has a reader
//! that knows few others.

use std::collections::HashMap;
use std::hash::Hash;
use std::io::{self, BufWriter, Write};

use super::opcode::*;

/// A reader holds a list's items on its stack until they are appended.
const BATCH_ITEMS: usize = 1000;

/// Each method writes one value. `K` names the values that [`Self::shared`] writes only once.
pub(crate) struct Writer<'a, W: Write, K> {
    out: BufWriter<W>,
    memo: HashMap<Memo<'a, K>, u32>,
}

#[derive(PartialEq, Eq, Hash)]
enum Memo<'a, K> {
    Text(&'a str),
    Shared(K),
}

impl<'a, W: Write, K: Eq + Hash> Writer<'a, W, K> {
    /// Writes a whole pickle, whose one value `root` writes, and flushes it.
    pub(crate) fn document(out: W, root: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        let mut writer = Self { out: BufWriter::new(out), memo: HashMap::new() };
        writer.out.write_all(&[PROTO, 4])?;
        root(&mut writer)?;
        writer.out.write_all(&[STOP])?;
        writer.out.flush()
    }

    pub(crate) fn flag(&mut self, value: bool) -> io::Result<()> {
        self.out.write_all(&[if value { NEWTRUE } else { NEWFALSE }])
    }

    pub(crate) fn number(&mut self, value: u64) -> io::Result<()> {
        let bytes = u128::from(value).to_le_bytes();
        match value {
            0..=0xff => self.operation(&[BININT1], &bytes[..1]),
            0x100..=0xffff => self.operation(&[BININT2], &bytes[..2]),
            0x1_0000..=0x7fff_ffff => self.operation(&[BININT], &bytes[..4]),
            _ => {
                // It is read as two's complement, so the top bit must be clear.
                let length = (value.ilog2() + 1) / 8 + 1;
                self.operation(&[LONG1, length as u8], &bytes[..length as usize])
            }
        }
    }

    pub(crate) fn pair(&mut self, first: u64, second: u64) -> io::Result<()> {
        self.number(first)?;
        self.number(second)?;
        self.out.write_all(&[TUPLE2])
    }

    pub(crate) fn text(&mut self, text: &'a str) -> io::Result<()> {
        self.once(Memo::Text(text), |writer| {
            match u8::try_from(text.len()) {
                Ok(length) => writer.operation(&[SHORT_BINUNICODE], &[length])?,
                Err(_) => writer.operation(&[BINUNICODE], &count(text.len())?.to_le_bytes())?,
            }
            writer.out.write_all(text.as_bytes())
        })
    }

    pub(crate) fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.out.write_all(&[EMPTY_LIST])?;
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            self.out.write_all(&[MARK])?;
            items.by_ref().take(BATCH_ITEMS).try_for_each(|item| write(self, item))?;
            self.out.write_all(&[APPENDS])?;
        }
        Ok(())
    }

    /// `entries` writes a [key](Self::key) and a value for each.
    pub(crate) fn dict(&mut self, entries: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.out.write_all(&[EMPTY_DICT, MARK])?;
        entries(self)?;
        self.out.write_all(&[SETITEMS])
    }

    pub(crate) fn key(&mut self, key: &'a str) -> io::Result<&mut Self> {
        self.text(key).map(|()| self)
    }

    /// Calls `write` the first time that it sees `name`, and refers to that value ever after.
    pub(crate) fn shared(
        &mut self,
        name: K,
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        self.once(Memo::Shared(name), write)
    }

    fn once(&mut self, name: Memo<'a, K>, write: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        match self.memo.get(&name) {
            Some(&index @ 0..=0xff) => self.operation(&[BINGET], &[index as u8]),
            Some(&index) => self.operation(&[LONG_BINGET], &index.to_le_bytes()),
            None => {
                write(self)?;
                self.memo.insert(name, count(self.memo.len())?);
                self.out.write_all(&[MEMOIZE])
            }
        }
    }

    fn operation(&mut self, opcode: &[u8], argument: &[u8]) -> io::Result<()> {
        self.out.write_all(opcode)?;
        self.out.write_all(argument)
    }
}

fn count(length: usize) -> io::Result<u32> {
    u32::try_from(length).map_err(|_| {
        let message =
            format!("a length of {length} does not fit a pickle's 32 bits: use fewer or shorter names");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::Input;
    use crate::pickle::{Value, read};

    /// Writes the items as a list, and shows each as the reader finds it.
    fn round_trip<'a, T>(
        items: impl IntoIterator<Item = T>,
        write: impl FnMut(&mut Writer<'a, &mut Vec<u8>, ()>, T) -> io::Result<()>,
    ) -> Vec<String> {
        let mut file = Vec::new();
        Writer::document(&mut file, |writer| writer.list(items, write)).unwrap();
        let document = read(Input::new(&file[..]).unwrap()).unwrap();
        let Value::Sequence(items) = document.root() else { panic!("the root is no list") };
        items
            .iter()
            .map(|item| if let Value::Text(text) = item { text.to_owned() } else { item.to_string() })
            .collect()
    }

    #[test]
    fn numbers_on_both_sides_of_each_power_of_two_read_back_the_same() {
        let numbers: Vec<u64> =
            (0..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit]).chain([u64::MAX]).collect();
        let expected: Vec<_> = numbers.iter().map(u64::to_string).collect();
        assert_eq!(round_trip(numbers, |writer, number| writer.number(number)), expected);
    }

    #[test]
    fn many_texts_short_and_long_read_back_the_same_when_repeated() {
        let texts: Vec<_> = (0..1500).map(|index| "é".repeat(index % 600)).collect();
        assert_eq!(round_trip(&texts, |writer, text| writer.text(text)), texts);
    }
}
