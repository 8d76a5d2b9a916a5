//! A GPU runtime with no hidden waits, no hidden memory and no silent races.
