//! `clearway replay`: what a recorded run reserves under each allocator, whether it fits, and why.

mod advice;
mod analysis;
mod compare;
mod findings;
mod notes;
mod page;
pub(crate) mod report;
pub(crate) mod text;
mod verdict;
pub(crate) mod words;

use std::path::{Path, PathBuf};

use clearway::Builder;
use clearway_trace::files::{self, File};
use clearway_trace::{ReadError, Snapshot, printable};

pub(crate) use self::analysis::Question;
use self::compare::Comparison;
pub(crate) use self::page::data as page_data;
pub(crate) use self::report::Report;
use crate::progress::Meter;
use crate::{EXIT_FINE, EXIT_PROBLEMS, Failure, html, output};

/// No allocator takes less from a driver.
const MIN_CAPACITY_BYTES: u64 = 2 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file written by torch.cuda.memory._dump_snapshot(). Several, or a folder of them, are compared
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// Replay on a device with this much room for the allocator, such as 24GiB, and say what fits
    #[arg(long, value_name = "SIZE", value_parser = capacity)]
    capacity: Option<u64>,

    /// Search for the smallest capacity that each allocator fits, which takes some seconds
    #[arg(long)]
    fit: bool,

    /// Change the recorded settings of PyTorch's allocator, such as max_split_size_mb:128,roundup_power2_divisions:4
    #[arg(long, value_name = "SETTINGS")]
    alloc_conf: Option<String>,

    /// Print exact bytes as JSON instead of tables
    #[arg(long)]
    json: bool,

    /// Also write a report with charts, as one file that works offline
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
}

fn capacity(text: &str) -> Result<u64, String> {
    match clearway::parse_bytes(text.trim()) {
        Some(bytes) if bytes >= MIN_CAPACITY_BYTES => Ok(bytes),
        _ => Err("write a size of at least 2MiB, such as 24GiB or 80GB".into()),
    }
}

pub(crate) fn run(args: &Args) -> Result<u8, Failure> {
    html::check_target(args.html.as_deref(), &args.paths)?;
    let settings = Builder::from_env().map_err(|error| Failure(error.to_string()))?;
    let listing = files::list(&args.paths).map_err(|(path, error)| Failure(about(&path, &error)))?;

    // A job may have hundreds of ranks, so only the snapshot that is to be shown stays in memory.
    let (mut comparison, mut shown) = (Comparison::default(), None::<(&File, Snapshot, Report)>);
    let (mut skipped, mut fits_nowhere) = ([listing.unreadable, listing.dead_links].concat(), false);
    for file in &listing.files {
        let snapshot = match read(file) {
            Ok(snapshot) => snapshot,
            Err(error) if file.named => return Err(Failure(about(&file.path, &error))),
            Err(error) => {
                skipped.extend((!is_stray(&error)).then(|| format!("Skipped {}", about(&file.path, &error))));
                continue;
            }
        };
        let report = replay(args, &settings, &file.path, &snapshot)?;
        fits_nowhere |=
            report.devices.iter().any(|it| it.policies.iter().all(|it| it.fits == Some(Some(false))));
        comparison.add(&file.path, &snapshot, &report);
        if shown.as_ref().is_none_or(|(.., most)| report.urgency() > most.urgency()) {
            shown = Some((file, snapshot, report));
        }
    }
    let Some((file, snapshot, mut report)) = shown else { return Err(nothing_in(&args.paths, &skipped)) };
    report.comparison = comparison.finish(&file.path);
    report.notes.extend(skipped);

    if let Some(out) = &args.html {
        html::write(out, html::Page::Replay, &html::name_of(&file.path), page_data(&snapshot, &report))?;
    }
    if args.json {
        output::print_json(&report)?;
    } else {
        output::print(&text::render(&report))?;
    }
    Ok(if fits_nowhere { EXIT_PROBLEMS } else { EXIT_FINE })
}

fn read(file: &File) -> Result<Snapshot, ReadError> {
    let mut progress = Meter::new();
    Snapshot::read(file.open(|read_bytes| progress.update(read_bytes, file.size_bytes))?)
}

fn replay(args: &Args, settings: &Builder, path: &Path, snapshot: &Snapshot) -> Result<Report, Failure> {
    let options = (snapshot.options().clone().with(args.alloc_conf.as_deref().unwrap_or_default()))
        .map_err(|error| Failure(format!("--alloc-conf: {error}.")))?;
    let question =
        Question { settings: settings.clone(), options, capacity_bytes: args.capacity, fit: args.fit };
    Report::new(snapshot, &question)
        .map_err(|(device, error)| Failure(about(path, &format!("cannot replay device {device}: {error}"))))
}

/// Whether a file in a folder is simply something else, rather than a snapshot that cannot be read.
fn is_stray(error: &ReadError) -> bool {
    matches!(error, ReadError::NotASnapshot { .. } | ReadError::WrongKind { .. } | ReadError::Global { .. })
}

fn about(path: &Path, error: &dyn std::fmt::Display) -> String {
    format!("{}: {error}", printable(&path.to_string_lossy()))
}

fn nothing_in(folders: &[PathBuf], skipped: &[String]) -> Failure {
    let folders: Vec<_> = folders.iter().map(|folder| folder.to_string_lossy()).collect();
    let cause = skipped.first().map_or("Write one with torch.cuda.memory._dump_snapshot().", String::as_str);
    Failure(format!("no memory snapshot could be read in {}. {cause}", printable(&folders.join(", "))))
}
