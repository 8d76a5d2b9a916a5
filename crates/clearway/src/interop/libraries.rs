//! Loads a vendor's library for one device. It serves Clearway's own crates, and is not stable.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use clearway_driver::loader::{Library, Missing, Spec, Vendor};

use super::Interop;
use crate::Backend;

/// The files that stand in for libraries on one device, by [`Spec::name`].
#[derive(Default)]
struct Substitutes(Mutex<HashMap<String, PathBuf>>);

#[doc(hidden)]
impl Interop<'_> {
    /// `None` for a host device.
    pub fn vendor(self) -> Option<Vendor> {
        match self.backend() {
            Backend::Cuda => Some(Vendor::Cuda),
            Backend::Hip => Some(Vendor::Hip),
            Backend::Host => None,
        }
    }

    /// Has the device load the library called `name`, such as `cuBLAS`, from `file`.
    ///
    /// # Safety
    /// The file has that library's interface, and loading it is sound.
    pub unsafe fn use_library_file(self, name: &str, file: &Path) {
        let substitutes = self.state(Substitutes::default);
        substitutes.0.lock().unwrap_or_else(PoisonError::into_inner).insert(name.to_owned(), file.to_owned());
    }

    /// Loads one of the spec's files.
    pub fn load(self, spec: &Spec) -> Result<Library, Missing> {
        let substitutes = self.state(Substitutes::default);
        let substitute = substitutes.0.lock().unwrap_or_else(PoisonError::into_inner).get(spec.name).cloned();
        let files = substitute
            .as_deref()
            .map_or_else(|| spec.files.iter().map(Path::new).collect(), |file| vec![file]);
        // SAFETY: a file of this name is trusted to be the vendor's library, and `use_library_file`'s caller
        // vouches for any other.
        unsafe { Library::open(&files, spec.product) }.map_err(|causes| {
            let next = match wheel_folder(spec).filter(|_| substitute.is_none()) {
                Some(folder) => format!(
                    "A Python wheel has it, where the loader does not look: add {} to LD_LIBRARY_PATH",
                    folder.display()
                ),
                None => format!("Install {}, or add its folder to LD_LIBRARY_PATH", spec.product),
            };
            let message = format!("{} cannot load {} ({causes}). {next}", self.0.name(), spec.name);
            Missing { name: spec.name, message }
        })
    }
}

/// Where one of NVIDIA's wheels has the library, in a Python whose `bin` is on `PATH`, if the loader has not been
/// told of that folder. It is only advice: which Python is active must not decide what a program loads.
fn wheel_folder(spec: &Spec) -> Option<PathBuf> {
    let listed =
        |name| std::env::split_paths(&std::env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let entries =
        |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    listed("PATH")
        .iter()
        .filter_map(|bin| bin.parent())
        .flat_map(|prefix| entries(prefix.join("lib")))
        .flat_map(|python| entries(python.join("site-packages/nvidia")))
        .map(|wheel| wheel.join("lib"))
        .find(|folder| spec.files.iter().any(|file| folder.join(file).exists()))
        .filter(|folder| !listed("LD_LIBRARY_PATH").contains(folder))
}
