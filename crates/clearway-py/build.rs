//! Builds the stand-in GPU that `clearway plan` runs a script on, so that the package carries it.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SOURCES: [&str; 2] = ["../../nullgpu/driver", "../../nullgpu/libraries"];

const FLAGS: [&str; 7] = [
    "-std=gnu11",
    "-O2",
    "-shared",
    "-fvisibility=hidden",
    "-ftls-model=initial-exec",
    "-Wl,-Bsymbolic,-soname,libcuda.so.1",
    "-pthread",
];

fn main() -> io::Result<()> {
    SOURCES.iter().for_each(|folder| println!("cargo::rerun-if-changed={folder}"));
    let (Some(_), Some(out)) = (env::var_os("CARGO_FEATURE_PYTHON"), env::var_os("OUT_DIR")) else {
        return Ok(());
    };
    let mut sources = Vec::<PathBuf>::new();
    for folder in SOURCES {
        for entry in fs::read_dir(folder)? {
            sources
                .extend(Some(entry?.path()).filter(|path| path.extension().is_some_and(|kind| kind == "c")));
        }
    }
    sources.sort();
    let mut compiler = cc::Build::new().debug(false).get_compiler().to_command();
    compiler.args(FLAGS).args(sources).arg("-ldl").arg("-o").arg(Path::new(&out).join("libcuda.so.1"));
    if compiler.status()?.success() {
        Ok(())
    } else {
        Err(io::Error::other("the stand-in GPU does not compile"))
    }
}
