//! All that the host backend needs from Linux: sparse files, address ranges and a thread's state.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{FallocateFlags, MemfdFlags, SeekFrom};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};

use crate::Address;

/// What to try when the system refuses addresses or mappings.
pub(super) const LIMITS_HINT: &str = "Ask for less, or raise `ulimit -v` or the sysctl vm.max_map_count";

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub(super) fn processor_model() -> &'static str {
    static MODEL: LazyLock<Option<String>> = LazyLock::new(|| {
        let lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines();
        let line = lines.map_while(Result::ok).find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    });
    MODEL.as_deref().unwrap_or("Host CPU")
}

pub(super) fn physical_memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

pub(super) fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

fn pointer(address: Address) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// A file in memory whose untouched parts cost nothing.
pub(super) struct SparseFile(OwnedFd);

impl SparseFile {
    pub(super) fn new(name: &str) -> io::Result<Self> {
        Ok(Self(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?))
    }

    /// Opens the file that a process of this user has under a descriptor.
    pub(super) fn of_process(process: u64, descriptor: u64) -> io::Result<Self> {
        Ok(Self(File::options().read(true).write(true).open(descriptor_path(process, descriptor))?.into()))
    }

    /// Opens a descriptor's file anew, with a position and claims of its own.
    pub(super) fn reopen(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self(File::options().read(true).write(true).open(own_path(descriptor))?.into()))
    }

    pub(super) fn into_descriptor_at(self, position: u64) -> io::Result<OwnedFd> {
        rustix::fs::seek(&self.0, SeekFrom::Start(position))?;
        Ok(self.0)
    }

    pub(super) fn descriptor(&self) -> u64 {
        self.0.as_raw_fd() as u64
    }

    pub(super) fn grow_to(&self, bytes: u64) -> io::Result<()> {
        Ok(rustix::fs::ftruncate(&self.0, bytes)?)
    }

    /// Gives a range's RAM back to the system.
    pub(super) fn discard(&self, offset: u64, bytes: u64) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.0, flags, offset, bytes)?)
    }

    /// Marks a range as in use, until [`Self::unclaim`] or until every copy of this descriptor is closed.
    ///
    /// A claim is a shared lock on all but the last byte, so that the kernel never merges two neighbours.
    pub(super) fn claim(&self, offset: u64, bytes: u64) -> io::Result<()> {
        self.range_lock(libc::F_OFD_SETLK, libc::F_RDLCK, offset, bytes - 1).map(drop)
    }

    pub(super) fn unclaim(&self, offset: u64, bytes: u64) -> io::Result<()> {
        self.range_lock(libc::F_OFD_SETLK, libc::F_UNLCK, offset, bytes - 1).map(drop)
    }

    /// The size of a claim that starts at `offset`, made through another opening of the file.
    pub(super) fn other_claim(&self, offset: u64) -> io::Result<Option<u64>> {
        let found = self.range_lock(libc::F_OFD_GETLK, libc::F_WRLCK, offset, 1)?;
        let starts_here = c_int::from(found.l_type) != libc::F_UNLCK && found.l_start as u64 == offset;
        Ok(starts_here.then_some(found.l_len as u64 + 1))
    }

    fn range_lock(&self, command: c_int, kind: c_int, offset: u64, bytes: u64) -> io::Result<libc::flock> {
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: offset as _,
            l_len: bytes as _,
            l_pid: 0,
        };
        // SAFETY: the descriptor is ours, and both lock commands use only the `flock`, a live local.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

impl AsFd for SparseFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn own_path(descriptor: BorrowedFd<'_>) -> String {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd())
}

/// A descriptor's position, if it is of a [`SparseFile`] whose name begins with `prefix`.
pub(super) fn position_in_sparse_file(descriptor: BorrowedFd<'_>, prefix: &str) -> io::Result<Option<u64>> {
    if !fs::read_link(own_path(descriptor))?.to_string_lossy().starts_with(&format!("/memfd:{prefix}")) {
        return Ok(None);
    }
    Ok(Some(rustix::fs::tell(descriptor)?))
}

fn descriptor_path(process: u64, descriptor: u64) -> String {
    format!("/proc/{process}/fd/{descriptor}")
}

/// Whether a process has a [`SparseFile`] of this name under a descriptor.
pub(super) fn has_sparse_file(process: u64, descriptor: u64, name: &str) -> io::Result<bool> {
    Ok(fs::read_link(descriptor_path(process, descriptor))?.as_os_str()
        == &*format!("/memfd:{name} (deleted)"))
}

/// A range of addresses that this process owns until the value is dropped.
///
/// Every method checks that it stays inside the range, and no Rust reference of ours points into
/// it. So remapping it can hurt only a user of the raw addresses, whose calls are `unsafe`.
pub(super) struct Region {
    /// The whole range, of which the head and tail are slack for alignment.
    outer: (Address, u64),
    start: Address,
    bytes: u64,
    /// Whether the system knows of it.
    is_real: bool,
}

