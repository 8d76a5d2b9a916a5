//! The clearway command.
