//! The address space that all host devices share: allocations, reservations, pages and mappings.
//!
//! A device's memory is one sparse file, and a page is a range of it. Offsets are never reused, so a
//! page needs no allocator: releasing it punches a hole. Nothing here waits for queued work.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use slab::Slab;

use super::ipc::{self, Export};
use super::os::{self, Region, SparseFile};
use super::page::{FILE_PREFIX, Page};
use super::status::Status;
use super::{invalid, lock};
use crate::{Address, Error, ErrorKind, IpcHandle, RawPage, Result};

/// The unit of pages and mappings, as on NVIDIA's devices.
pub(super) const GRANULE: u64 = 2 << 20;

/// What a range of addresses was taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Plain,
    Pinned,
    Reservation,
    Import,
}

struct Space {
    region: Region,
    bytes: u64,
    purpose: Purpose,
    owner: usize,
    /// Declared before the page, so that the handle is void before the memory goes.
    export: Option<Export>,
    /// The memory of a plain allocation.
    page: Option<Page>,
}

impl Space {
    fn new(region: Region, bytes: u64, purpose: Purpose, owner: usize) -> Self {
        Self { region, bytes, purpose, owner, export: None, page: None }
    }
}

struct Mapping {
    page: Arc<Page>,
    /// The devices that may use it.
    users: Vec<usize>,
}

/// Whose memory a range must be, for a copy or a fill.
#[derive(Clone, Copy)]
pub(super) enum Accessible {
    Host,
    UsableBy(usize),
    OwnedBy(usize),
}

pub(super) struct Memory {
    statuses: Arc<[Arc<Status>]>,
    tables: Mutex<Tables>,
    /// Whether the addresses of device memory are made up.
    pub is_imaginary: bool,
}

#[derive(Default)]
struct Tables {
    spaces: BTreeMap<Address, Space>,
    mappings: BTreeMap<Address, Mapping>,
    /// A page's handle is its index plus one.
    pages: Slab<Arc<Page>>,
    /// Each device's file, and that file's length.
    files: BTreeMap<usize, (Arc<SparseFile>, u64)>,
    /// Pairs of (user, owner) for which peer access is enabled.
    peers: HashSet<(usize, usize)>,
}

impl Memory {
    pub(super) fn new(statuses: Arc<[Arc<Status>]>, is_imaginary: bool) -> Self {
        Self { statuses, tables: Mutex::default(), is_imaginary }
    }

    fn new_page(&self, call: &'static str, device: usize, charge: u64) -> Result<Page> {
        let owner = self.statuses[device].clone();
        owner.charge(call, charge)?;
        let extended = lock(&self.tables).extend_file(device, charge, self.is_imaginary);
        match extended {
            Ok((file, offset, bytes)) => Ok(Page::new(owner, file, offset, bytes, charge)),
            Err(error) => {
                owner.counters().bytes_in_use -= charge;
                Err(refused(call, charge, &error))
            }
        }
    }

    fn insert(&self, space: Space) -> Address {
        let address = space.region.start();
        lock(&self.tables).spaces.insert(address, space);
        address
    }

