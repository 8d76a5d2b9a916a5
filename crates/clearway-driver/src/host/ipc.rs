//! What an IPC handle says: where in which process an allocation's bytes are.
//!
//! While the allocation lives, the exporter keeps an empty file open whose name repeats the handle. An
//! importer compares the two before it opens anything, so a stale or damaged handle is an error and
//! never a view of other memory.

use std::io;

use super::os::{self, SparseFile};
use crate::IpcHandle;

/// Keeps an allocation's handle valid until it is dropped.
pub(super) struct Export {
    pub(super) handle: IpcHandle,
    _witness: SparseFile,
}

/// An exported allocation, as its importer finds it.
pub(super) struct Import {
    pub(super) file: SparseFile,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

fn witness_name([process, file, offset, bytes, nonce]: [u64; 5]) -> String {
    format!("clearway-export-{process}-{file}-{offset}-{bytes}-{nonce}")
}

pub(super) fn export(file: &SparseFile, offset: u64, bytes: u64) -> io::Result<Export> {
    let facts = [std::process::id().into(), file.descriptor(), offset, bytes, fastrand::u64(..)];
    let witness = SparseFile::new(&witness_name(facts))?;
    let mut handle = IpcHandle([0; 64]);
    for (slot, word) in handle.0.as_chunks_mut().0.iter_mut().zip(facts.iter().chain(&[witness.descriptor()]))
    {
        *slot = word.to_le_bytes();
    }
    Ok(Export { handle, _witness: witness })
}

pub(super) fn import(handle: &IpcHandle) -> io::Result<Import> {
    let words = handle.0.as_chunks().0;
    let [process, file, offset, bytes, nonce, witness] =
        std::array::from_fn(|i| u64::from_le_bytes(words[i]));
    if !os::has_sparse_file(process, witness, &witness_name([process, file, offset, bytes, nonce]))? {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(Import { file: SparseFile::of_process(process, file)?, offset, bytes })
}
