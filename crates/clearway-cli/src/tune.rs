//! `clearway tune`: looks after the file of tuning results.

use std::path::PathBuf;

use clearway::Builder;
use clearway::tune::{Contents, Entry, File};
use clearway_trace::printable;
use comfy_table::{Table, presets};
use serde_json::{Value, json};

use crate::{EXIT_FINE, Failure, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The tuning file [default: CLEARWAY_TUNING_FILE, or clearway/tuning.jsonl in the user's cache folder]
    #[arg(long, global = true, value_name = "PATH")]
    file: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the stored results
    List {
        #[command(flatten)]
        filter: Filter,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove results, so that they are tuned again
    Clear {
        #[command(flatten)]
        filter: Filter,
        /// Remove only the entries that are damaged or were replaced
        #[arg(long, conflicts_with = "matching")]
        damaged: bool,
    },
    /// Copy results for another machine
    Export {
        /// The tuning file to add them to [default: standard output]
        out: Option<PathBuf>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Add the results of other tuning files, which replace those for the same keys
    Import {
        /// Tuning files, or exports of them
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Filter {
    /// Only results whose operation, key, device or library contains this text
    #[arg(long, value_name = "TEXT")]
    matching: Option<String>,
}

impl Filter {
    fn takes(&self, entry: &Entry) -> bool {
        let text = self.matching.as_deref().unwrap_or_default().to_lowercase();
        [&entry.operation, &entry.key, &entry.device, &entry.library]
            .iter()
            .any(|field| field.to_lowercase().contains(&text))
    }

    fn read(&self, file: &File) -> Result<Contents, Failure> {
        let mut contents = read(file)?;
        contents.entries.retain(|entry| self.takes(entry));
        Ok(contents)
    }
}

fn failure(error: clearway::Error) -> Failure {
    Failure(format!("{error}."))
}

fn results(count: usize) -> String {
    format!("{count} result{}", if count == 1 { "" } else { "s" })
}

fn name(file: &File) -> String {
    printable(&file.path().to_string_lossy()).into_owned()
}

/// Reads a file, and warns of the entries that are left out.
fn read(file: &File) -> Result<Contents, Failure> {
    let contents = file.read().map_err(failure)?;
    for (count, why) in [(contents.damaged, "damaged"), (contents.newer, "from a later release of Clearway")]
    {
        if count > 0 {
            output::warning(&format!("{}: ignoring {}, {why}", name(file), results(count)));
        }
    }
    Ok(contents)
}

fn table(entries: &[Entry]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["Operation", "Key", "Choice", "Time", "Workspace", "Next best", "Device", "Library"]);
    for entry in entries {
        let (chosen, others): (Vec<_>, Vec<_>) =
            entry.candidates.iter().partition(|one| one.name == entry.choice);
        let time = chosen.first().and_then(|one| one.time);
        let next = others.iter().filter_map(|one| Some((one.time?, &one.name))).min();
        let cells = [
            entry.operation.clone(),
            entry.key.clone(),
            entry.choice.clone(),
            time.map_or_else(String::new, |time| format!("{time:.2?}")),
            chosen.first().map_or_else(String::new, |one| output::size(one.workspace_bytes)),
            next.map_or_else(String::new, |(time, name)| format!("{name}, {time:.2?}")),
            entry.device.clone(),
            entry.library.clone(),
        ];
        table.add_row(cells.map(|cell| printable(&cell).into_owned()));
    }
    table.trim_fmt()
}

fn list(
    file: &File,
    Contents { entries, damaged, newer, .. }: Contents,
    as_json: bool,
) -> Result<(), Failure> {
    if as_json {
        let entries: Vec<Value> =
            entries.iter().filter_map(|entry| serde_json::from_str(&entry.to_json()).ok()).collect();
        let file = file.path().to_string_lossy();
        return output::print_json(
            &json!({"schema": 1, "file": file, "entries": entries, "damaged": damaged, "newer": newer}),
        );
    }
    if !entries.is_empty() {
        output::print(&table(&entries))?;
    }
    output::print(&format!("{} in {}", results(entries.len()), name(file)))
}

/// Adds the entries that the file lacks.
fn add(file: &File, mut entries: Vec<Entry>) -> Result<(), Failure> {
    let known: std::collections::HashSet<_> =
        file.read().map_err(failure)?.entries.iter().map(Entry::to_json).collect();
    let offered = entries.len();
    entries.retain(|entry| !known.contains(&entry.to_json()));
    file.add(&entries).map_err(failure)?;
    output::print(&format!(
        "Added {} to {}, which had {} of them already",
        results(entries.len()),
        name(file),
        offered - entries.len()
    ))
}

fn import(file: &File, sources: Vec<PathBuf>) -> Result<(), Failure> {
    let mut entries = Vec::new();
    for source in sources.into_iter().map(File::new) {
        if !source.path().exists() {
            return Err(Failure(format!("{} does not exist. Check the path.", name(&source))));
        }
        entries.extend(read(&source)?.entries);
    }
    add(file, entries)
}

pub(crate) fn run(Args { file, action }: Args) -> Result<u8, Failure> {
    let file = match file {
        Some(path) => File::new(path),
        None => File::of(&Builder::from_env().map_err(failure)?).ok_or_else(|| {
            Failure("there is no tuning file. Name one with --file or CLEARWAY_TUNING_FILE.".to_owned())
        })?,
    };
    match action {
        Action::List { filter, json } => list(&file, filter.read(&file)?, json),
        Action::Clear { filter, damaged } => {
            let (broken, mut removed) = (file.read().map_err(failure)?.damaged, 0);
            let keep = |entry: &Entry| {
                let goes = !damaged && filter.takes(entry);
                removed += usize::from(goes);
                !goes
            };
            file.retain(keep).map_err(failure)?;
            output::print(&format!("Removed {} from {}, and {broken} damaged", results(removed), name(&file)))
        }
        Action::Export { out: Some(out), filter } => add(&File::new(out), filter.read(&file)?.entries),
        Action::Export { out: None, filter } => {
            filter.read(&file)?.entries.iter().try_for_each(|entry| output::print(&entry.to_json()))
        }
        Action::Import { files } => import(&file, files),
    }
    .map(|()| EXIT_FINE)
}
