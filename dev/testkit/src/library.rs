//! Builds the stand-ins in `nullgpu` into shared libraries, once for each version of their sources.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../nullgpu");

/// Unlike the preloaded build, these have no soname and no static thread-local storage, so that a
/// process can load any number of copies. `-Bsymbolic` keeps each copy's calls within itself.
const FLAGS: [&str; 5] = ["-std=gnu11", "-g", "-shared", "-fvisibility=hidden", "-Wl,-Bsymbolic"];

/// A new copy of a library, without the `hidden` symbols. The loader gives each file its own globals.
///
/// `sources` are files or folders in `nullgpu`.
pub(crate) fn private_copy(sources: &[&str], flags: &[&str], hidden: &[&str]) -> TempPath {
    let copy = || {
        let built = build(sources, flags, hidden)?;
        let copy = tempfile::Builder::new().suffix(".so").tempfile_in(cache()?)?.into_temp_path();
        fs::copy(built, &copy).map(|_| copy)
    };
    copy().unwrap_or_else(|error: io::Error| panic!("the stand-in {sources:?} could not be built: {error}"))
}

fn cache() -> io::Result<PathBuf> {
    let folder = std::env::current_exe()?.with_file_name("nullgpu");
    fs::create_dir_all(&folder).map(|()| folder)
}

/// The C files and headers at or below `path`, in order.
fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        let is_c = matches!(path.extension().and_then(OsStr::to_str), Some("c" | "h"));
        return Ok(Vec::from_iter(is_c.then(|| path.to_owned())));
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        found.extend(files(&entry?.path())?);
    }
    found.sort();
    Ok(found)
}

fn build(sources: &[&str], flags: &[&str], hidden: &[&str]) -> io::Result<PathBuf> {
    let mut digest = DefaultHasher::new();
    (FLAGS, sources, flags, hidden).hash(&mut digest);
    for file in files(Path::new(ROOT))? {
        fs::read(file)?.hash(&mut digest);
    }
    let library = cache()?.join(format!("{:016x}.so", digest.finish()));

    // Tests in other threads and processes wait here for the first to finish compiling.
    let lock = File::create(library.with_extension("lock"))?;
    lock.lock()?;
    let built = if library.exists() { Ok(()) } else { compile(sources, flags, hidden, &library) };
    // Closing would not unlock while a child that another thread is starting shares the descriptor.
    lock.unlock()?;
    built.map(|()| library)
}

fn compile(sources: &[&str], flags: &[&str], hidden: &[&str], library: &Path) -> io::Result<()> {
    // Outside a build script, `cc` has to be told what Cargo would tell it.
    let triple = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let mut build = cc::Build::new();
    build.target(&triple).host(&triple).opt_level(1).cargo_metadata(false);
    let mut compiler = build.try_get_compiler().map_err(io::Error::other)?.to_command();
    compiler.args(FLAGS).args(flags);
    for source in sources {
        compiler.args(
            files(&Path::new(ROOT).join(source))?
                .iter()
                .filter(|file| file.extension() == Some("c".as_ref())),
        );
    }
    if !hidden.is_empty() {
        let script = library.with_extension("map");
        fs::write(&script, format!("{{ local: {}; }};", hidden.join("; ")))?;
        compiler.arg(format!("-Wl,--version-script={}", script.display()));
    }
    let staged = library.with_extension("partial");
    let output = compiler.arg("-o").arg(&staged).args(["-pthread", "-ldl", "-lm"]).output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
    }
    fs::rename(staged, library)
}