    /// As on a GPU, an allocation above 1 MiB takes whole granules from the capacity.
    pub(super) fn allocate(&self, call: &'static str, owner: usize, bytes: u64) -> Result<Address> {
        check_not_empty(call, bytes)?;
        let unit = if bytes > GRANULE / 2 { GRANULE } else { 512 };
        let page = self.new_page(call, owner, bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX))?;
        let region = match self.is_imaginary {
            true => Region::imaginary(page.bytes, unit),
            false => Region::over(&page.file, page.offset, page.bytes, unit.max(os::page_bytes())),
        };
        let region = region.map_err(|error| refused(call, bytes, &error))?;
        Ok(self.insert(Space { page: Some(page), ..Space::new(region, bytes, Purpose::Plain, owner) }))
    }

    pub(super) fn export(&self, call: &'static str, address: Address) -> Result<IpcHandle> {
        let mut tables = lock(&self.tables);
        let Some(Space { page: Some(page), export, bytes, .. }) = tables.spaces.get_mut(&address) else {
            let what = match tables.space_at(address) {
                Some((_, space)) if space.purpose == Purpose::Reservation => "is in a mapped range",
                _ => "is not the start of a device allocation",
            };
            return Err(invalid(call, format!("{address:#x} {what}. Export a whole plain allocation")));
        };
        if let Some(export) = export {
            return Ok(export.handle);
        }
        let made = ipc::export(&page.file, page.offset, *bytes).map_err(|error| {
            let message =
                format!("{address:#x} could get no file: {error}. Export fewer, or raise `ulimit -n`");
            Error::new(ErrorKind::Other, call, message)
        })?;
        Ok(export.insert(made).handle)
    }

    pub(super) fn import(&self, call: &'static str, owner: usize, handle: &IpcHandle) -> Result<Address> {
        let ipc::Import { file, offset, bytes } = ipc::import(handle).map_err(|error| {
            let message = format!(
                "the handle names no memory that can be opened: {error}. Check that it is intact, and that \
                 its exporter runs as this user on this machine and has not freed the memory"
            );
            invalid(call, message)
        })?;
        let region = Region::over(&file, offset, bytes, os::page_bytes());
        let region = region.map_err(|error| refused(call, bytes, &error))?;
        Ok(self.insert(Space::new(region, bytes, Purpose::Import, owner)))
    }

    pub(super) fn allocate_pinned(&self, call: &'static str, owner: usize, bytes: u64) -> Result<Address> {
        check_not_empty(call, bytes)?;
        let region =
            Region::reserve(bytes, os::page_bytes()).and_then(|region| region.commit().map(|()| region));
        let region = region.map_err(|error| refused(call, bytes, &error))?;
        Ok(self.insert(Space::new(region, bytes, Purpose::Pinned, owner)))
    }

    pub(super) fn reserve(&self, call: &'static str, owner: usize, bytes: u64) -> Result<Address> {
        check_granules(call, bytes)?;
        let region = if self.is_imaginary {
            Region::imaginary(bytes, GRANULE)
        } else {
            Region::reserve(bytes, GRANULE)
        };
        let region = region.map_err(|error| refused(call, bytes, &error))?;
        Ok(self.insert(Space::new(region, bytes, Purpose::Reservation, owner)))
    }

    /// The device that made the allocation which starts at `address`.
    pub(super) fn owner(&self, call: &'static str, address: Address, purpose: Purpose) -> Result<usize> {
        lock(&self.tables).space_starting(call, address, purpose).map(|space| space.owner)
    }

    pub(super) fn free(&self, call: &'static str, address: Address, purpose: Purpose) -> Result<()> {
        let mut tables = lock(&self.tables);
        tables.space_starting(call, address, purpose)?;
        let space = tables.spaces.remove(&address);
        // Giving touched memory back takes a while, so it happens outside the lock.
        drop(tables);
        drop(space);
        Ok(())
    }

    pub(super) fn free_reservation(&self, call: &'static str, address: Address, bytes: u64) -> Result<()> {
        let mut tables = lock(&self.tables);
        let reserved = tables.space_starting(call, address, Purpose::Reservation)?.bytes;
        if bytes != reserved {
            let message =
                format!("the reservation at {address:#x} has {reserved} bytes, not {bytes}. Free it whole");
            return Err(invalid(call, message));
        }
        if let Some((mapped, _)) = tables.mappings.range(address..address + bytes).next() {
            let message =
                format!("the reservation at {address:#x} has a mapping at {mapped:#x}. Unmap that first");
            return Err(invalid(call, message));
        }
        tables.spaces.remove(&address);
        Ok(())
    }

    pub(super) fn create_page(&self, call: &'static str, device: usize, bytes: u64) -> Result<RawPage> {
        check_granules(call, bytes)?;
        Ok(self.insert_page(self.new_page(call, device, bytes)?))
    }

    fn insert_page(&self, page: Page) -> RawPage {
        RawPage(lock(&self.tables).pages.insert(Arc::new(page)) as u64 + 1)
    }

    pub(super) fn export_page(&self, call: &'static str, handle: RawPage) -> Result<OwnedFd> {
        let page = lock(&self.tables).pages.get(page_index(handle)).cloned();
        page.ok_or_else(|| dead_page(call, handle))?.export(call)
    }

    pub(super) fn import_page(
        &self,
        call: &'static str,
        device: usize,
        descriptor: BorrowedFd<'_>,
        bytes: u64,
    ) -> Result<RawPage> {
        check_granules(call, bytes)?;
        Ok(self.insert_page(Page::import(call, self.statuses[device].clone(), descriptor, bytes)?))
    }

    pub(super) fn release_page(&self, call: &'static str, handle: RawPage) -> Result<()> {
        let page = lock(&self.tables).pages.try_remove(page_index(handle));
        page.map(drop).ok_or_else(|| dead_page(call, handle))
    }

    pub(super) fn map(
        &self,
        call: &'static str,
        address: Address,
        bytes: u64,
        handle: RawPage,
    ) -> Result<()> {
        let mut tables = lock(&self.tables);
        let page = tables.pages.get(page_index(handle)).ok_or_else(|| dead_page(call, handle))?.clone();
        if bytes != page.bytes {
            return Err(invalid(
                call,
                format!("the page has {} bytes, not {bytes}. Map it whole", page.bytes),
            ));
        }
        let region = tables.reservation_around(call, address, bytes)?;
        if let Some((&start, mapping)) = tables.mappings.range(..address + bytes).next_back()
            && start + mapping.page.bytes > address
        {
            let message =
                format!("{bytes} bytes at {address:#x} overlap the mapping at {start:#x}. Unmap that first");
            return Err(invalid(call, message));
        }
        region.map(address, bytes, &page.file, page.offset).map_err(|error| refused(call, bytes, &error))?;
        page.owner.counters().live_mappings += 1;
        tables.mappings.insert(address, Mapping { page, users: Vec::new() });
        Ok(())
    }

    pub(super) fn set_access(
        &self,
        call: &'static str,
        address: Address,
        bytes: u64,
        users: &[usize],
    ) -> Result<()> {
        let mut tables = lock(&self.tables);
        tables.whole_mappings(call, address, bytes)?;
        let region = tables.reservation_around(call, address, bytes)?;
        region.allow_access(address, bytes).map_err(|error| refused(call, bytes, &error))?;
        for (_, mapping) in tables.mappings.range_mut(address..address + bytes) {
            mapping.users.extend(users);
            mapping.users.sort_unstable();
            mapping.users.dedup();
        }
        Ok(())
    }

    /// The device that owns the first of a run of whole mappings.
    pub(super) fn mappings_owner(&self, call: &'static str, address: Address, bytes: u64) -> Result<usize> {
        lock(&self.tables).whole_mappings(call, address, bytes)
    }

    pub(super) fn unmap(&self, call: &'static str, address: Address, bytes: u64) -> Result<()> {
        let mut tables = lock(&self.tables);
        tables.whole_mappings(call, address, bytes)?;
        let region = tables.reservation_around(call, address, bytes)?;
        region.unmap(address, bytes).map_err(|error| refused(call, bytes, &error))?;
        let removed: Vec<_> = tables.mappings.extract_if(address..address + bytes, |_, _| true).collect();
        drop(tables);
        for (_, mapping) in removed {
            mapping.page.owner.counters().live_mappings -= 1;
        }
        Ok(())
    }

    pub(super) fn enable_peer_access(&self, user: usize, owner: usize) {
        lock(&self.tables).peers.insert((user, owner));
    }

    /// Whether an address lies in pinned memory.
    pub(super) fn is_pinned(&self, address: Address) -> bool {
        lock(&self.tables).space_at(address).is_some_and(|(_, space)| space.purpose == Purpose::Pinned)
    }

    /// Checks that all of a range is memory of the given place. Host memory that is not pinned is
    /// beyond checking.
    pub(super) fn check(
        &self,
        call: &'static str,
        address: Address,
        bytes: u64,
        place: Accessible,
    ) -> Result<()> {
        let problem = lock(&self.tables).find_problem(address, bytes, place);
        problem.map_or(Ok(()), |problem| {
            Err(invalid(call, format!("the range of {bytes} bytes at {address:#x} {problem}")))
        })
    }
}

