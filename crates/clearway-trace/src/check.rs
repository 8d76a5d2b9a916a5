//! What stalled, and who hung: the diagnosis of profiler traces and of the dumps of a hung job.
//!
//! ```no_run
//! let diagnosis = clearway_trace::check::check(&["traces/"], |_, _| {})?;
//! for finding in &diagnosis.findings {
//!     println!("{} {}", finding.message, finding.advice);
//! }
//! # Ok::<(), clearway_trace::check::CheckError>(())
//! ```

use std::path::{Path, PathBuf};

pub use crate::diagnosis::*;
use crate::files::{self, Listing};
use crate::hangs::Dumps;
use crate::identify::{Evidence, open_evidence};
use crate::profile::Profiles;
use crate::{FileKind, ReadError};

/// How many files are named when many are passed over.
const MAX_NAMED_FILES: usize = 5;

/// Why nothing could be checked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// A path is missing, or no file could be used and this one came closest.
    #[error("{}: {error}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        error: ReadError,
    },

    /// The folders hold no file of a known kind.
    #[error(
        "no profiler trace and no dump of a hung job is among the {files} files in {folders}. \
         Pass what torch.profiler, NCCL's flight recorder or `clearway run --watch` wrote, or a log that shows \
         the watchdog's timeout."
    )]
    #[non_exhaustive]
    NothingToCheck {
        /// The paths that were given.
        folders: String,
        /// How many files they hold.
        files: usize,
    },
}

/// Checks files, and all files under folders, as the records of one job. Each is known by its content.
///
/// A file that cannot be used costs a warning, as long as another can. `progress` hears how many
/// bytes have been read from disk, and how many there are.
pub fn check(
    paths: &[impl AsRef<Path>],
    mut progress: impl FnMut(u64, u64),
) -> Result<Diagnosis, CheckError> {
    let mut diagnosis = Diagnosis::default();
    let Listing { files, unreadable, dead_links } =
        files::list(paths).map_err(|(path, error)| CheckError::File { path, error })?;
    (diagnosis.unknowns, diagnosis.warnings) = (unreadable, dead_links);
    let total_bytes = files.iter().map(|file| file.size_bytes).sum();

    let mut readers = Readers::default();
    let mut unused = Vec::new();
    let mut done_bytes = 0;
    for file in &files {
        let read = file
            .open(|read_bytes| progress(done_bytes + read_bytes, total_bytes))
            .and_then(open_evidence)
            .and_then(|evidence| readers.read(&file.path, evidence, &mut diagnosis));
        match read {
            Ok(kind) => diagnosis.inputs.push(InputFile { path: file.path.display().to_string(), kind }),
            Err(error) => unused.push((file, error)),
        }
        done_bytes += file.size_bytes;
    }

    unused.sort_by_key(|(file, error)| {
        (
            is_stray(error),
            !file.named,
            !matches!(error, ReadError::WrongKind { .. } | ReadError::OtherProfiler { .. }),
        )
    });
    if diagnosis.inputs.is_empty() {
        return Err(match unused.into_iter().next() {
            Some((file, error)) if file.named || !matches!(error, ReadError::UnknownKind { .. }) => {
                CheckError::File { path: file.path.clone(), error }
            }
            _ => {
                let folders: Vec<_> = paths.iter().map(|path| path.as_ref().display().to_string()).collect();
                CheckError::NothingToCheck { folders: folders.join(", "), files: files.len() }
            }
        });
    }
    report_unused(&unused, &mut diagnosis);
    readers.finish(&Vec::from_iter(unused.iter().map(|(file, _)| &*file.path)), &mut diagnosis);
    diagnosis.conclude();
    Ok(diagnosis)
}

/// What has been gathered from the files of each kind.
#[derive(Default)]
struct Readers {
    dumps: Dumps,
    profiles: Profiles,
}

impl Readers {
    fn read(
        &mut self,
        path: &Path,
        evidence: Evidence<'_>,
        diagnosis: &mut Diagnosis,
    ) -> Result<FileKind, ReadError> {
        match evidence {
            Evidence::Profile(input) => {
                self.profiles.read(path, input, diagnosis).map(|()| FileKind::Profile)
            }

            Evidence::FlightRecorderJson(input) => {
                self.dumps.read_recorder_json(path, input).map(|()| FileKind::FlightRecorder)
            }
            Evidence::FlightRecorderPickle(document) => {
                self.dumps.read_recorder_pickle(path, &document).map(|()| FileKind::FlightRecorder)
            }
            Evidence::HangDump(input) => self.dumps.read_hang_dump(path, input).map(|()| FileKind::HangDump),
            Evidence::Text { input, otherwise } => {
                self.dumps.read_log(input)?.then_some(FileKind::WatchdogLog).ok_or(otherwise)
            }
        }
    }

    fn finish(self, unused: &[&Path], diagnosis: &mut Diagnosis) {
        self.dumps.finish(unused, diagnosis);
        let roots_of_hang = diagnosis.suspect_ranks.len();
        self.profiles.finish(diagnosis);
        // A rank that was slow in a profile is no suspect once the dumps show who hung.
        if roots_of_hang > 0 {
            diagnosis.suspect_ranks.truncate(roots_of_hang);
        }
    }
}

/// Whether the file is simply something else, rather than a record of the job that could not be read.
fn is_stray(error: &ReadError) -> bool {
    matches!(
        error,
        ReadError::WrongKind { .. }
            | ReadError::UnknownKind { .. }
            | ReadError::Global { .. }
            | ReadError::OtherProfiler { .. }
    )
}

fn report_unused(unused: &[(&files::File, ReadError)], diagnosis: &mut Diagnosis) {
    let unreadable = unused.iter().filter(|(_, error)| !is_stray(error)).count();
    if unreadable > 0 {
        diagnosis.unknowns.push(format!("{unreadable} of the files could not be read: see the warnings."));
    }
    let mut others = Vec::new();
    for (file, error) in unused {
        if file.named || !matches!(error, ReadError::UnknownKind { .. }) {
            diagnosis.warnings.push(format!("Skipped {}: {error}", file.path.display()));
        } else {
            others.push(file.path.display().to_string());
        }
    }
    if !others.is_empty() {
        let more = others.len().saturating_sub(MAX_NAMED_FILES);
        others.truncate(MAX_NAMED_FILES);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        diagnosis
            .warnings
            .push(format!("Skipped what is no trace and no dump: {}{more}.", others.join(", ")));
    }
}
