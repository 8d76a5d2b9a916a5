//! A loaded library: its symbol tables, the contexts in use, and its status codes as errors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Arguments;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

use super::graphs::Registry;
use super::sources::Sources;
use super::symbols::*;
use super::{Profile, VendorCalls, unsupported};
use crate::{Error, ErrorKind, Library, Result, loader};

/// A table that a library may do without, or the symbol that it lacks.
pub(super) type Optional<T> = Result<T, Missing>;

/// Calls a function of the library with its arguments.
pub(crate) trait Body<F>: FnOnce(F) -> Status {}
impl<F, B: FnOnce(F) -> Status> Body<F> for B {}

pub(crate) struct Driver {
    pub(crate) profile: &'static Profile,
    pub(crate) library: Library,
    pub(super) vendor: Box<dyn VendorCalls>,
    pub(super) core: Core,
    pub(super) mapping: Optional<Mapping>,
    pub(super) graphs: Optional<Graphs>,
    pub(super) ipc: Optional<Ipc>,
    pub(super) page_sharing: Optional<PageSharing>,
    /// The number behind [`Library::version`].
    pub(super) version: c_int,
    /// One for all devices, since a capture can spread from one to another.
    pub(super) registry: Registry,
    /// Likewise, since a stream can wait for another device's event.
    pub(super) sources: Sources,
    /// The context of each device that has been opened.
    contexts: Vec<OnceLock<ContextHandle>>,
}

impl Driver {
    pub(super) fn load(profile: &'static Profile, paths: &[&Path]) -> Result<Self> {
        // SAFETY: a vendor library's initializers are sound, and its destructors run only at exit.
        let library = unsafe { loader::Library::open(paths, profile.product) }.map_err(|causes| {
            unsupported("dlopen", format!("{causes}. Install {}, or use the host backend", profile.product))
        })?;
        let (path, lacking) = (library.file(), |missing: Missing| unsupported("dlsym", missing.message));
        // SAFETY: the file is trusted to be this vendor's library, and is never unloaded.
        let mut driver = unsafe {
            let core = Core::find(&library, profile.vendor).map_err(lacking)?;
            let path = file_holding(core.init.pointer as *const c_void).unwrap_or(path.display().to_string());
            Self {
                profile,
                library: Library { path, version: String::new() },
                vendor: (profile.find)(&library).map_err(lacking)?,
                core,
                mapping: Mapping::find(&library, profile.vendor),
                graphs: Graphs::find(&library, profile.vendor),
                ipc: Ipc::find(&library, profile.vendor),
                page_sharing: PageSharing::find(&library, profile.vendor),
                version: 0,
                registry: Registry::default(),
                sources: Sources::new(profile.events_read_their_stream),
                contexts: Vec::new(),
            }
        };

        let (what, mut count, mut version) = (format_args!("starting the driver"), 0, 0);
        // SAFETY: it takes no pointer.
        driver.call(driver.core.init, what, |init| unsafe { init(0) })?;
        // SAFETY: the pointer is to a live local.
        driver.call(driver.core.device_count, what, |read| unsafe { read(&mut count) })?;
        // SAFETY: as above.
        driver.call(driver.core.version, what, |read| unsafe { read(&mut version) })?;
        driver.contexts = (0..count).map(|_| OnceLock::new()).collect();
        driver.version = version;
        driver.library.version = (profile.format_version)(version);
        Ok(driver)
    }

    pub(crate) fn device_count(&self) -> usize {
        self.contexts.len()
    }

    pub(super) fn check_ordinal(&self, call: &'static str, ordinal: usize) -> Result<()> {
        let (count, name) = (self.device_count(), self.profile.name);
        if ordinal >= count {
            let message = format!(
                "there is no {name}:{ordinal}. Choose an ordinal below {count}, or check {}_VISIBLE_DEVICES",
                name.to_uppercase()
            );
            return Err(Error::new(ErrorKind::Invalid, call, message));
        }
        Ok(())
    }

    /// The driver's handle for a device. Asking does not start using it.
    pub(crate) fn device(&self, call: &'static str, ordinal: usize) -> Result<DeviceHandle> {
        self.check_ordinal(call, ordinal)?;
        let (what, mut device) = (format_args!("finding {}:{ordinal}", self.profile.name), 0);
        // SAFETY: the pointer is to a live local.
        self.call(self.core.device, what, |find| unsafe { find(&mut device, ordinal as c_int) })?;
        Ok(device)
    }

    /// Starts using a device that exists.
    pub(super) fn retain_context(&self, ordinal: usize) -> Result<ContextHandle> {
        let context = self.vendor.retain(self, ordinal)?;
        Ok(*self.contexts[ordinal].get_or_init(|| context))
    }

