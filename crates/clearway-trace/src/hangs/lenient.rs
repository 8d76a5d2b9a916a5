//! Fills serde's types from the scanner, so that they accept all the JSON that it does.

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::cursor::Cursor;
use super::model::shortened;
use crate::json::{Scan, Scanner, Stop};

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Stop {}

impl serde::de::Error for Stop {
    fn custom<T>(_: T) -> Self {
        Self::Syntax
    }
}

impl<'a> Deserializer<'a> for &mut Scanner<'a> {
    type Error = Stop;

    /// A struct is read from an object, and a list from an array.
    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        if self.eat(b'{')? {
            visitor.visit_map(self)
        } else if self.eat(b'[')? {
            visitor.visit_seq(self)
        } else {
            Err(Stop::Syntax)
        }
    }

    /// What can be no value of any field counts as absent: `null`, and numbers such as `-1` and `1.7e18`.
    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        if matches!(self.peek()?, b'"' | b'[' | b'{')
            || self.clone().number()?.is_some()
            || self.clone().flag()?.is_some()
        {
            visitor.visit_some(self)
        } else {
            self.skip().and_then(|()| visitor.visit_none())
        }
    }

    fn deserialize_u64<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        visitor.visit_u64(self.number()?.unwrap_or(u64::MAX))
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        visitor.visit_bool(self.flag()?.ok_or(Stop::Syntax)?)
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        visitor.visit_str(shortened(&self.text()?.unwrap_or_default()))
    }

    /// Any value, as it is written.
    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        visitor.visit_borrowed_bytes(self.value()?)
    }

    fn deserialize_identifier<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        visitor.visit_borrowed_bytes(self.key()?)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Scan<V::Value> {
        self.skip().and_then(|()| visitor.visit_unit())
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        i8 i16 i32 i64 u8 u16 u32 f32 f64 char str byte_buf unit unit_struct newtype_struct seq tuple tuple_struct map
        struct enum
    }
}

impl<'a> MapAccess<'a> for Scanner<'a> {
    type Error = Stop;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, key: K) -> Scan<Option<K::Value>> {
        self.has_item(b'}')?.then(|| key.deserialize(self)).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, value: V) -> Scan<V::Value> {
        value.deserialize(self)
    }
}

impl<'a> SeqAccess<'a> for Scanner<'a> {
    type Error = Stop;

    fn next_element_seed<T: DeserializeSeed<'a>>(&mut self, item: T) -> Scan<Option<T::Value>> {
        self.has_item(b']')?.then(|| item.deserialize(self)).transpose()
    }
}