impl Tables {
    /// Adds room for `bytes` to a device's file, and gives the file, offset and rounded length.
    fn extend_file(
        &mut self,
        device: usize,
        bytes: u64,
        is_imaginary: bool,
    ) -> io::Result<(Arc<SparseFile>, u64, u64)> {
        let (file, length) = match self.files.entry(device) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert((Arc::new(SparseFile::new(&format!("{FILE_PREFIX}{device}"))?), 0))
            }
        };
        let offset = *length;
        let end = offset.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(os::page_bytes()));
        let end = end.ok_or(io::ErrorKind::OutOfMemory)?;
        if !is_imaginary {
            file.grow_to(end)?;
        }
        *length = end;
        Ok((file.clone(), offset, end - offset))
    }

    fn space_at(&self, address: Address) -> Option<(Address, &Space)> {
        let (&start, space) = self.spaces.range(..=address).next_back()?;
        (address - start < space.bytes).then_some((start, space))
    }

    fn space_starting(&self, call: &'static str, address: Address, purpose: Purpose) -> Result<&Space> {
        self.spaces.get(&address).filter(|space| space.purpose == purpose).ok_or_else(|| {
            let noun = match purpose {
                Purpose::Plain => "device allocation",
                Purpose::Pinned => "pinned allocation",
                Purpose::Reservation => "reservation",
                Purpose::Import => "import",
            };
            invalid(
                call,
                format!("no live {noun} starts at {address:#x}. Free each one once, by its first address"),
            )
        })
    }

    fn reservation_around(&self, call: &'static str, address: Address, bytes: u64) -> Result<&Region> {
        match self.space_at(address) {
            Some((start, space))
                if space.purpose == Purpose::Reservation
                    && address.is_multiple_of(GRANULE)
                    && bytes <= space.bytes - (address - start) =>
            {
                Ok(&space.region)
            }
            _ => Err(invalid(
                call,
                format!(
                    "{bytes} bytes at {address:#x} are not part of one reservation, aligned to {GRANULE} bytes. \
                     Reserve the addresses first"
                ),
            )),
        }
    }

    /// Checks that a range is a run of whole mappings, and gives the owner of the first.
    fn whole_mappings(&self, call: &'static str, address: Address, bytes: u64) -> Result<usize> {
        let mut covered = 0;
        while covered < bytes
            && let Some(mapping) = self.mappings.get(&(address + covered))
        {
            covered += mapping.page.bytes;
        }
        match self.mappings.get(&address) {
            Some(first) if covered == bytes && bytes > 0 => Ok(first.page.owner.ordinal),
            _ => Err(invalid(
                call,
                format!(
                    "{bytes} bytes at {address:#x} are not a run of whole mappings ({covered} bytes there are). \
                     Start and end where mappings do"
                ),
            )),
        }
    }

    fn find_problem(&self, address: Address, bytes: u64, place: Accessible) -> Option<String> {
        let Some(end) = address.checked_add(bytes).filter(|_| address != 0) else {
            return Some("is null or wraps around. Check the address and the length".into());
        };
        let space = self.space_at(address);
        if let Some((start, space)) = space
            && end - start > space.bytes
        {
            return Some(format!("runs past the {} bytes at {start:#x}. Check the length", space.bytes));
        }
        let on_device = space.map(|(_, space)| space).filter(|space| space.purpose != Purpose::Pinned);
        let (device, space) = match (place, on_device) {
            (Accessible::Host, None) => return None,
            (Accessible::Host, Some(_)) => {
                return Some("is device memory. Check the copy's direction".into());
            }
            (_, None) => {
                return Some("is not device memory. Check the direction, and that it was not freed".into());
            }
            (Accessible::UsableBy(device) | Accessible::OwnedBy(device), Some(space)) => (device, space),
        };
        let check_owner = |owner: usize, granted: bool| match place {
            Accessible::OwnedBy(_) if owner != device => {
                Some(format!("belongs to host:{owner}, not host:{device}. Name the device that owns it"))
            }
            _ if !granted => {
                Some(format!("is memory of host:{owner} that host:{device} may not use. Grant access first"))
            }
            _ => None,
        };
        if space.purpose != Purpose::Reservation {
            return check_owner(
                space.owner,
                space.owner == device || self.peers.contains(&(device, space.owner)),
            );
        }
        let mut at = address;
        while at < end {
            let below = self.mappings.range(..=at).next_back();
            let Some((start, mapping)) = below.filter(|&(start, mapping)| at - start < mapping.page.bytes)
            else {
                return Some(format!("is not mapped at {at:#x}. Map a page there first"));
            };
            if let Some(problem) = check_owner(mapping.page.owner.ordinal, mapping.users.contains(&device)) {
                return Some(problem);
            }
            at = start + mapping.page.bytes;
        }
        None
    }
}

fn page_index(handle: RawPage) -> usize {
    (handle.0 as usize).wrapping_sub(1)
}

fn dead_page(call: &'static str, handle: RawPage) -> Error {
    invalid(
        call,
        format!(
            "page {} was released or never created. Release each page once, after its last map",
            handle.0
        ),
    )
}

fn check_not_empty(call: &'static str, bytes: u64) -> Result<()> {
    if bytes == 0 {
        return Err(invalid(call, "0 bytes were asked for. Ask for at least 1"));
    }
    Ok(())
}

fn check_granules(call: &'static str, bytes: u64) -> Result<()> {
    if bytes == 0 || !bytes.is_multiple_of(GRANULE) {
        return Err(invalid(
            call,
            format!("{bytes} bytes were asked for. Ask for a positive multiple of {GRANULE}"),
        ));
    }
    Ok(())
}

fn refused(call: &'static str, bytes: u64, error: &io::Error) -> Error {
    let message = format!("the system refused {bytes} bytes: {error}. {}", os::LIMITS_HINT);
    Error::new(ErrorKind::OutOfMemory, call, message)
}