    /// The context of a device that is already open.
    pub(super) fn open_context(&self, call: &'static str, ordinal: usize) -> Result<ContextHandle> {
        self.check_ordinal(call, ordinal)?;
        self.contexts[ordinal].get().copied().ok_or_else(|| {
            let message = format!("{}:{ordinal} is not open. Open it first", self.profile.name);
            Error::new(ErrorKind::Invalid, call, message)
        })
    }

    /// Runs `work` with this thread's capture mode relaxed. Otherwise an allocation or a query in it would
    /// invalidate an unrelated capture, even one that another thread began.
    pub(crate) fn relaxed<R>(&self, work: impl FnOnce() -> R) -> R {
        let (exchange, mut mode) = (self.core.exchange_capture_mode.pointer, CAPTURE_RELAXED);
        // SAFETY: the pointer is to a live local.
        let is_relaxed = unsafe { exchange(&mut mode) } == SUCCESS;
        let outcome = work();
        if is_relaxed {
            // SAFETY: as above. A failure could only be one that the next call reports.
            unsafe { exchange(&mut mode) };
        }
        outcome
    }

    /// Makes a call that needs no context. `what` is the attempt, with its numbers.
    pub(crate) fn call<F>(&self, entry: Function<F>, what: Arguments<'_>, body: impl Body<F>) -> Result<()> {
        self.check(entry.name, what, self.noted(body(entry.pointer)))
    }

    /// Passes on a status that we will deal with ourselves.
    pub(super) fn noted(&self, status: Status) -> Status {
        if status != SUCCESS {
            self.vendor.forget(status);
        }
        status
    }

    /// Turns a status into a result.
    pub(super) fn check(&self, call: &'static str, what: Arguments<'_>, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let (kind, advice) = classify(self.profile, status);
        let [name, text] = self.vendor.describe(status);
        let name = name.unwrap_or_else(|| "an unknown error".into());
        let text = text.map_or(String::new(), |text| format!(", {text}"));
        let message = format!("{what} gave {name} ({status}{text}). {advice}");
        Err(Error { kind, call, code: Some(status), message })
    }
}

/// The loaded file in which an address lies. A bare name says nothing of where the loader found it.
fn file_holding(address: *const c_void) -> Option<String> {
    unsafe extern "C" {
        /// `Dl_info` is four pointers, of which the first is to the file's name.
        fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> c_int;
    }
    let mut info = [ptr::null(); 4];
    // SAFETY: it only compares the address, and fills a live local with null or the loader's own strings.
    unsafe { if dladdr(address, &mut info) == 0 { None } else { text(info[0]) } }
}

/// # Safety
/// The pointer is null, or to a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for what is not null.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// What a status means for the device, and what to try next.
fn classify(profile: &Profile, status: Status) -> (ErrorKind, String) {
    let shared = match status {
        ECC_UNCORRECTABLE | ILLEGAL_ADDRESS | LAUNCH_TIMEOUT | ASSERT | LAUNCH_FAILED => {
            Some(ErrorKind::Sticky)
        }
        NO_DEVICE | PEER_ACCESS_UNSUPPORTED | NOT_SUPPORTED => Some(ErrorKind::Unsupported),
        OUT_OF_MEMORY => Some(ErrorKind::OutOfMemory),
        INVALID_VALUE | INVALID_DEVICE | INVALID_CONTEXT | INVALID_HANDLE | ILLEGAL_STATE
        | ALREADY_MAPPED | NOT_MAPPED => Some(ErrorKind::Invalid),
        CAPTURE_UNSUPPORTED..=CAPTURE_WRONG_THREAD => Some(ErrorKind::NotPermitted),
        _ => None,
    };
    let kind = shared.unwrap_or_else(|| (profile.classify)(status));
    let advice = match (kind, status) {
        (_, ILLEGAL_STATE) => "Check that each capture is begun once and ended once".into(),
        (_, CAPTURE_INVALIDATED) => {
            "An earlier call was not allowed in the capture. Capture again without it".into()
        }
        (_, CAPTURE_UNJOINED) => "Make the first stream wait for each of the others before the end".into(),
        (ErrorKind::OutOfMemory, _) => "Free some memory, or ask for less".into(),
        (ErrorKind::Invalid, _) => {
            "Check the sizes and addresses, and that each handle is live and of this device".into()
        }
        (ErrorKind::Unsupported, _) => format!("Check the driver and the devices with {}", profile.inspector),
        (ErrorKind::NotPermitted, _) => "Make the call outside any stream capture or host function".into(),
        (ErrorKind::Sticky, _) => format!(
            "Earlier work failed and the device is lost. Restart the process, \
             with {}_LAUNCH_BLOCKING=1 to find that work",
            profile.name.to_uppercase()
        ),
        (ErrorKind::Other, _) => "The kernel log (dmesg) may say more".into(),
    };
    (kind, advice)
}
