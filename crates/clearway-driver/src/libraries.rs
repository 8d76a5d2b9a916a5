//! Which shared libraries the process has loaded.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};

/// Remembers how many libraries the loader had loaded at the last look that found nothing.
#[derive(Debug, Default)]
pub struct LoadedLibraries(AtomicU64);

struct Look<'a> {
    known_loads: u64,
    loads: u64,
    is_wanted: &'a dyn Fn(&str) -> bool,
    is_found: bool,
}

impl LoadedLibraries {
    /// Whether the path of some library `is_wanted`. It looks at the paths only if there has been a load since.
    pub fn any_since_last_look(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let known_loads = self.0.load(Ordering::Relaxed);
        let mut look = Look { known_loads, loads: known_loads, is_wanted: &is_wanted, is_found: false };
        // SAFETY: `visit` gets the pointer that it expects, which is to a live local.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut look).cast()) };
        if !look.is_found {
            self.0.store(look.loads, Ordering::Relaxed);
        }
        look.is_found
    }
}

/// Returns whether to stop.
///
/// # Safety
/// `library` is the loader's, and `look` points to a [`Look`] that nothing else uses.
unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, look: *mut c_void) -> c_int {
    // SAFETY: as the caller says.
    let (library, look) = unsafe { (&*library, &mut *look.cast::<Look<'_>>()) };
    look.loads = library.dlpi_adds;
    if look.loads != look.known_loads && !library.dlpi_name.is_null() {
        // SAFETY: the loader's names are C strings.
        look.is_found = (look.is_wanted)(&unsafe { CStr::from_ptr(library.dlpi_name) }.to_string_lossy());
    }
    (look.is_found || look.loads == look.known_loads).into()
}
