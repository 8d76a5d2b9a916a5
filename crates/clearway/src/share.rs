//! Sharing a buffer with another process.

use std::sync::Arc;

use bytemuck::Pod;
use clearway_alloc::{Class, Import};
use clearway_driver::IpcHandle;

use crate::block::{Block, Home};
use crate::buffer::bytes_of;
use crate::collective::DriverExt;
use crate::{Buffer, Device, Error, Result};

/// The first bytes of an export. The last is the version of the format.
const MAGIC: [u8; 8] = *b"clrwyip\x01";

/// Names a buffer to other processes on this machine. [`Buffer::export`] makes one.
// Not `Copy`, which would rule out naming a list of pages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Export {
    segment: IpcHandle,
    offset: u64,
    bytes: u64,
}

impl Export {
    /// Its bytes, which can be sent by any means.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&MAGIC[..], &self.segment.0, &self.offset.to_le_bytes(), &self.bytes.to_le_bytes()].concat()
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (segment, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let (offset, rest) = rest.split_first_chunk()?;
            let (offset, bytes) = (u64::from_le_bytes(*offset), u64::from_le_bytes(rest.try_into().ok()?));
            (bytes > 0 && offset.checked_add(bytes)? < 1 << 60).then_some(Self {
                segment: IpcHandle(*segment),
                offset,
                bytes,
            })
        };
        read().ok_or_else(|| {
            let count = bytes.len();
            Error::InvalidArgument(format!(
                "these {count} bytes are not an export: pass all that Export::to_bytes gave"
            ))
        })
    }
}

impl<T> Buffer<T> {
    /// Names the buffer to other processes. It must come from a [shareable](crate::PoolOptions::shareable)
    /// pool. An importer can reach the other buffers in the same driver allocation too.
    pub fn export(&self) -> Result<Export> {
        let Block { address, bytes, ref home, .. } = self.block;
        let pool = home.pool().filter(|(pool, _)| pool.is_shareable && bytes > 0);
        let start = pool.and_then(|(_, cache)| cache.segment_of(Class::of(bytes), address)).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "{self:?} cannot be exported, since the driver shares only plain allocations, and other memory \
                 may be mapped or move: allocate it, not empty, from a pool made with PoolOptions::shareable"
            ))
        })?;
        // SAFETY: this is the start of a plain allocation. An importer promises to let go of it before
        // this buffer is dropped, and until then it is not freed.
        let segment = self.device().driver().call(|device| unsafe { device.export_memory(start) })?;
        Ok(Export { segment, offset: address - start, bytes })
    }
}

impl Device {
    /// Uses a buffer that another process exported. It takes none of this process's budget. With 32 earlier
    /// imports still to close, it **blocks** for up to five seconds for those.
    ///
    /// # Safety
    /// The export is unaltered, and its process keeps the buffer until the one returned here has been
    /// dropped and its work has ended. The two processes order their uses by their own means.
    #[track_caller]
    pub unsafe fn import<T: Pod>(&self, export: &Export) -> Result<Buffer<T>> {
        let len = export.bytes.checked_div(size_of::<T>() as u64).unwrap_or(0) as usize;
        if bytes_of::<T>(len) != export.bytes {
            return Err(Error::InvalidArgument(format!(
                "the export has {} bytes, which is no whole number of {}: import it with its own type",
                export.bytes,
                std::any::type_name::<T>()
            )));
        }
        let import = Arc::new(Import::open(self.allocator(), &export.segment.0)?);
        let address = import.address + export.offset;
        self.driver().monitor().allocate(address, export.bytes);
        Ok(Buffer::new(Block::new(address, export.bytes, Home::Imported(self.clone(), import)), len))
    }
}
