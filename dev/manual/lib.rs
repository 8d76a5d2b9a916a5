//! The guide's Rust examples, as doctests. `tests/python/test_manual.py` checks the rest of the manual.
#![cfg_attr(doctest, doc = include_str!("../../docs/guide/collectives.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/guide/math.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/guide/rust.md"))]