impl Region {
    /// Takes inaccessible addresses, at no cost in RAM or swap.
    pub(super) fn reserve(bytes: u64, alignment: u64) -> io::Result<Self> {
        let padded = bytes.checked_next_multiple_of(page_bytes()).zip(alignment.checked_sub(page_bytes()));
        let (bytes, slack) = padded.ok_or(io::ErrorKind::OutOfMemory)?;
        let outer_bytes = bytes.checked_add(slack).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: with no address given, the kernel picks a range that nothing uses.
        let base = unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), outer_bytes as usize, ProtFlags::empty(), UNBACKED)?
        };
        let base = base.expose_provenance() as Address;
        Ok(Self { outer: (base, outer_bytes), start: base.next_multiple_of(alignment), bytes, is_real: true })
    }

    /// Makes up addresses that no other such range has, and that nothing may touch.
    pub(super) fn imaginary(bytes: u64, alignment: u64) -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 56);
        let outer_bytes = bytes.checked_add(alignment).ok_or(io::ErrorKind::OutOfMemory)?;
        let base =
            NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |next| next.checked_add(outer_bytes));
        let base = base.map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(Self {
            outer: (base, outer_bytes),
            start: base.next_multiple_of(alignment),
            bytes,
            is_real: false,
        })
    }

    /// Takes addresses that show a part of a file, ready for use.
    pub(super) fn over(file: &SparseFile, offset: u64, bytes: u64, alignment: u64) -> io::Result<Self> {
        let region = Self::reserve(bytes, alignment)?;
        region.map(region.start, region.bytes, file, offset)?;
        region.allow_access(region.start, region.bytes).map(|()| region)
    }

    pub(super) fn start(&self) -> Address {
        self.start
    }

    /// `None` if there is nothing to tell the system.
    fn part(&self, address: Address, bytes: u64) -> io::Result<Option<(*mut c_void, usize)>> {
        match address.checked_sub(self.start).and_then(|offset| offset.checked_add(bytes)) {
            Some(end) if end <= self.bytes => Ok(self.is_real.then(|| (pointer(address), bytes as usize))),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    /// Backs the whole range with ordinary memory, which the system accounts for at once.
    pub(super) fn commit(&self) -> io::Result<()> {
        let Some((at, length)) = self.part(self.start, self.bytes)? else { return Ok(()) };
        // SAFETY: the range is this region's own.
        unsafe { rustix::mm::mmap_anonymous(at, length, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED)? };
        Ok(())
    }

    /// Puts part of a file behind part of the range, still inaccessible.
    pub(super) fn map(&self, address: Address, bytes: u64, file: &SparseFile, offset: u64) -> io::Result<()> {
        let Some((at, length)) = self.part(address, bytes)? else { return Ok(()) };
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: `part` checked that the range is this region's own.
        unsafe { rustix::mm::mmap(at, length, ProtFlags::empty(), flags, &file.0, offset)? };
        Ok(())
    }

    pub(super) fn allow_access(&self, address: Address, bytes: u64) -> io::Result<()> {
        let Some((at, length)) = self.part(address, bytes)? else { return Ok(()) };
        // SAFETY: `part` checked that the range is this region's own.
        Ok(unsafe { rustix::mm::mprotect(at, length, MprotectFlags::READ | MprotectFlags::WRITE) }?)
    }

    /// Makes part of the range inaccessible again, without giving up its addresses.
    pub(super) fn unmap(&self, address: Address, bytes: u64) -> io::Result<()> {
        let Some((at, length)) = self.part(address, bytes)? else { return Ok(()) };
        // SAFETY: `part` checked that the range is this region's own.
        unsafe { rustix::mm::mmap_anonymous(at, length, ProtFlags::empty(), UNBACKED | MapFlags::FIXED)? };
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.is_real {
            return;
        }
        // SAFETY: this is the range that `reserve` took, and only this destructor gives it back.
        // A failure only leaks the addresses.
        let _ = unsafe { rustix::mm::munmap(pointer(self.outer.0), self.outer.1 as usize) };
    }
}

/// A thread of this process.
#[derive(Clone, Copy)]
pub(super) struct Thread(i32);

impl Thread {
    pub(super) fn current() -> Self {
        Self(rustix::thread::gettid().as_raw_nonzero().get())
    }

    /// Whether it sleeps, as on a lock or a channel, rather than computes or queues for a core.
    /// Where that cannot be read, it counts as awake.
    pub(super) fn is_asleep(self) -> bool {
        let stat = fs::read_to_string(format!("/proc/self/task/{}/stat", self.0)).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('S'))
    }
}
