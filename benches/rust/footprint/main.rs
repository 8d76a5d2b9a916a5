//! The memory that Clearway and its peers need for the same requests, as Markdown tables.
//! `scripts/bench` runs it, and `docs/internals/footprint.md` explains the figures.

mod buffers;
mod histories;
mod pytorch;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const USAGE: &str = "usage: footprint [--recordings FOLDER] [--snapshots FOLDER] [--buffers FOLDER]";
const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../samples");

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
/// Makes the table for a folder.
type Section = fn(&Path) -> Result<String>;

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let mut out = std::io::stdout();
    if std::env::args_os().nth(1).is_some_and(|arg| arg == pytorch::CHILD_FLAG) {
        return Ok(writeln!(out, "{}", pytorch::serve()?)?);
    }
    let sections = sections()?;
    if !pytorch::is_available() {
        eprintln!(
            "note: without PEER_LIBRARY, PyTorch's allocator does not check its models. See docs/internals/footprint.md"
        );
    }
    sections.iter().try_for_each(|(section, folder)| Ok(writeln!(out, "{}", section(folder)?)?))
}

/// The tables that the arguments ask for, or else that of the repository's sample.
fn sections() -> Result<Vec<(Section, PathBuf)>> {
    let mut sections = Vec::new();
    // Cargo adds `--bench`.
    let mut args = std::env::args_os().skip(1).filter(|arg| arg != "--bench");
    while let Some(flag) = args.next() {
        let section: Section = match flag.to_str() {
            Some("--recordings") => histories::recordings,
            Some("--snapshots") => histories::snapshots,
            Some("--buffers") => buffers::problems,
            _ => return Err(format!("{flag:?} is no option\n{USAGE}").into()),
        };
        let folder = args.next().ok_or_else(|| format!("{flag:?} needs a folder\n{USAGE}"))?;
        sections.push((section, folder.into()));
    }
    if sections.is_empty() {
        sections.push((histories::recordings, SAMPLES.into()));
    }
    Ok(sections)
}

/// The files in `folder` that end in `suffix`, by name, each with its name less the suffix.
fn files(folder: &Path, suffix: &str) -> Result<Vec<(String, PathBuf)>> {
    let shown = folder.display();
    let unreadable = |error| format!("cannot read {shown}: {error}. Give the folder's absolute path");
    let mut files = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(suffix) {
            files.push((name.to_owned(), entry.path()));
        }
    }
    if files.is_empty() {
        return Err(format!("{shown} has no *{suffix} file. Name the folder that holds them").into());
    }
    files.sort();
    Ok(files)
}

/// The first column is aligned left, and the others right.
fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let rule = format!("|---|{}", "--:|".repeat(header.len() - 1));
    let rows: String = rows.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n{rule}\n{rows}", header.join(" | "))
}

/// `bytes` in whole units of `unit_bytes`, such as `26,030`.
fn amount(bytes: u64, unit_bytes: u64) -> String {
    let mut digits = ((bytes + unit_bytes / 2) / unit_bytes).to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// An amount, with its ratio to the least that any allocator could need.
fn against(bytes: u64, least_bytes: u64, unit_bytes: u64) -> String {
    match least_bytes {
        0 => amount(bytes, unit_bytes),
        _ => format!("{} ({:.3}x)", amount(bytes, unit_bytes), bytes as f64 / least_bytes as f64),
    }
}
