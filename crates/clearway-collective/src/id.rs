//! The id by which ranks find each other.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use clearway::{Device, Error, Result};

use crate::nccl::{self, UniqueId};

/// The start of an id's text, for CUDA, HIP and the host.
const PREFIXES: [&str; 3] = ["clearway1-cuda-", "clearway1-hip-", "clearway1-host-"];

/// What the ranks of one new group [join](crate::GroupOptions::join) by. One of them makes it, and hands it to
/// the others by any means: it prints and parses as one line of text.
///
/// It serves one group. On GPUs it works across machines, while the process that made it lives. On host devices
/// it works within that process.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GroupId {
    family: usize,
    pub(crate) bytes: UniqueId,
}

fn family(device: &Device) -> usize {
    device.interop().vendor().map_or(2, |vendor| vendor as usize)
}

/// What tells this process from every other.
fn process_mark() -> [u8; 8] {
    static KEYS: OnceLock<RandomState> = OnceLock::new();
    KEYS.get_or_init(RandomState::new).hash_one(std::process::id()).to_le_bytes()
}

impl GroupId {
    /// A new id, for devices of the same backend as this one.
    pub fn new(device: &Device) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut bytes = [0; _];
        match device.interop().vendor() {
            Some(vendor) => bytes = nccl::unique_id(device, vendor)?,
            None => {
                let number = MADE.fetch_add(1, Ordering::Relaxed).to_le_bytes();
                bytes[..16].copy_from_slice([process_mark(), number].as_flattened());
            }
        }
        Ok(Self::of(device, bytes))
    }

    pub(crate) fn of(device: &Device, bytes: UniqueId) -> Self {
        Self { family: family(device), bytes }
    }

    /// Fails unless a rank on `device` can join by it.
    pub(crate) fn check(&self, device: &Device) -> Result<()> {
        let name = device.name();
        if self.family != family(device) {
            let message =
                format!("the group's id is for another backend than {name}'s: make it on such a device");
            return Err(Error::InvalidArgument(message));
        }
        if device.interop().vendor().is_none() && self.bytes[..8] != process_mark() {
            return Err(Error::Unsupported(format!(
                "the group's id is from another process, which {name} reaches only through MPI: \
                 start the job with mpirun, and use GroupOptions::join_job"
            )));
        }
        Ok(())
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIXES[self.family])?;
        self.bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GroupId({self})")
    }
}

impl FromStr for GroupId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(family, prefix): (usize, &&str)| {
            let digits =
                text.trim().strip_prefix(prefix)?.chars().map(|digit| Some(digit.to_digit(16)? as u8));
            let digits: [u8; 2 * size_of::<UniqueId>()] =
                digits.collect::<Option<Vec<_>>>()?.try_into().ok()?;
            Some(Self { family, bytes: std::array::from_fn(|at| digits[2 * at] << 4 | digits[2 * at + 1]) })
        };
        PREFIXES.iter().enumerate().find_map(parse).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "a text of {} bytes is not a group's id: pass all that GroupId printed, from \"clearway1-\" on",
                text.len()
            ))
        })
    }
}
